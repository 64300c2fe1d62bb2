"""Compare a distributed program with one process: gradients, weights, buffers and values, step by step."""

from labkit.diffs.lockstep import compare
from labkit.diffs.result import Diff
from labkit.diffs.rows import Row

__all__ = ["Diff", "Row", "compare"]
