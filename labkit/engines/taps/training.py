"""Taps on backward and on optimizers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from labkit.engines.taps.hub import hub

_depth = 0


def install() -> None:
    run_backward = torch.autograd._engine_run_backward

    @functools.wraps(run_backward)
    def tapped(roots: Any, *args: Any, **kwargs: Any) -> Any:
        global _depth
        if not kwargs.get("accumulate_grad"):  # `autograd.grad`, which no engine reduces
            return run_backward(roots, *args, **kwargs)
        hub.tell("backward", roots, _depth)
        _depth += 1
        try:
            result = run_backward(roots, *args, **kwargs)
        finally:
            _depth -= 1
        hub.tell("backward_done", _depth)
        return result

    torch.autograd._engine_run_backward = tapped  # type: ignore[assignment]
    register_optimizer_step_pre_hook(
        torch.compiler.disable(lambda optimizer, *_: hub.tell("step", optimizer))
    )
    register_optimizer_step_post_hook(
        torch.compiler.disable(lambda optimizer, *_: hub.tell("stepped", optimizer))
    )
