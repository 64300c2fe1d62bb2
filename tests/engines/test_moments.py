"""Models that are read at awkward moments, or were put together in awkward ways."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import labkit
from labkit.engines import UnsupportedTorch, read_model, read_tensor, read_units, regions

NAMES = ["0.weight", "0.bias", "1.weight", "1.bias", "2.weight", "2.bias"]
FSDP = ["orig", "flat", "fsdp2"]


@pytest.fixture(scope="module")
def group():
    with labkit.Group(world_size=4) as ranks:
        yield ranks


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 3))


def shard(engine, module, **options):
    if engine == "fsdp2":
        return fully_shard(module, mesh=labkit.mesh(), **options)
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(module, device_id=cpu, use_orig_params=engine == "orig", **options)


def nested(engine, **options):
    """The wrapped model, with units "" and "1", and its three layers."""
    model = net()
    layers = list(model)
    model[1] = shard(engine, model[1], **options)
    return shard(engine, model, **options), layers


def loss(model):
    return model(torch.full((2, 3), 1.0 + dist.get_rank())).square().sum()


def gathered(model):
    return [unit.path for unit in read_units(model) if unit.gathered]


def assert_shards(model):
    """The values are the lasting shards of the initial weights."""
    helds = read_model(model)
    assert [held.name for held in helds] == NAMES
    for held, param in zip(helds, net().parameters(), strict=True):
        expected = regions.take(param.detach().numpy(), held.value.region)
        np.testing.assert_array_equal(held.value.local.numpy(), expected)
    return helds


def during_forward_and_backward(engine, low):
    options = {"mixed_precision": MixedPrecision(torch.bfloat16)}
    if engine == "fsdp2":
        options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    model, layers = nested(engine, **(options if low else {}))
    before = [held.value.region for held in assert_shards(model)]
    seen = []

    def look(*_):
        assert [held.value.region for held in assert_shards(model)] == before
        seen.append(gathered(model))

    def on_output(module, args, output):
        look()
        assert read_units(model)[0].state.startswith("FORWARD")
        assert [(held.name, held.shape) for held in read_model(module)] == [
            ("weight", (3, 5)),
            ("bias", (3,)),
        ]
        assert [unit.gathered for unit in read_units(module)] == [True]
        output.register_hook(look)

    layers[1].register_forward_pre_hook(look)
    layers[2].register_forward_hook(on_output)
    loss(model).backward()
    look()
    assert seen == [["", "1"], [""], [""], []]
    assert {held.compute_dtype for held in read_model(model)} == {torch.bfloat16 if low else torch.float32}


def without_sync(engine):
    model, _ = nested(engine)
    single = net()
    loss(single).backward()
    if engine == "fsdp2":
        model.set_requires_gradient_sync(False)
        loss(model).backward()
    else:
        with model.no_sync():
            loss(model).backward()
    for held, param in zip(assert_shards(model), single.parameters(), strict=True):
        assert regions.numel(held.grad.region) == param.numel() and held.grad.partial is None
        torch.testing.assert_close(held.grad.local.reshape(param.shape), param.grad)


def after_zero_grad(engine):
    model, _ = nested(engine)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    loss(model).backward()
    assert all(held.grad is not None for held in read_model(model))
    optimizer.zero_grad()
    assert all(held.grad is None for held in read_model(model) if held.value.local.numel())
    loss(model)
    assert all(held.grad is None for held in read_model(model) if held.value.local.numel())


def after_a_failed_backward(engine):
    model, layers = nested(engine)

    def fail(grad):
        raise ArithmeticError

    layers[0].register_forward_hook(lambda module, args, output: output.register_hook(fail) and None)
    with pytest.raises(ArithmeticError):
        loss(model).backward()
    helds = assert_shards(model)
    assert "" in gathered(model)
    assert all(held.grad.local.numel() == regions.numel(held.grad.region) for held in helds if held.grad)
    assert helds[0].grad is None


def reading_changes_nothing(engine):
    results = []
    for reading in (False, True):
        model, layers = nested(engine)
        if reading:
            layers[1].register_forward_hook(lambda *_, model=model: read_model(model) and None)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
        results.append([held.value.local for held in read_model(model)])
    assert all(map(torch.equal, *results))


def ignored_and_tied(engine):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    left = set(model[2].parameters())
    model = shard(engine, model, **{"ignored_params" if engine == "fsdp2" else "ignored_states": left})
    helds = {held.name: held for held in read_model(model)}
    assert helds["0.weight"].aliases == ("1.weight",) and "1.weight" not in helds
    assert [name for name, held in helds.items() if held.ignored] == ["2.weight", "2.bias"]
    assert (helds["2.weight"].unit, helds["2.weight"].value.local.shape) == (None, (4, 4))


def tie_across_units(engine):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[0], model[1] = shard(engine, model[0]), shard(engine, model[1])
    weights = [(held.name, held.unit, held.aliases) for held in read_model(model) if "weight" in held.name]
    one_object = [("0.weight", "0", ("1.weight",))]
    assert weights == (one_object if engine == "orig" else [("0.weight", "0", ()), ("1.weight", "1", ())])


def compiled_under_a_plain_root(engine):
    model = net()
    model[1] = torch.compile(shard(engine, model[1]), backend="eager")
    model[2] = DistributedDataParallel(model[2])
    helds = assert_shards(torch.compile(model, backend="eager"))
    assert [held.engine for held in helds[::2]] == ["plain", "fsdp2" if engine == "fsdp2" else "fsdp1", "ddp"]
    assert [(unit.path, unit.module) for unit in read_units(model)] == [("1", "Linear")]
    assert not any(held.ignored for held in helds)


def summoned(engine):
    model, _ = nested(engine)
    loss(model).backward()
    before = [held.grad.local.clone() for held in read_model(model)]
    with FullyShardedDataParallel.summon_full_params(model):
        assert all(map(torch.equal, before, [held.grad.local for held in assert_shards(model)]))
        assert gathered(model) == ["", "1"]
        assert {unit.state for unit in read_units(model)} == {"SUMMON_FULL_PARAMS"}
    if engine == "orig":
        with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
            for held, param in zip(assert_shards(model), model.parameters(), strict=True):
                assert torch.equal(held.grad.local, param.grad.flatten())
    assert gathered(model) == []


def kept_after_forward(engine):
    keep = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
    model, _ = nested(engine, **({"reshard_after_forward": False} if engine == "fsdp2" else keep))
    value = loss(model)
    assert_shards(model)
    assert gathered(model) == ["", "1"]
    value.backward()
    assert gathered(model) == []


def replaced_data():
    model, _ = nested("orig")
    loss(model).backward()
    for param in model.parameters():
        param.data = torch.ones_like(param)
        if param.grad is not None:
            param.grad = torch.full_like(param, 2)
    assert all((held.value.local == 1).all() and (held.grad.local == 2).all() for held in read_model(model))


def on_the_meta_device():
    with torch.device("meta"):
        model = shard("fsdp2", net())
    rows = [2, 2, 1, 0][dist.get_rank()]
    first = read_model(model)[0]
    assert (first.value.local.is_meta, first.value.local.shape) == (True, (rows, 3))
    assert not read_model(model.to_empty(device="cpu"))[0].value.local.is_meta


def several_modules_in_one_unit():
    model = net()
    shard("fsdp2", [model[0], model[1]])
    assert [(unit.path, unit.names) for unit in read_units(model)] == [("0", tuple(NAMES[:4]))]


def ddp_options():
    model = net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.bias"])
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    assert read_model(wrapped)[0].compute_dtype == torch.float16
    assert [held.name for held in read_model(wrapped) if held.ignored] == ["1.bias"]
    composed = replicate(net())
    loss(composed).backward()
    assert {held.engine for held in read_model(composed)} == {"ddp"}


def fsdp1_over_tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(net(), mesh["tp"], {"0": ColwiseParallel()})
    helds = assert_shards(shard("orig", model, device_mesh=mesh["dp"]))
    assert helds[0].shape == (5, 3)


def rebuilt(part, shape):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (part.term, part.region, part.local.numpy()))
    terms = {term: np.full(shape, np.nan) for term, _, _ in everyone}
    for term, region, local in everyone:
        regions.place(terms[term], region, local)
    return regions.combine(part.partial or "sum", list(terms.values()))


def dtensor_placements():
    line, square = labkit.mesh(), init_device_mesh("cpu", (2, 2))
    whole = torch.arange(15.0).reshape(5, 3)
    cuts = [Shard(0), Shard(1), Replicate()]
    tensors = [distribute_tensor(whole, line, [cut]) for cut in cuts]
    tensors += [distribute_tensor(whole, square, [one, two]) for one in cuts for two in cuts]
    mine = whole + dist.get_rank()
    tensors += [DTensor.from_local(mine, line, [Partial(how)]) for how in ("sum", "avg", "max")]
    tensors += [DTensor.from_local(mine, square, [one, Partial()]) for one in (Shard(1), Partial())]
    even = distribute_tensor(whole[:4], line, [Shard(0)])
    tensors += [torch.linalg.vector_norm(even, order) for order in (1, 2, float("inf"))]
    for tensor in tensors:
        held = read_tensor("t", tensor)
        np.testing.assert_allclose(rebuilt(held.value, held.shape), tensor.full_tensor().numpy(), rtol=1e-6)

    weight = distribute_tensor(torch.ones(3, 2), line, [Replicate()]).requires_grad_()
    (distribute_tensor(torch.rand(8, 3), line, [Shard(0)]) @ weight).square().sum().backward()
    held = read_tensor("weight", weight)
    assert (held.value.placements, held.grad.placements) == (("Replicate",), ("Partial(sum)",))
    np.testing.assert_allclose(rebuilt(held.grad, held.shape), weight.grad.full_tensor().numpy(), rtol=1e-5)


def a_private_name_is_gone():
    model = shard("fsdp2", net())
    state = model._get_fsdp_state()
    del state._fsdp_param_group.fsdp_params
    with pytest.raises(UnsupportedTorch, match=r"fsdp_params.*2\.11 to 2\.16"):
        read_model(model)


CASES = [
    *(partial(during_forward_and_backward, engine, low) for engine in FSDP for low in (False, True)),
    *(
        partial(case, engine)
        for case in (
            without_sync,
            after_zero_grad,
            after_a_failed_backward,
            reading_changes_nothing,
            ignored_and_tied,
            tie_across_units,
            compiled_under_a_plain_root,
            kept_after_forward,
        )
        for engine in FSDP
    ),
    *(partial(summoned, engine) for engine in ("orig", "flat")),
    *map(
        partial,
        (
            replaced_data,
            on_the_meta_device,
            several_modules_in_one_unit,
            ddp_options,
            fsdp1_over_tensor_parallel,
            dtensor_placements,
            a_private_name_is_gone,
        ),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case.func.__name__, *map(str, case.args)]))
def test_on_the_ranks(group, case):
    group.run(case)


def test_what_is_no_model_or_tensor_is_refused():
    with pytest.raises(TypeError, match="Module, got list"):
        read_model([])
    with pytest.raises(TypeError, match="'loss' should be a tensor, got float"):
        read_tensor("loss", 1.0)


def test_a_module_used_twice_and_a_lazy_one():
    layer = nn.Linear(2, 2, bias=False)
    helds = read_model(nn.Sequential(layer, layer, nn.LazyLinear(2, bias=False)))
    assert [(held.name, held.aliases) for held in helds] == [("0.weight", ("1.weight",)), ("2.weight", ())]
