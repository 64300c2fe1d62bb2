"""What a rank tells the kernel about a step. Values travel later, and only those that are asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from labkit.engines.state import Region


class Key(NamedTuple):
    """`what` is a row's, "start" (a weight before training), "quiet" (see `watch.Adaptive`) or "output"."""

    name: str
    what: str


@dataclass(frozen=True, slots=True)
class Entry:
    """One rank's share of one tensor."""

    shape: tuple[int, ...]  # of the whole
    dtype: str  # "number" for a Python float, which does not say how it was computed
    engine: str
    region: Region
    partial: str | None
    term: int
    digest: bytes  # equal for equal shares, so that a replica travels once
    peak: float  # the largest finite magnitude
    finite: bool
    aliases: tuple[str, ...] = ()
    moved: float | None = None  # a weight's largest change since it was first seen
    among: float = 0.0  # for a value that is a copy of a gradient, the model's largest gradient
    travel: float = 0.0  # the sum of the learning rates of an adaptive optimizer's steps on it


@dataclass(frozen=True)
class Seen:
    """What was observed on a rank while the user's code ran."""

    precisions: frozenset[str] = frozenset()  # the floating-point types that it computed in
    inputs: bytes | None = None  # a fingerprint of all inputs so far; None if they could not be observed
    random: bool = False  # a forward pass drew random numbers
    updates: int = 0  # optimizer steps so far


@dataclass(frozen=True)
class Manifest:
    """Everything that one rank holds at one step."""

    entries: dict[Key, Entry] = field(default_factory=dict)
    seen: Seen = Seen()


class Request(NamedTuple):
    """Elements `start` to `stop` of a rank's flattened share."""

    key: Key
    start: int
    stop: int
