"""The base of every invariant's rank side, and the small tools that they share."""

from __future__ import annotations

import math
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from labkit import engines
from labkit.diagnosis.findings import Evidence, Fact, Sighting, Withdrawn
from labkit.engines.taps import Observer, units
from labkit.engines.taps.operations import Operation
from labkit.ranks import places
from labkit.ranks.exchange import post

_SAMPLES = 16


class Check(Observer):
    """Watches one invariant on a rank. What needs all the ranks' facts goes in `judge`, which runs in the caller."""

    kind: ClassVar[str]
    explains: ClassVar[tuple[str, ...]] = ()  # the kinds that can follow from it

    def __init__(self) -> None:
        self._said: set[object] = set()
        self._occurrences: Counter[object] = Counter()

    @classmethod
    def judge(cls, evidence: Evidence) -> Iterator[Sighting]:
        yield from ()

    def sighting(self, message: str, fix: str, lab: str, names: Sequence[str] = (), **more: Any) -> Sighting:
        more["frame"] = more.get("frame") or places.caller()
        return Sighting(self.kind, message, fix, lab, tuple(names), **more)

    def say(self, sighting: Sighting) -> None:
        identity = sighting.fix, sighting.names, sighting.counts, sighting.frame
        if identity not in self._said or sighting.counts == "unless withdrawn":
            self._said.add(identity)
            post(sighting)

    def report(self, message: str, fix: str, lab: str, names: Sequence[str] = (), **more: Any) -> None:
        self.say(self.sighting(message, fix, lab, names, **more))

    def withdraw(self) -> None:
        post(Withdrawn(self.kind))

    def compare(self, key: tuple[Any, ...], value: Any, frame: places.Frame | None = None) -> None:
        """Post a fact, to be set beside the other ranks' n-th fact with this key."""
        self._occurrences[key] += 1
        post(Fact(self.kind, (*key, self._occurrences[key]), value, frame or places.caller()))


@dataclass(frozen=True)
class Print:
    """A few numbers that tell two tensors apart, and that rounding moves only a little."""

    shape: tuple[int, ...]
    norm: float
    total: float
    samples: tuple[float, ...]
    tolerance: float

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Print:
        flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
        tolerance = max(1e-4, 4 * torch.finfo(flat.dtype).eps) if flat.is_floating_point() else 0
        flat = flat.abs() if flat.is_complex() else flat
        flat = (
            flat
            if flat.dtype == torch.float64
            else flat.float()
            if flat.is_floating_point()
            else flat.double()
        )
        samples = tuple(flat[:: max(len(flat) // _SAMPLES, 1)][:_SAMPLES].tolist())
        return cls(tuple(tensor.shape), flat.norm().item(), flat.sum().item(), samples, tolerance)

    def differs(self, other: Print) -> bool:
        allowed = self.tolerance * max(self.norm, other.norm)
        if not math.isfinite(allowed):  # an overflow, which a GradScaler is about to deal with
            return False
        pairs = zip(
            (self.norm, self.total / 4, *self.samples),
            (other.norm, other.total / 4, *other.samples),
            strict=False,
        )
        return self.shape != other.shape or any(abs(mine - theirs) > allowed for mine, theirs in pairs)


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def live_parameters() -> dict[int, tuple[torch.Tensor, list[str]]]:
    """What an optimizer of the distributed models should hold, by id, with the names that each stands for."""
    live = {id(tensor): (tensor, slot.names) for unit in units.units for tensor, slot in unit.trained()}
    for model in units.models():
        for module, attribute, param in units.parameters_of(model):
            slot = units.slot_of(param)
            if slot is None or slot.unit.engine == "ddp":
                live.setdefault(id(param), (param, [units.name_of(module, attribute)]))
    return live


def memory_of(tensor: torch.Tensor) -> int:
    """An identity that a tensor shares with its views, and a DTensor with its local tensor. 0 if it has no memory."""
    local = engines.local_of(tensor)
    return local.untyped_storage().data_ptr() if local.layout == torch.strided else 0


def unit_label(unit: units.LiveUnit) -> str:
    return f"unit {unit.path}" if unit.path else "the root unit"


def module_calling(operation: Operation) -> torch.nn.Module | None:
    """The innermost module whose code led to this operation."""
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(operation.caller))
    return next((each for each in selves if isinstance(each, torch.nn.Module)), None)
