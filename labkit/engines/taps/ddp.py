"""Taps on DistributedDataParallel. Its reducer is C++, and shows only in the flight recorder."""

from __future__ import annotations

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from labkit.engines import tree
from labkit.engines.taps.hub import hub, tap
from labkit.engines.taps.units import LiveUnit, Slot, stands_for, units

_by_wrapper: dict[int, LiveUnit] = {}


def install() -> None:
    tap(DistributedDataParallel, "__init__", _wrapping, _wrapped)
    tap(DistributedDataParallel, "_pre_forward", _enter)
    tap(DistributedDataParallel, "_post_forward", after=_leave)


def _wrapping(wrapper: Any, /, module: Any, *_: Any, **__: Any) -> None:
    hub.tell("wrapping", module, "ddp")


def _wrapped(result: None, wrapper: Any, /, *_: Any, **__: Any) -> None:
    unit = _by_wrapper[id(wrapper)] = LiveUnit("ddp", wrapper, next(tree.walk(wrapper)).module)
    managed = {id(param) for param in wrapper._module_parameters}
    for module in wrapper.module.modules():
        for attribute, param in module.named_parameters(recurse=False):
            if id(param) in managed:
                managed.remove(id(param))
                slot = Slot(
                    unit, module, attribute, tuple(param.shape), param.requires_grad, param.dtype, param
                )
                unit.slots.append(slot)
                stands_for(param, slot)
    units.append(unit)
    hub.tell("wrapped", unit)


def _enter(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    if unit := _by_wrapper.get(id(wrapper)):
        unit.active = True
        hub.tell("enter", unit, (args, kwargs))


def _leave(output: Any, wrapper: Any, /, *_: Any) -> None:
    if unit := _by_wrapper.get(id(wrapper)):
        unit.active = False
        hub.tell("leave", unit, output, [])
