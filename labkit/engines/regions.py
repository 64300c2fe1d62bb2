"""Arithmetic on regions of a whole tensor, in numpy alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from labkit.engines.state import Box, Region, Span

Runs = tuple[tuple[int, int], ...]


def whole(shape: Sequence[int]) -> Box:
    """All of a tensor of this shape."""
    return Box(tuple(((0, size),) for size in shape))


def length(runs: Runs) -> int:
    """How many indices the runs cover."""
    return sum(stop - start for start, stop in runs)


def local_shape(region: Region) -> tuple[int, ...]:
    """The shape of the local tensor that holds the region."""
    if isinstance(region, Span):
        return (region.stop - region.start,)
    return tuple(map(length, region.runs))


def numel(region: Region) -> int:
    """How many elements the region has."""
    return math.prod(local_shape(region))


def index(region: Region, shape: Sequence[int]) -> tuple[Any, ...]:
    """A numpy index into an array of `shape` that selects the region, shaped like `local_shape(region)`.

    For a `Span` that is an integer array for each dimension; `take` and `place` need no such memory.
    """
    if isinstance(region, Span):
        if not shape:
            return (None, slice(region.start, region.stop))
        return coordinates(region, shape, np.arange(region.start, region.stop))
    if all(len(runs) <= 1 for runs in region.runs):
        return (*(slice(*runs[0]) if runs else slice(0, 0) for runs in region.runs), ...)
    return np.ix_(*map(_indices, region.runs))


def coordinates(span: Span, shape: Sequence[int], flat: np.ndarray) -> tuple[np.ndarray, ...]:
    """Where in the whole tensor these positions of the span's flattening lie."""
    sizes = local_shape(span.within) if span.within else shape
    order = span.order or tuple(range(len(sizes)))
    found = dict(zip(order, np.unravel_index(flat, [max(sizes[dim], 1) for dim in order]), strict=True))
    if span.within:
        return tuple(_indices(runs)[found[dim]] for dim, runs in enumerate(span.within.runs))
    return tuple(found[dim] for dim in range(len(sizes)))


def contains(region: Region, shape: Sequence[int], points: Sequence[np.ndarray]) -> np.ndarray:
    """Whether the region has each point; `points` has an integer array for each dimension."""
    inside = np.ones(np.broadcast_shapes(*(axis.shape for axis in points)), dtype=bool)
    box = region if isinstance(region, Box) else region.within or whole(shape)
    local = []
    for runs, axis in zip(box.runs, points, strict=True):
        inside &= sum(((start <= axis) & (axis < stop) for start, stop in runs), np.zeros_like(axis)) > 0
        local.append(sum(np.clip(axis - start, 0, stop - start) for start, stop in runs))
    if isinstance(region, Span):
        flat: Any = 0
        for dim in region.order or range(len(local)):
            flat = flat * length(box.runs[dim]) + local[dim]
        inside &= (region.start <= flat) & (flat < region.stop)
    return inside


def take(array: np.ndarray, region: Region) -> np.ndarray:
    """The region's elements of a whole array, as a view where that is possible."""
    if isinstance(region, Span) and _is_slice(region, array):
        return array.reshape(-1)[region.start : region.stop]
    return array[index(region, array.shape)]


def place(array: np.ndarray, region: Region, local: Any) -> None:
    """Write a rank's elements, or one number for all of them, into a whole array."""
    if np.ndim(local):
        if np.size(local) != numel(region):
            raise ValueError(
                f"a local tensor of shape {np.shape(local)} should be the {local_shape(region)} part of a "
                f"whole of shape {array.shape}. For uneven shards give DTensor.from_local shape= and stride=."
            )
        local = np.reshape(local, local_shape(region))
    if isinstance(region, Span) and _is_slice(region, array):
        array.reshape(-1)[region.start : region.stop] = local
    else:
        array[index(region, array.shape)] = local


def combine(partial: str, terms: Sequence[np.ndarray]) -> np.ndarray:
    """The reduction that `Part.partial` names, over one array for each term."""
    stacked = np.stack(terms)
    if partial.startswith("norm "):
        norms = np.linalg.norm(stacked.reshape(len(terms), -1), float(partial.split()[1]), axis=0)
        return norms.reshape(stacked.shape[1:])
    reductions: dict[str, Any] = {
        "sum": np.sum,
        "avg": np.mean,
        "max": np.max,
        "min": np.min,
        "product": np.prod,
    }
    if partial not in reductions:
        raise ValueError(f"cannot rebuild a Partial({partial}) tensor; redistribute it to Replicate() first")
    return np.asarray(reductions[partial](stacked, axis=0))


def _is_slice(span: Span, array: np.ndarray) -> bool:
    return span.order is None and span.within is None and array.flags.c_contiguous


def _indices(runs: Runs) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in runs or ((0, 0),)])
