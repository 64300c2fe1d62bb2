"""The wrappers that exist in this process, their parameters, and what the user calls them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from labkit.engines import tree
from labkit.engines.state import Engine


@dataclass(eq=False)
class Slot:
    """One parameter of a unit: an attribute of a module, which different tensors stand in at different times."""

    unit: LiveUnit
    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    requires_grad: bool  # when it was wrapped, like `dtype`
    dtype: torch.dtype
    source: Any = None  # the engine's own record of it

    @property
    def name(self) -> str:
        return name_of(self.module, self.attribute)


@dataclass(eq=False)
class LiveUnit:
    """An FSDP unit, or a whole DDP wrapper. This base class is a unit that is never sharded."""

    engine: Engine
    wrapper: Any  # the module that the user calls
    module: nn.Module  # the user's own
    slots: list[Slot] = field(default_factory=list)
    gathered: bool = False
    active: bool = False  # inside its forward

    @property
    def path(self) -> str:
        return name_of(self.module)

    @property
    def label(self) -> str:
        return self.path or tree.class_name(self.module)

    @property
    def gathered_bytes(self) -> int:
        return 0

    def is_whole(self, tensor: torch.Tensor) -> bool:
        """Does this stand-in for one of the slots have all the parameter's elements now?"""
        return True


units: list[LiveUnit] = []
_stand_ins: dict[int, tuple[weakref.ref[torch.Tensor], Slot]] = {}
_parents: dict[int, list[tuple[weakref.ref[nn.Module], str]]] = {}
_paths: dict[int, tuple[weakref.ref[nn.Module], str]] = {}


def stands_for(tensor: torch.Tensor | None, slot: Slot) -> None:
    if tensor is not None:
        key = id(tensor)
        _stand_ins[key] = weakref.ref(tensor, lambda _: _stand_ins.pop(key, None)), slot


def slot_of(value: object) -> Slot | None:
    found = _stand_ins.get(id(value))
    return found[1] if found else None


def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_adopted)


def _adopted(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    _paths.clear()
    if child is not None:
        if id(child) not in _parents:
            weakref.finalize(child, _parents.pop, id(child), None)
        _parents.setdefault(id(child), []).append((weakref.ref(parent), name))


def top_of(module: nn.Module) -> nn.Module:
    """The outermost module that contains this one."""
    seen = set()
    while id(module) not in seen:
        seen.add(id(module))
        module = next(_containers(module), module)
    return module


def _containers(module: nn.Module) -> Iterator[nn.Module]:
    for reference, name in _parents.get(id(module), ()):
        if (parent := reference()) is not None and parent._modules.get(name) is module:
            yield parent
    # A copied or unpickled module never registered its children.
    for unit in reversed(units):
        if unit.wrapper is not module and any(inner is module for inner in unit.wrapper.modules()):
            yield unit.wrapper


def name_of(module: nn.Module, attribute: str = "") -> str:
    """The dotted name in the unwrapped model."""
    if id(module) not in _paths or _paths[id(module)][0]() is not module:
        for node in reversed(list(tree.walk(top_of(module)))):
            _paths.update({id(layer): (weakref.ref(layer), node.path) for layer in node.layers})
    path = _paths[id(module)][1] if id(module) in _paths else tree.class_name(module)
    return ".".join(filter(None, (path, attribute)))
