"""Taps on FullyShardedDataParallel."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.utils import _apply_to_tensors

from labkit.engines import tree
from labkit.engines.taps.hub import hub, tap
from labkit.engines.taps.units import LiveUnit, Slot, stands_for, units

_by_state: dict[int, Fsdp1Unit] = {}  # by the id of a wrapper, and of its handle


class Fsdp1Unit(LiveUnit):
    @property
    def sharded(self) -> bool:
        return bool(self.slots) and self.wrapper._handle.uses_sharded_strategy

    @property
    def gathered_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._gathered_storages())

    def _gathered_storages(self) -> list[torch.UntypedStorage]:
        flat = self.wrapper._handle.flat_param
        copies = (
            getattr(flat, name, None) for name in ("_full_param_padded", "_full_prec_full_param_padded")
        )
        return [copy.untyped_storage() for copy in copies if copy is not None]

    def is_whole(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        return not self.sharded or (
            storage.nbytes() > 0 and any(storage is s for s in self._gathered_storages())
        )

    def note_stand_ins(self) -> None:
        for slot in self.slots:
            stands_for(slot.source, slot)
            stands_for(
                vars(slot.module).get(slot.attribute, slot.module._parameters.get(slot.attribute)), slot
            )


def install() -> None:
    tap(FullyShardedDataParallel, "__init__", _wrapping, _wrapped)
    tap(FullyShardedDataParallel, "forward", _enter)
    tap(FlatParamHandle, "_use_unsharded_flat_param", after=_gathered)
    tap(FlatParamHandle, "_free_unsharded_flat_param", after=_freed)
    tap(_runtime_utils, "_register_pre_backward_hooks", after=_leave)
    tap(_runtime_utils, "_pre_backward_hook", _enter_backward)
    tap(_runtime_utils, "_post_backward_hook", _telling("gradients_ready"), _leave_backward)
    for name in ("_reduce_grad", "_reduce_grad_no_shard"):
        tap(_runtime_utils, name, _reduce)


def _wrapping(wrapper: Any, /, module: Any, *_: Any, **__: Any) -> None:
    hub.tell("wrapping", module, "fsdp1")


def _wrapped(result: None, wrapper: Any, /, *_: Any, **__: Any) -> None:
    unit = _by_state[id(wrapper)] = Fsdp1Unit("fsdp1", wrapper, next(tree.walk(wrapper)).module)
    units.append(unit)
    if handle := wrapper._handle:
        _by_state[id(handle)] = unit
        flat = handle.flat_param
        for number, info in enumerate(flat._param_infos):
            original = None if flat._params is None else flat._params[number]
            trained = (flat if original is None else original).requires_grad
            shape = tuple(flat._shapes[number])
            unit.slots.append(Slot(unit, info.module, info.param_name, shape, trained, flat.dtype, original))
        unit.note_stand_ins()
    hub.tell("wrapped", unit)


def _enter(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    if unit := _by_state.get(id(wrapper)):
        unit.active = not _in_backward(wrapper)
        if unit.active:
            hub.tell("enter", unit, (args, kwargs))


def _in_backward(wrapper: Any) -> bool:
    """Activation checkpointing runs forward again, and the engine then leaves its hooks as they are."""
    return bool(wrapper._handle) and wrapper._handle._training_state.name == "BACKWARD_PRE"


def _leave(output: Any, wrapper: Any, /, *_: Any) -> None:
    if unit := _by_state.get(id(wrapper)):
        hooked: list[torch.Tensor] = []
        if torch.is_grad_enabled():
            _apply_to_tensors(lambda tensor: hooked.append(tensor) or tensor, output)  # type: ignore[func-returns-value]
        unit.active = False
        hub.tell("leave", unit, output, [tensor for tensor in hooked if tensor.requires_grad])


def _gathered(result: None, handle: Any, /, *_: Any) -> None:
    if (unit := _by_state.get(id(handle))) and unit.sharded:
        unit.note_stand_ins()
        if not unit.gathered:
            unit.gathered = True
            hub.tell("gathered", unit)


def _freed(result: None, handle: Any) -> None:
    if (unit := _by_state.get(id(handle))) and unit.gathered:
        unit.gathered = False
        hub.tell("freed", unit)


def _enter_backward(wrapper: Any, /, *_: Any) -> None:
    if (unit := _by_state.get(id(wrapper))) and not getattr(wrapper._handle, "_ran_pre_backward_hook", False):
        hub.tell("enter_backward", unit)


def _telling(event: str) -> Any:
    def tell(wrapper: Any, /, *_: Any) -> None:
        if unit := _by_state.get(id(wrapper)):
            hub.tell(event, unit)

    return tell


def _leave_backward(result: Any, wrapper: Any, /, *_: Any) -> None:
    _telling("leave_backward")(wrapper)


def _reduce(wrapper: Any, /, *_: Any) -> None:
    if unit := _by_state.get(id(wrapper)):
        hub.tell("reduce", unit, unit.slots)
