"""The launchers that labkit is measured against. Each runs `fn` on `n` new ranks and returns their results."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

Work = Callable[[], Any]
_forkserver = multiprocessing.get_context("forkserver")


def all_reduce() -> None:
    dist.all_reduce(torch.ones(1))


def big_tensor() -> torch.Tensor | None:
    return None if dist.get_rank() else torch.ones(25_000_000)


def _join(folder: str, rank: int, n: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", -1), rank=rank, world_size=n)


def _execute(cell: str) -> None:
    exec(cell, globals())


def start_floor() -> None:
    """The floor: a bare forkserver with labkit's preloads and scheduling, and a FileStore. Nothing is supervised."""
    parts = ["fsdp", "tensor.parallel", "checkpoint.state_dict"]
    _forkserver.set_forkserver_preload(
        [*(f"torch.distributed.{part}" for part in parts), "torch._dynamo", __name__]
    )


def _floor_rank(pipe: Connection, folder: str, rank: int, n: int) -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _join(folder, rank, n)
    while (work := pipe.recv()) is not None:
        pipe.send(
            _execute(work) if isinstance(work, str) else work()
        )  # torch passes tensors in shared memory


class FloorGroup:
    def __init__(self, n: int) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(n)), strict=True)
        self._ranks = [
            _forkserver.Process(target=_floor_rank, args=(pipe, self._folder.name, rank, n), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for rank in self._ranks:
            rank.start()

    def run(self, work: Work | str) -> list[Any]:
        for pipe in self._pipes:
            pipe.send(work)
        return [pipe.recv() for pipe in self._pipes]

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for rank in self._ranks:
            rank.join()
        self._folder.cleanup()


class EngineGroup:
    def __init__(self, n: int) -> None:
        import ipyparallel

        self._folder = tempfile.TemporaryDirectory()
        self._cluster = ipyparallel.Cluster(n=n, log_level=40, profile_dir=self._folder.name)
        client = self._cluster.start_and_connect_sync()
        self._view = client[:]
        for joining in [client[rank].apply_async(_join, self._folder.name, rank, n) for rank in range(n)]:
            joining.get()

    def run(self, work: Work | str) -> list[Any]:
        return self._view.apply_sync(_execute, work) if isinstance(work, str) else self._view.apply_sync(work)

    def close(self) -> None:
        self._cluster.stop_cluster_sync()
        self._folder.cleanup()


def _once(group: FloorGroup | EngineGroup, fn: Work) -> list[Any]:
    try:
        return group.run(fn)
    finally:
        group.close()


def floor(fn: Work, n: int) -> list[Any]:
    return _once(FloorGroup(n), fn)


def ipyparallel(fn: Work, n: int) -> list[Any]:
    return _once(EngineGroup(n), fn)


def _save_result(fn: Work, folder: str) -> None:
    """accelerate and torchrun return nothing, so results go through files."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.save(fn(), Path(folder, str(dist.get_rank())))


def _results(folder: str, n: int) -> list[Any]:
    return [torch.load(Path(folder, str(rank))) for rank in range(n)]


def accelerate(fn: Work, n: int) -> list[Any]:
    from accelerate import notebook_launcher

    with tempfile.TemporaryDirectory() as folder:
        notebook_launcher(_save_result, (fn, folder), num_processes=n)
        return _results(folder, n)


def torchrun(fn: Work, n: int) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={n}",
            "--master-addr=127.0.0.1",
            __file__,
        ]
        subprocess.run([sys.executable, *command, fn.__name__, folder], check=True, capture_output=True)
        return _results(folder, n)


if __name__ == "__main__":
    _save_result(globals()[sys.argv[1]], sys.argv[2])
    os._exit(0)
