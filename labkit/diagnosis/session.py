"""On a rank: run the user's function under every check."""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from labkit import engines
from labkit.diagnosis.check import held_by, live_parameters
from labkit.diagnosis.findings import Remark
from labkit.diagnosis.invariants import CHECKS
from labkit.engines import taps
from labkit.engines.taps.hub import hub
from labkit.ranks import device, places
from labkit.ranks.exchange import post

_remarked: set[Remark] = set()


class _Enough(BaseException):
    """Ends the user's program, past its `except Exception`."""


def remark(what: str, value: object = None) -> None:
    if Remark(what, value) not in _remarked:
        _remarked.add(Remark(what, value))
        post(Remark(what, value))


class _Progress(taps.Observer):
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._steps: Counter[int] = Counter()

    def wrapping(self, module: torch.nn.Module, engine: str, options: dict[str, Any]) -> None:
        remark("watched", {"ddp": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2"}[engine])

    def registered(self, module: torch.nn.Module, name: str, value: Any) -> None:
        if isinstance(value, torch.distributed.tensor.DTensor):
            remark("watched", "DTensor")

    def declared(self, replica: Any) -> None:
        remark("watched", "DTensor")

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        live, params = live_parameters(), held_by(optimizer)
        is_dtensor = (isinstance(param, torch.distributed.tensor.DTensor) for param in params)
        stale = live and all(param.grad is None for param in params)
        if stale or any(id(param) in live for param in params) or any(is_dtensor):
            self._steps[id(optimizer)] += 1
            remark("steps", self._steps[id(optimizer)])
            if self._steps[id(optimizer)] == self._limit:
                remark("stopped")
                raise _Enough


def _check_failed(observer: object, error: Exception) -> None:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{places.short_name(place.filename)}, line {place.lineno}"
    kind = getattr(observer, "kind", "progress")
    remark("note", f"The {kind} check could not judge part of this run: {error!r} ({where}).")


def run(fn: Callable[..., Any], args: tuple[Any, ...], steps: int | None) -> None:
    taps.watch([*(check() for check in CHECKS), _Progress(steps)], _check_failed)
    if device().type == "cpu":
        with engines.private_names():
            from labkit.engines.taps import pretend

            pretend.install(
                places.is_users, lambda what, mapped: remark("mapped" if mapped else "unmapped", what)
            )
    try:
        with suppress(_Enough):
            result = fn(*args)
            for _ in result if inspect.isgenerator(result) else ():
                pass
    except Exception as error:
        hub.tell("failed", error)
        raise
    finally:
        hub.tell("finished")
