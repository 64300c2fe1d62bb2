"""Seeded properties over random models, world sizes and engines: correct is ok, and a fault gets its verdict."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import labkit


def fsdp1(model, **options):
    policy = ModuleWrapPolicy({nn.Sequential})
    return FSDP(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)


def fsdp2(model, mesh=None):
    for block in model:
        fully_shard(block, mesh=mesh or labkit.mesh())
    return fully_shard(model, mesh=mesh or labkit.mesh())


def tensor_parallel(model, mesh=None):
    for block in model:
        parallelize_module(block, mesh or labkit.mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


ENGINES = {
    "ddp": DDP,
    "flat": fsdp1,
    "original": partial(fsdp1, use_orig_params=True),
    "grad_op": partial(fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "no_shard": partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp2": fsdp2,
    "tp": tensor_parallel,
    "hybrid": lambda model: fsdp2(model, square()),
    "2d": lambda model: fsdp2(tensor_parallel(model, (mesh := square())["inner"]), mesh["outer"]),
}
EVERYWHERE = ["ddp", "flat", "original", "fsdp2", "tp"]
FAULTS = {
    "scaled": lambda loss: loss * 3,
    "nonfinite": lambda loss: loss * torch.inf,
    "differs": torch.square,
}


def trained(engine, seed, distributed, fault=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    widths = [rng.randint(2, 7) for _ in range(rng.randint(2, 3))]
    model = nn.Sequential(
        *(
            nn.Sequential(nn.Linear(a, 60), nn.Tanh(), nn.Linear(60, b, bias=rng.random() < 0.7))
            for a, b in zip(widths, widths[1:], strict=False)  # noqa: RUF007
        )
    )
    data = torch.randn(60, widths[0])
    if distributed:
        model = ENGINES[engine](model)
        data = {"tp": data, "2d": data.chunk(2)[dist.get_rank() // 2 % 2]}.get(engine, labkit.split(data))
    optimizer = rng.choice([partial(torch.optim.SGD, lr=0.1, momentum=0.9), torch.optim.AdamW])(
        model.parameters()
    )
    for _ in range(2):
        optimizer.zero_grad()
        errors = model(data).sub(1).square()
        (FAULTS[fault](errors) if fault and distributed else errors).mean().backward()
        optimizer.step()
        yield model


def side_by_side(cases, distributed):
    for models in zip(
        *(trained(engine, seed, distributed, fault) for engine, seed, fault in cases), strict=True
    ):
        yield {f"{engine}-{fault}": model for (engine, _, fault), model in zip(cases, models, strict=True)}


def compared(cases, world_size):
    return labkit.compare(
        partial(side_by_side, cases, True),
        reference=partial(side_by_side, cases, False),
        world_size=world_size,
    )


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 5])
def test_a_correct_program_is_ok(world_size):
    engines = ENGINES if world_size == 4 else EVERYWHERE
    diff = compared([(engine, 10 * world_size + nth, None) for nth, engine in enumerate(engines)], world_size)
    diff.assert_ok()
    for engine in engines:
        found = {(row.what, row.step) for row in diff.rows if row.name == f"{engine}-None.0.2.weight"}
        assert found == {("grad", 0), ("grad", 1), ("param", 0), ("param", 1)}


@pytest.mark.parametrize(("fault", "world_size"), [("scaled", 2), ("nonfinite", 2), ("differs", 3)])
def test_a_planted_fault_gets_its_verdict(fault, world_size):
    diff = compared([(engine, nth, fault) for nth, engine in enumerate(EVERYWHERE)], world_size)
    rows = [row for row in diff.rows if (row.what, row.step) == ("grad", 0) and row.name.endswith("weight")]
    assert {row.verdict for row in rows} == {fault}
    if fault == "scaled":
        assert [row.factor for row in rows] == pytest.approx([3] * len(rows), rel=1e-4)


def escaping(distributed):
    """In each model, something escapes its engine."""
    rank, models = dist.get_rank(), {}
    for engine in ("ddp", "fsdp1", "fsdp2", "frozen", "some ranks"):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
        data, run = labkit.split(torch.randn(8, 3)), model
        if distributed and engine == "ddp":
            model = DDP(model)
        elif distributed and engine == "fsdp1":
            model = run = FSDP(model, device_id=torch.device("cpu"), ignored_states=[model[0]])
        elif distributed and engine == "fsdp2":
            fully_shard(model, mesh=labkit.mesh(), ignored_params=set(model[0].parameters()))
        elif distributed and (engine == "frozen" or rank == 1):
            model[0].requires_grad_(False)
        run(data).square().mean().backward()
        models[engine] = model
    return models


def test_what_escapes_the_engine_is_unsynced_or_missing():
    diff = labkit.compare(partial(escaping, True), reference=partial(escaping, False))
    for engine in ("ddp", "fsdp1", "fsdp2"):
        row = diff.row(f"{engine}.0.weight.grad")
        assert (row.verdict, row.hint) == ("unsynced", "the ranks disagree, while their mean is right")
    assert diff.row("fsdp1.1.weight").verdict == diff.row("fsdp2.1.weight").verdict == "match"
    assert diff.row("frozen.0.weight", "grad").verdict == "missing"
    assert diff.row("some ranks.0.weight").hint == "no gradient on rank 1"


def unusual(distributed):
    tied = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    tied[1].weight = tied[0].weight
    sparse = nn.Embedding(6, 4, sparse=True)
    last = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    norm = nn.BatchNorm1d(3)
    if distributed:
        tied, sparse, last, norm = fsdp1(tied), DDP(sparse), fsdp1(last), DDP(norm)
    tokens = labkit.split(torch.arange(6))
    inputs = tokens, tokens, labkit.split(torch.randn(4, 2, 3, 3)), labkit.split(torch.randn(8, 3))
    models = {"tied": tied, "sparse": sparse, "last": last, "norm": norm}
    for model, data in zip(models.values(), inputs, strict=True):
        model(data).square().mean().backward()
    return models


def test_ties_sparse_gradients_memory_formats_and_buffers():
    diff = labkit.compare(partial(unusual, True), reference=partial(unusual, False))
    assert {row.name.split(".")[0] for row in diff.rows if row.verdict != "match"} == {"norm"}
    assert diff.row("running_mean").what == "buffer"
    assert diff.row("running_mean").verdict == "unsynced"
    assert diff.row("num_batches_tracked").verdict == "match"
