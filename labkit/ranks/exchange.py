"""A side channel for instruments on the ranks. It adds no collective to the user's groups."""

from __future__ import annotations

import threading
from typing import TypeVar

from labkit.ranks import context, packing
from labkit.ranks.channel import Message

Value = TypeVar("Value")
_turn = threading.Lock()


def exchange(value: Value, what: str) -> list[Value]:
    """Every rank's value, by rank. All ranks must call it; `what` names the call if one does not."""
    if context.seat:
        frames = packing.pack(value)
        reply = ask(Message("exchange", what, frames))
        parts = iter(reply.frames)
        return [packing.unpack([next(parts) for _ in range(n_frames)]) for n_frames in reply.body]
    import torch.distributed as dist

    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def post(value: object) -> None:
    """Hand labkit's own plain data to the caller now. It arrives even if this rank dies next."""
    if context.seat:
        context.seat.calls.send(Message("post", value))


def ask(message: Message) -> Message:
    """Send to the supervisor and wait for its answer."""
    assert context.seat
    with _turn:
        context.seat.calls.send(message)
        return context.seat.calls.wait()
