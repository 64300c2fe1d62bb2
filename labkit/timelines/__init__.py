"""`timeline`: what each rank's units did, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from labkit.engines import private_names
from labkit.ranks import LaunchOptions, RankFailure
from labkit.ranks.group import check_function, launch
from labkit.timelines.result import Trace

__all__ = ["Trace", "timeline"]


def timeline(fn: Callable[..., Any], /, *args: Any, **launch_options: Unpack[LaunchOptions]) -> Trace:
    """Run `fn(*args)` on fresh ranks and record every forward, gather, hook, reduction and collective.

    The trace is kept when the run fails; its `failure` is then set.

    >>> from torch.distributed.fsdp import fully_shard
    >>> def step():
    ...     fully_shard(torch.nn.Linear(2, 2), mesh=labkit.mesh())(torch.ones(2)).sum().backward()
    >>> [event.kind for event in labkit.timeline(step).events if event.rank == 0 and event.unit == ""]
    ['forward', 'gather', 'hook', 'unit-backward', 'post-hook', 'free', 'reduce']
    """
    from labkit.timelines import assemble

    check_function(fn)
    try:
        run = launch(_traced, fn, args, **launch_options)
    except RankFailure as failure:
        return assemble.trace(failure._posts, failure.with_traceback(None), [])
    return assemble.trace(run._posts, None, list(run))


def _traced(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with private_names():
        from labkit.timelines.collect import record

    return record(fn, args)
