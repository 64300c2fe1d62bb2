"""A rank's second thread: says what the main thread is doing, and ends the rank if it is orphaned."""

from __future__ import annotations

import os
import selectors
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType

import torch

from labkit.ranks import places, recorder
from labkit.ranks.channel import Channel, Message
from labkit.ranks.states import Collective, Snapshot

_TORCH = os.path.dirname(torch.__file__) + os.sep
_C10D = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
# These block on other ranks without leaving a record.
_UNRECORDED = ("new_group", "split_group", "monitored_barrier", "init_process_group")


def start(channel: Channel, lifeline: int, folder: str) -> None:
    threading.Thread(
        target=_watch, args=(channel, lifeline, folder), name="labkit-watcher", daemon=True
    ).start()


def _watch(channel: Channel, lifeline: int, folder: str) -> None:
    selector = selectors.PollSelector()
    selector.register(channel.socket, selectors.EVENT_READ)
    selector.register(lifeline, selectors.EVENT_READ)
    with suppress(EOFError):
        while all(key.fd != lifeline for key, _ in selector.select()):
            ticket, with_places = channel.wait().body
            try:
                answer = snapshot(with_places)
            except Exception:  # the main thread changed something under us; the next probe will do
                answer = None
            channel.send(Message("snapshot", (ticket, answer)))
    abandon(folder)


def abandon(folder: str) -> None:
    """The caller or the template is gone."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def snapshot(with_places: bool) -> Snapshot:
    top = sys._current_frames()[threading.main_thread().ident or 0]
    walk = list(traceback.walk_stack(top))[::-1]
    position = hash(tuple((id(frame), frame.f_lasti) for frame, _ in walk))
    collectives = recorder.collectives(with_places)
    call = next((frame for frame, _ in walk if frame.f_code.co_filename == _C10D), None)
    arguments = call.f_locals if call else {}
    root = next((arguments[name] for name in ("src", "dst") if isinstance(arguments.get(name), int)), None)
    cpu, runnable = _activity()
    return Snapshot(
        stack=places.from_walk(walk),
        position=position,
        waits_in=_waits_in(top, call, [record for record in collectives if not record.done], root),
        root=root,
        collectives=collectives,
        transfers=recorder.open_transfers(),
        clock=time.monotonic(),
        cpu=cpu,
        runnable=runnable,
    )


def _waits_in(
    top: FrameType, call: FrameType | None, pending: list[Collective], root: int | None
) -> str | None:
    """What the main thread may be blocked in. A pending asynchronous collective alone blocks nothing."""
    if recorder.is_wait(top):
        if transfer := recorder.awaited_transfer(top):
            return str(transfer)
    elif not top.f_code.co_filename.startswith(_TORCH):
        return None
    name = call.f_code.co_name if call else ""
    if name in _UNRECORDED:
        return name
    if not pending:
        return None
    record = pending[-1] if call else pending[0]
    text = str(record)
    if name.startswith("reduce_scatter"):  # gloo builds it from an all-reduce on some releases
        text = text.replace("all_reduce", "reduce_scatter")
    if root is not None:
        text += f" {'from' if record.op in ('broadcast', 'scatter') else 'to'} rank {root}"
    if record.group != "0" and record.members:
        text += f" among ranks {', '.join(map(str, record.members))}"
    return text


def _activity() -> tuple[float, bool]:
    """CPU seconds used, and whether a thread wants the CPU now, leaving out the user's background threads."""
    others = {thread.native_id for thread in threading.enumerate() if thread is not threading.main_thread()}
    if sys.platform != "linux":
        return time.process_time() - time.thread_time(), False
    ticks, runnable = 0, False
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError):
            if int(task) not in others:
                fields = Path(f"/proc/self/task/{task}/stat").read_bytes().rpartition(b")")[2].split()
                ticks += int(fields[11]) + int(fields[12])
                runnable |= fields[0] in (b"R", b"D")
    return ticks / os.sysconf("SC_CLK_TCK"), runnable
