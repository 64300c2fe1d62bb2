"""What this machine can give a group: GPUs, memory, descriptors."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from labkit.style import count, size

# What an idle rank adds, rounded up. A forked rank shares torch's pages with the template.
_RANK_BYTES = {"fork": 25_000_000, "spawn": 250_000_000}
_DESCRIPTORS_PER_RANK = 12
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def gpus(device: str) -> int:
    """How many GPUs the ranks may use; 0 means that they run on the CPU."""
    if device == "cpu":
        return 0
    import torch

    found = torch.cuda.device_count()  # asks NVML, so the caller gets no CUDA context
    if device == "cuda" and not found:
        why = (
            "torch sees no GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        )
        raise ValueError(
            f"device='cuda' needs a GPU, and {why}. Use device='cpu', or 'auto' to take what there is."
        )
    return found


def check_room(n_ranks: int, start_method: str) -> None:
    """Refuse a group that cannot start here."""
    if sys.platform == "win32":
        raise OSError("labkit starts ranks on Linux and macOS. On Windows, run it inside WSL2.")
    each, free = _RANK_BYTES[start_method], free_memory()
    if n_ranks * each > free:
        remedy = f"Use world_size={free // each} or less, or free" if free >= each else "Free"
        raise ValueError(
            f"Starting {count(n_ranks, 'rank')} takes about {size(n_ranks * each)} of memory, and "
            f"{size(free)} is free. {remedy} some by shutting down other notebooks' kernels."
        )
    _allow_descriptors(256 + n_ranks * _DESCRIPTORS_PER_RANK)


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that new processes can have, within a container's limit if there is one."""
    import psutil

    free = psutil.virtual_memory().available
    for limit, stat, key in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):
            allowed = int((cgroup / limit).read_text())
            used = dict(line.split() for line in (cgroup / stat).read_text().splitlines())[key]
            free = min(free, allowed - int(used))
    return max(free, 0)


def _allow_descriptors(needed: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
