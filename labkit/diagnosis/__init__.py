"""`diagnose`: run the user's code unchanged, and report which rule of distributed training it breaks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from labkit.diagnosis.report import Report
from labkit.engines import private_names
from labkit.ranks import Group, LaunchOptions, RankFailure
from labkit.ranks.group import check_function
from labkit.ranks.options import whole_number

__all__ = ["Report", "diagnose"]


def diagnose(
    fn: Callable[..., Any], /, *args: Any, steps: int | None = None, **launch_options: Unpack[LaunchOptions]
) -> Report:
    """Run `fn(*args)` on fresh ranks and watch the invariants that hold in every correct program.

    `steps` ends the run after that many steps of a wrapped model's optimizer. A run that fails still has its report.

    >>> def bypass():
    ...     model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    ...     model.module(torch.rand(2)).backward()
    ...     torch.optim.SGD(model.parameters()).step()
    >>> [finding.kind for finding in labkit.diagnose(bypass).findings]
    ['replica-drift']
    """
    check_function(fn)
    return watch(fn, args, steps, launch_options, group_ready=True)


def watch(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    steps: int | None,
    options: LaunchOptions,
    group_ready: bool,
) -> Report:
    if steps is not None:
        whole_number("steps", steps, 1, 2**63)
    with Group(**options) as group:
        group._lasting, group._group_ready = False, group_ready
        with private_names():
            from labkit.diagnosis import verdict

        try:
            return verdict.report(group.run(_watched, fn, args, steps)._posts, None)
        except RankFailure as failure:
            return verdict.report(failure._posts, failure.with_traceback(None))


def _watched(fn: Callable[..., Any], args: tuple[Any, ...], steps: int | None) -> None:
    from labkit.diagnosis.session import run

    run(fn, args, steps)
