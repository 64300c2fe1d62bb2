"""What the doctor runs on the ranks."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import labkit


def add_up() -> float:
    number = torch.tensor(dist.get_rank() + 1.0)
    dist.all_reduce(number)
    return number.item()


def one_process() -> dict[str, nn.Module]:
    return {"fsdp1": _step(_model(), _batch()), "fsdp2": _step(_model(), _batch())}


def sharded() -> dict[str, nn.Module]:
    first = FullyShardedDataParallel(_model(), device_id=labkit.device(), use_orig_params=True)
    second = _model()
    fully_shard(second, mesh=labkit.mesh())
    rows = labkit.split(_batch())
    return {"fsdp1": _step(first, rows), "fsdp2": _step(second, rows)}


def _model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def _batch() -> torch.Tensor:
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


def _step(model: nn.Module, rows: torch.Tensor) -> nn.Module:
    model(rows).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model
