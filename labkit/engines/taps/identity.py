"""A mapping that knows tensors by identity."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

import torch

Value = TypeVar("Value")


class ByTensor(Generic[Value]):
    """It keeps parameters alive, since torch refuses to swap one that has a weak reference, and no other tensor."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, Value]] = {}

    def __setitem__(self, tensor: torch.Tensor, value: Value) -> None:
        key, entries = id(tensor), self._entries
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        entries[key] = (
            tensor if is_parameter else weakref.ref(tensor, lambda _: entries.pop(key, None)),
            value,
        )

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, tensor: object) -> Value | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry else None

    def discard(self, tensor: object) -> None:
        self._entries.pop(id(tensor), None)

    def clear(self) -> None:
        self._entries.clear()
