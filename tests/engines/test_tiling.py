"""Random models under every engine: the parts rebuild one process's weights and gradients exactly."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import labkit
from labkit.engines import read_model, read_units, regions


class Block(nn.Module):
    def __init__(self, width, rng):
        super().__init__()
        hidden = rng.randint(1, 7) * rng.choice([1, 2])
        self.up = nn.Linear(width, hidden, bias=rng.random() < 0.7)
        self.down = nn.Linear(hidden, width)
        self.register_buffer("scale", torch.rand(width))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.scale


class Net(nn.Module):
    def __init__(self, rng, freeze):
        super().__init__()
        self.width = width = rng.randint(2, 6)
        self.gain = nn.Parameter(torch.rand(1))
        self.first = nn.Linear(width, width)
        self.conv = nn.Conv2d(2, 3, 2)
        self.blocks = nn.Sequential(*(Block(width, rng) for _ in range(rng.randint(1, 3))))
        self.last = nn.Linear(width, width)
        if rng.random() < 0.5:
            self.last.weight = self.first.weight
        if rng.random() < 0.5:
            nn.utils.parametrizations.weight_norm(self.blocks[0].down)
        if freeze and rng.random() < 0.5:
            self.first.bias.requires_grad_(False)

    def forward(self, x):
        image = x.sum(1).reshape(-1, 1, 1, 1) * torch.arange(8.0).reshape(1, 2, 2, 2)
        return self.last(self.blocks(self.first(x) * self.gain)).square().mean() + self.conv(image).mean()


def grid(names):
    size = dist.get_world_size()
    inner = 2 if size % 2 == 0 else size
    return init_device_mesh("cpu", (size // inner, inner), mesh_dim_names=names)


def ddp(net, rng):
    return nn.parallel.DistributedDataParallel(net)


def fsdp1(strategy, orig, net, rng):
    options = {"device_id": torch.device("cpu"), "use_orig_params": orig}
    if "HYBRID" in strategy:
        options["device_mesh"] = grid(("replicate", "shard"))
    wrap = partial(FullyShardedDataParallel, sharding_strategy=ShardingStrategy[strategy], **options)
    if not orig and rng.random() < 0.5:
        net.conv.to(memory_format=torch.channels_last)
    for number, block in enumerate(net.blocks):
        block = checkpoint_wrapper(block) if rng.random() < 0.3 else block
        net.blocks[number] = wrap(block) if rng.random() < 0.7 else block
    return wrap(net)


def fsdp2(kind, net, rng):
    mesh = grid(("dp", "tp")) if kind != "flat" else init_device_mesh("cpu", (dist.get_world_size(),))
    if kind == "tp":
        for block in net.blocks[1:]:
            if block.up.out_features % mesh["tp"].size() == 0:
                parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        mesh = mesh["dp"]

    def by_columns(param):
        return Shard(1) if kind == "flat" and param.ndim > 1 and param.shape[1] % mesh.size() == 0 else None

    for number, block in enumerate(net.blocks):
        if rng.random() < 0.3:
            net.blocks[number] = block = checkpoint_wrapper(block)
        if rng.random() < 0.7:
            fully_shard(block, mesh=mesh, shard_placement_fn=by_columns)
    return fully_shard(net, mesh=mesh)


STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
ENGINES = {
    "ddp": ddp,
    **{f"fsdp1 {s} orig={o}": partial(fsdp1, s, o) for s in STRATEGIES for o in (True, False)},
    **{f"fsdp2 {kind}": partial(fsdp2, kind) for kind in ("flat", "hybrid", "tp")},
}


def plain(part):
    return None if part is None else (part.region, part.local.numpy().copy())


def one_case(engine, seed):
    rng = random.Random(f"{engine} {seed}")
    torch.manual_seed(seed)
    single = Net(rng, freeze="orig=False" not in engine)
    model = ENGINES[engine](copy.deepcopy(single), rng)
    size = dist.get_world_size()
    ways, mine = size, dist.get_rank()
    if engine == "fsdp2 tp":
        mesh = grid(("dp", "tp"))["dp"]
        ways, mine = mesh.size(), mesh.get_local_rank()
    batch = torch.randn(2 * ways, single.width)
    assert all(held.grad is None for held in read_model(model))
    model(batch.chunk(ways)[mine]).backward()
    single(batch).backward()

    helds = read_model(model)
    expected = dict(single.named_parameters()) | dict(single.named_buffers())
    assert [held.name for held in helds] == list(expected), engine
    assert [held.shape for held in helds] == [tensor.shape for tensor in expected.values()]
    assert [held.requires_grad for held in helds] == [tensor.requires_grad for tensor in expected.values()]
    real = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    ours = [held.value.local for held in helds if held.what == "param"]
    assert {t.untyped_storage().data_ptr() for t in ours if t.numel()} <= {
        t.untyped_storage().data_ptr() for t in real
    }, "a weight was copied"
    if "orig=False" in engine:
        padding = sum(unit.padding for unit in read_units(model))
        assert sum(t.numel() for t in ours) + padding == sum(t.numel() for t in real)
    else:
        assert [t.numel() for t in ours] == [t.numel() for t in real]
    truth = {n: (t.detach().numpy(), None if t.grad is None else t.grad.numpy()) for n, t in expected.items()}
    return truth, {held.name: (plain(held.value), plain(held.grad)) for held in helds}


def all_cases(seed):
    return {engine: one_case(engine, seed) for engine in ENGINES}


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 5])
def test_parts_tile_each_tensor_and_equal_one_process(world_size):
    run = labkit.launch(all_cases, world_size, world_size=world_size)
    for engine, (truth, _) in run[0].items():
        for name, wholes in truth.items():
            for which, whole in enumerate(wholes):
                parts = [result[engine][1][name][which] for result in run]
                label = f"{engine}: {name} {('value', 'grad')[which]}"
                if whole is None:
                    assert parts == [None] * world_size, label
                    continue
                covered = np.zeros(whole.shape, dtype=int)
                for region in {region for region, _ in parts}:
                    regions.place(covered, region, regions.take(covered, region) + 1)
                assert (covered == 1).all(), label
                for region, local in parts:
                    tolerance = 1e-4 * which
                    np.testing.assert_allclose(
                        local, regions.take(whole, region), tolerance, tolerance, err_msg=label
                    )
