"""What the benchmarks share: a real kernel to time cells in, and a line about the machine."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Self

import psutil
from jupyter_client.manager import KernelManager

from labkit.course.kernel import ThisInterpreter


def machine() -> str:
    return (
        f"{len(os.sched_getaffinity(0))} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )


def isolate() -> None:
    """Start this program again in a network namespace that has only loopback."""
    if set(psutil.net_if_addrs()) <= {"lo"}:
        return
    if not (shutil.which("unshare") and shutil.which("ip")):
        sys.exit(
            "This runs only in a network namespace, which takes unshare and ip. See --help for a way around."
        )
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "--net", *user, "sh", "-c", script, "sh", sys.executable, *sys.argv])


class Notebook:
    def __enter__(self) -> Self:
        self._manager = KernelManager(
            kernel_name="python3", kernel_spec_manager=ThisInterpreter(), ip="127.0.0.1"
        )
        self._manager.start_kernel(
            stderr=subprocess.DEVNULL,
            cwd=str(Path(__file__).parent),
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        )
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)
        self.process = psutil.Process(self._manager.provisioner.pid)  # type: ignore[union-attr]
        return self

    def time(self, cell: str) -> float:
        """Seconds from sending the cell to its reply."""
        start = time.perf_counter()
        reply = self._client.execute_interactive(cell, timeout=600, output_hook=lambda _: None)
        if reply["content"]["status"] != "ok":
            raise RuntimeError(f"{cell}\n" + "\n".join(reply["content"]["traceback"]))
        return time.perf_counter() - start

    def __exit__(self, *_: object) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
