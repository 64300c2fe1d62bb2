"""The models and loops that the faulty and the correct programs share."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit

FSDPS = ("fsdp1", "flat", "fsdp2")
ENGINES = ("ddp", *FSDPS)
FAULTS, FIXED = [], []


def fault(kind, *engines, name=None, fixed=True):
    """`program(engine, fixed)` breaks this rule, on a line marked `# here` if it has one, unless `fixed`."""

    def register(program):
        for engine in engines:
            label = f"{program.__name__}-{engine}"
            FAULTS.append(pytest.param(program, engine, kind, name, id=label))
            FIXED.extend([pytest.param(program, engine, id=label)] * fixed)
        return program

    return register


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

    def encode(self, x):
        return self.up(x)


class Net(nn.Module):
    def __init__(self, run=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head, self.run = Block(), Block(), nn.Linear(4, 4), run

    def forward(self, x):
        return self.run(self, x) if self.run else self.head(self.second(self.first(x))).tanh()


def wrap(net, engine, **options):
    if engine == "ddp":
        return DDP(net, **options)
    if engine in ("fsdp2", "tp"):
        for block in (module for module in net.modules() if isinstance(module, Block)):
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, labkit.mesh(), plan) if engine == "tp" else fully_shard(
                block, mesh=labkit.mesh(), **options
            )
        return net if engine == "tp" else fully_shard(net, mesh=labkit.mesh(), **options)
    policy = ModuleWrapPolicy({Block})
    return FSDP(
        net, auto_wrap_policy=policy, device_id=labkit.device(), use_orig_params=engine == "fsdp1", **options
    )


def batches(n=2, seed=None):
    generator = torch.Generator().manual_seed(dist.get_rank() + 1 if seed is None else seed)
    return torch.randn(n, 3, 4, generator=generator)


def train(model, optimizer=None, data=None, loss=None, before_step=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for x in batches() if data is None else data:
        optimizer.zero_grad()
        (loss(x) if loss else model(x).float().square().mean()).backward()
        if before_step:
            before_step()
        optimizer.step()
    return optimizer


def folder():
    return os.environ["LAB_FOLDER"]


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local):
        return gather(local)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return labkit.split(grad)


@torch.no_grad()
def gather(local):
    everyones = local.new_empty(len(local) * dist.get_world_size(), 4)
    dist.all_gather_into_tensor(everyones, local)
    return everyones


def initialise(net):
    for module in net.modules():
        getattr(module, "reset_parameters", list)()
