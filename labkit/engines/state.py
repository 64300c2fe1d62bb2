"""What an engine reports about a model on one rank, in terms that do not depend on the engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

Engine = Literal["plain", "ddp", "fsdp1", "fsdp2", "dtensor"]


@dataclass(frozen=True)
class Span:
    """Elements `start` to `stop` of the flattened whole tensor, which is how FSDP1 cuts."""

    start: int
    stop: int


@dataclass(frozen=True)
class Box:
    """The elements whose index along each dimension lies in one of that dimension's (start, stop) runs.

    A dimension has several runs only under strided sharding (FSDP2 over tensor parallelism).
    """

    runs: tuple[tuple[tuple[int, int], ...], ...]


Region = Span | Box


@dataclass(frozen=True)
class Part:
    """One rank's share of a whole tensor.

    Ranks with the same `region` and `term` hold copies, which ought to be equal. With `partial` set, the
    whole is that reduction ("sum", "avg", ...) over the terms.
    """

    local: torch.Tensor  # detached, never copied; holds the region's elements in order
    region: Region
    partial: str | None = None
    term: int = 0


@dataclass(frozen=True)
class Held:
    """A parameter, buffer or loose tensor as one rank holds it."""

    name: str  # as in the unwrapped model
    what: Literal["param", "buffer", "value"]
    shape: tuple[int, ...]  # of the whole tensor
    engine: Engine
    value: Part  # the lasting shard, even while the unit is gathered
    grad: Part | None
    requires_grad: bool
    compute_dtype: torch.dtype  # the lowest precision that the engine is set to compute or reduce it in
    unit: str | None = None  # module path of the FSDP unit that owns it; "" is the root
    aliases: tuple[str, ...] = ()  # its other names, when tied
