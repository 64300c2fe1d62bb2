"""The module tree as it was before anything wrapped it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

_INNER = (
    (FullyShardedDataParallel, "_fsdp_wrapped_module"),
    (nn.parallel.DistributedDataParallel, "module"),
    (nn.DataParallel, "module"),
    (ActivationWrapper, "_checkpoint_wrapped_module"),
)


@dataclass(frozen=True)
class Node:
    """A module of the unwrapped model."""

    path: str
    module: nn.Module
    layers: tuple[nn.Module, ...]  # its wrappers, outermost first, and then itself

    def name(self, attribute: str) -> str:
        """The dotted name of one of its attributes."""
        return f"{self.path}.{attribute}" if self.path else attribute

    def covers(self, name: str) -> bool:
        """Whether the parameter of that dotted name lies in or below this module."""
        return name.startswith(self.name(""))


def class_name(module: nn.Module) -> str:
    """The name of the module's class before `fully_shard` gave it a new one."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule)).__name__


def _wrapped_as(module: nn.Module) -> str | None:
    """The attribute in which a wrapper keeps its module."""
    # The compiler is slow to import, and already loaded if anything has been compiled.
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    if compiler and isinstance(module, compiler.OptimizedModule):
        return "_orig_mod"
    return next((name for kind, name in _INNER if isinstance(module, kind)), None)


def walk(module: nn.Module, path: str = "") -> Iterator[Node]:
    """Every module, parents first; one that is used in two places comes twice."""
    layers = [module]
    while inner := _wrapped_as(layers[-1]):
        layers.append(getattr(layers[-1], inner))
    node = Node(path, layers[-1], tuple(layers))
    yield node
    for name, child in node.module._modules.items():
        if child is not None:
            yield from walk(child, node.name(name))
