"""For every kind: ways to break its rule, and correct programs that look like them."""

import copy
import inspect
import os
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_, parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import labkit
from labkit.diagnosis.invariants import CHECKS

FSDPS = ("fsdp1", "flat", "fsdp2")
ENGINES = ("ddp", *FSDPS)
FAULTS, CORRECT = [], []


def fault(kind, *engines, name=None, fixed=True):
    """`program(engine, fixed)` breaks this rule, on a line marked `# here` if it has one, unless `fixed`."""

    def register(program):
        for engine in engines:
            FAULTS.append(pytest.param(program, engine, kind, name, id=f"{program.__name__}-{engine}"))
            if fixed:
                CORRECT.append(
                    pytest.param(partial(program, engine, True), id=f"{program.__name__}-{engine}")
                )
        return program

    return register


def correct(*engines):
    def register(program):
        CORRECT.extend(
            pytest.param(partial(program, engine), id=f"{program.__name__}-{engine}") for engine in engines
        )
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


@fault("sharded-access", *FSDPS, name="first.up.weight")
def another_entry_method(engine, fixed):
    train(wrap(Net(lambda net, x: net.head(net.first(x) if fixed else net.first.encode(x))), engine))


@fault("sharded-access", "fsdp1", "flat", name="first.up.weight")
def weight_penalty(engine, fixed):
    model = wrap(Net(), engine)

    def loss(x):
        with torch.set_grad_enabled(not fixed):
            penalty = sum(param.square().sum() for param in model.parameters())  # here
        return model(x).mean() + penalty

    train(model, loss=loss)


@fault("sharded-access", "fsdp2", name="first.up.bias")
def own_arithmetic(engine, fixed):
    train(wrap(Net(lambda net, x: x * (net.head if fixed else net.first.up).bias.exp()[:4]), engine))  # here


@fault("sharded-access", "fsdp1", name="head.weight")
def kept_reference(engine, fixed):
    net = Net(lambda net, x: F.linear(net.first(x), net.head.weight if fixed else kept))  # here
    kept = net.head.weight
    train(wrap(net, engine))


@fault("sharded-access", "fsdp1", "flat", name="head.weight")
def inner_state_dict(engine, fixed):
    model = wrap(Net(), engine)
    train(model)
    (model if fixed else model.module).state_dict()  # here


@fault("missed-backward-hook", *FSDPS, name="second")
def residual_added_in_place(engine, fixed):
    def run(net, x):
        y = net.second(net.first(x))
        y = y + x if fixed else y.add_(x)  # here
        return net.head(y)

    net = Net(run)
    net.second.forward = lambda x, plain=net.second.forward: plain(x).view(3, 4)
    train(wrap(net, engine))


@fault("missed-backward-hook", *FSDPS, name="Net")
def opaque_output(engine, fixed):
    box = dict if fixed else SimpleNamespace
    model = wrap(Net(lambda net, x: box(y=net.head(x))), engine)
    train(model, loss=lambda x: (model(x)["y"] if fixed else model(x).y).mean())


@fault("changed-after-wrap", *ENGINES, name="head.weight")
def new_head(engine, fixed):
    net = Net()
    model = None if fixed else wrap(net, engine)
    net.head = nn.Linear(4, 2)  # here
    train(model or wrap(net, engine))


@fault("changed-after-wrap", "ddp", name="first.up.weight")
def frozen_later(engine, fixed):
    model = wrap(Net(), engine, find_unused_parameters=fixed)
    model.module.first.requires_grad_(False)  # here
    train(model)


@fault("changed-after-wrap", "ddp", name="head.weight")
def cast_later(engine, fixed):
    model = wrap(Net().double(), engine) if fixed else wrap(Net(), engine).double()  # here
    train(model, data=batches().double())


@fault("changed-after-wrap", "flat", name="head.weight")
def weight_norm_later(engine, fixed):
    net = Net()
    model = None if fixed else wrap(net, engine)
    parametrizations.weight_norm(net.head)  # here
    train(model or wrap(net, engine))


@fault("replica-drift", *ENGINES)
def parameter_outside_the_wrapper(engine, fixed):
    model, scale = wrap(Net(), engine), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [scale]}])
    train(
        model,
        optimizer,
        loss=lambda x: (model(x) * scale).mean(),
        before_step=lambda: fixed and dist.all_reduce(scale.grad),
    )


@fault("replica-drift", "ddp", name="head.weight")
def learning_rate_by_rank(engine, fixed):
    model = wrap(Net(), engine)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1 * (1 if fixed else 1 + dist.get_rank())))


@fault("replica-drift", "ddp", name="head.weight")
def loaded_on_rank_0(engine, fixed):
    model = wrap(Net(), engine)
    if fixed or dist.get_rank() == 0:
        model.module.head.load_state_dict(nn.Linear(4, 4).state_dict())
    train(model)


@fault("replica-drift", "tp")
def a_batch_for_each_rank(engine, fixed):
    train(wrap(Net(), engine), data=batches(seed=0 if fixed else None))


@fault("replica-drift", "dtensor")
def replicated_weight_used_locally(engine, fixed):
    weight = nn.Parameter(distribute_tensor(torch.ones(4), labkit.mesh(), [Replicate()]))
    local = weight.to_local(grad_placements=[Partial()] if fixed else None)  # here
    (batches() @ local).sum().backward()


def accumulate(engine, fixed):
    model = wrap(Net(), engine)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        for number, x in enumerate(batches(3)):
            sync = fixed and number == 2
            if engine == "fsdp2":
                model.set_requires_gradient_sync(sync)
            with nullcontext() if sync or engine == "fsdp2" else model.no_sync():
                model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


fault("replica-drift", "ddp", name="head.weight")(accumulate)
fault("unreduced-parameter", *FSDPS, name="head.weight")(accumulate)


@fault("stale-optimizer", "flat", "fsdp2", "tp", name="first.up.weight")
def optimizer_first(engine, fixed):
    net = Net()
    early = torch.optim.SGD(net.parameters())  # here
    train(wrap(net, engine), None if fixed else early, batches(seed=0 if engine == "tp" else None))


@fault("stale-optimizer", "fsdp2", name="head.weight")
def optimizer_while_gathered(engine, fixed):
    model = wrap(Net(), engine)
    model(batches()[0])
    if fixed:
        model.reshard()
    train(model, torch.optim.SGD(model.parameters()))  # here


@fault("stale-optimizer", "ddp", name="head.weight")
def loaded_by_assignment(engine, fixed):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters())  # here
    net.load_state_dict(Net().state_dict(), assign=not fixed)
    train(wrap(net, engine), optimizer)


@fault("collective-mismatch", *ENGINES, fixed=False)
def uneven_batches(engine, fixed):
    train(wrap(Net(), engine), data=batches(2 + dist.get_rank()))
    dist.barrier()


@fault("collective-mismatch", "fsdp2", name="first")
def units_in_another_order(engine, fixed):
    flipped = dist.get_rank() and not fixed
    train(
        wrap(
            Net(lambda net, x: net.head(net.first(net.second(x)) if flipped else net.second(net.first(x)))),
            engine,
        )
    )


@fault("collective-mismatch", "fsdp1")
def saving_on_rank_0(engine, fixed):
    model = wrap(Net(), engine)
    train(model)
    if fixed or dist.get_rank() == 0:
        model.state_dict()  # here


@fault("collective-mismatch", "ddp")
def metric_of_another_dtype(engine, fixed):
    train(wrap(Net(), engine))
    dist.all_reduce(
        torch.ones(2, dtype=torch.int32 if dist.get_rank() and not fixed else torch.float32)
    )  # here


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


@fault("autograd-cut", "ddp", "fsdp2")
def gathered_negatives(engine, fixed):
    model = wrap(Net(), engine)
    train(
        model, loss=lambda x: ((y := model(x)) @ (Gather.apply if fixed else gather)(y).T).logsumexp(1).mean()
    )


@fault("autograd-cut", "ddp")
def reduced_statistic(engine, fixed):
    model = wrap(Net(), engine)

    def loss(x):
        y = model(x)
        centre = y.detach().mean(0) if fixed else y.mean(0)
        dist.all_reduce(centre)  # here
        return (y - centre).square().mean()

    train(model, loss=loss)


@fault("shard-as-whole", *FSDPS, name="head.weight")
def clipped_by_hand(engine, fixed):
    model = wrap(Net(), engine)

    def clip():
        grads = [
            p.grad.to_local() if engine == "fsdp2" else p.grad
            for p in model.parameters()
            if p.grad is not None
        ]
        total = sum(grad.pow(2).sum() for grad in grads)  # here
        if fixed:
            dist.all_reduce(total)
        for grad in grads:
            grad.mul_(0.01 / total.sqrt().item())

    train(model, before_step=clip)


@fault("shard-as-whole", "fsdp1", name="head.weight")
def weight_decay_by_shape(engine, fixed):
    def matrices(module):
        return {id(param) for param in module.parameters() if param.ndim > 1}  # here

    net = Net()
    decayed, model = matrices(net), wrap(net, engine)
    decayed = decayed if fixed else matrices(model)
    groups = [
        {"params": [p for p in model.parameters() if (id(p) in decayed) == decay]} for decay in (True, False)
    ]
    train(model, torch.optim.AdamW(groups))


@fault("unreduced-parameter", "ddp", name="second.up.weight")
def branch_on_one_rank(engine, fixed):
    net = Net(lambda net, x: net.head(net.first(x if dist.get_rank() else net.second(x))))
    train(wrap(net, engine, find_unused_parameters=fixed))


@fault("reduced-twice", "ddp", name="first.down.bias")
def reentrant_checkpoint(engine, fixed):
    net = Net(lambda net, x: checkpoint(net.first, net.head(x), use_reentrant=not fixed))
    train(wrap(net, engine, find_unused_parameters=True))


@fault("reduced-twice", "ddp", "flat", name="head.weight")
def reduced_by_hand_too(engine, fixed):
    model = wrap(Net(), engine)

    def reduce():
        for param in model.parameters() if engine == "ddp" or not fixed else ():
            dist.all_reduce(param.grad)  # here
            param.grad /= dist.get_world_size() if fixed else 1

    train(model, before_step=reduce)


@fault("broken-tie", "flat", "fsdp2", name="second.up.weight")
def tied_across_units(engine, fixed):
    net = Net()
    net.second.up.weight = net.first.up.weight
    if fixed:
        train(
            fully_shard(net, mesh=labkit.mesh())
            if engine == "fsdp2"
            else FSDP(net, device_id=labkit.device())
        )
    else:
        train(wrap(net, engine))


def initialise(net):
    for module in net.modules():
        getattr(module, "reset_parameters", list)()


@fault("broken-tie", "ddp", name="second.up.weight")
def untied_by_to_empty(engine, fixed):
    with torch.device("meta"):
        net = Net()
    net.second.up.weight = net.first.up.weight
    initialise(net.to_empty(device="cpu"))  # here
    if fixed:
        net.second.up.weight = net.first.up.weight
    train(wrap(net, engine))


@fault("mixed-unit", *FSDPS, name="first.down.weight")
def two_dtypes(engine, fixed):
    net = Net()
    (net if fixed else net.first.down).double()
    train(wrap(net, engine), data=batches().double())


@fault("mixed-unit", "tp", name="head.weight")
def one_foreach_group(engine, fixed):
    model = wrap(Net(), engine)
    kinds = [[p for p in model.parameters() if isinstance(p, DTensor) == spread] for spread in (True, False)]
    train(
        model,
        data=batches(seed=0),
        before_step=lambda: [clip_grad_norm_(k, 1) for k in (kinds if fixed else [kinds[0] + kinds[1]])],
    )


@fault("uninitialised-state", "ddp", "fsdp2", name="gain")
def never_initialised(engine, fixed):
    with torch.device("meta"):
        net = Net(lambda net, x: net.head(net.second(net.first(x))) * net.gain[None])  # here
        net.gain = nn.Parameter(torch.ones(4))
        net.register_buffer("unread", torch.ones(4))
    model = wrap(net, engine) if engine == "fsdp2" else net
    initialise(model.to_empty(device="cpu"))
    if fixed:
        nn.init.ones_(net.gain)
    train(model if engine == "fsdp2" else wrap(net, engine))


@fault("checkpoint-mismatch", "ddp", name="head.weight")
def prefixed_keys(engine, fixed):
    model = wrap(Net(), engine)
    (model if fixed else model.module).load_state_dict(model.state_dict(), strict=False)  # here
    train(model)


@fault("checkpoint-mismatch", "flat")
def only_rank_0s_moments(engine, fixed):
    model = wrap(Net(), engine)
    optimizer = train(model)
    torch.save(optimizer.state_dict(), f"{folder()}/{dist.get_rank()}")
    dist.barrier()
    optimizer.load_state_dict(torch.load(f"{folder()}/{dist.get_rank() * fixed}"))  # here
    train(model, optimizer)


@fault("checkpoint-mismatch", "ddp", "fsdp2")
def resume(engine, fixed):
    def state(model, optimizer):
        pair = get_state_dict(model, optimizer) if fixed else (model.state_dict(), optimizer.state_dict())
        return dict(zip(("model", "optimizer"), pair, strict=True))

    model = wrap(Net(), engine)
    dcp.save(state(model, train(model)), checkpoint_id=folder())
    model = wrap(Net(), engine)
    optimizer = torch.optim.AdamW(model.parameters())
    dcp.load(loaded := state(model, optimizer), checkpoint_id=folder())  # here
    if fixed:
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    train(model, optimizer)


@fault("local-statistics", "ddp", "fsdp2", name="head")
def batch_norm(engine, fixed):
    net = Net()
    net.head = (nn.SyncBatchNorm if fixed else nn.BatchNorm1d)(4)
    train(wrap(net, engine))


@fault("local-statistics", "fsdp1")
def masked_mean(engine, fixed):
    model, mask = wrap(Net(), engine), torch.arange(4) <= dist.get_rank()

    def loss(x):
        count = mask.sum()
        if fixed:
            dist.all_reduce(count)
        return (model(x) * mask).sum() / count  # here

    train(model, loss=loss)


@fault("repeated-data", "ddp", "fsdp2")
def no_sampler(engine, fixed):
    train(wrap(Net(), engine), data=batches(seed=None if fixed else 0))


@fault("repeated-data", "fsdp1")
def no_set_epoch(engine, fixed):
    model, rows = wrap(Net(), engine), batches(4, seed=0).flatten(0, 1)
    sampler, held_out = DistributedSampler(rows), DistributedSampler(rows)
    for epoch in range(2):
        sampler.set_epoch(epoch * fixed)
        train(model, data=DataLoader(rows, 3, sampler=sampler))
        list(held_out)


@correct("ddp")
def join_over_two_epochs(engine):
    model = wrap(Net(), engine)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with model.join():
            train(model, optimizer, batches(2 + dist.get_rank()))


@correct("ddp", "fsdp1", "fsdp2")
def frozen_layers_and_checkpointing(engine):
    for reentrant in (False, True):
        net = Net(
            lambda net, x, old=reentrant: checkpoint(net.second, net.head(net.first(x)), use_reentrant=old)
        )
        net.first.requires_grad_(False)
        net.second.up.requires_grad_(False)
        train(wrap(net, engine))


@correct(*ENGINES)
def mixed_precision_and_clipping(engine):
    policies = {"ddp": {}, "fsdp2": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}}
    model = wrap(Net(), engine, **policies.get(engine, {"mixed_precision": MixedPrecision(torch.bfloat16)}))
    clip = getattr(model, "clip_grad_norm_", lambda limit: clip_grad_norm_(model.parameters(), limit))
    with torch.autocast("cpu", enabled=engine == "ddp"):
        train(model, before_step=lambda: clip(0.01))


@correct("fsdp1", "flat")
def looking_at_whole_weights(engine):
    model = wrap(Net(), engine, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
    optimizer = train(model)
    with FSDP.summon_full_params(model), torch.no_grad():
        model.first.encode(batches()[0]), copy.deepcopy(model.head), model.head.weight.mul_(0.5)
    print(
        sum(param.numel() for param in model.parameters()),
        [param.norm().item() for param in model.parameters()],
    )
    train(model, optimizer)


@correct(*ENGINES)
def metrics_and_evaluation(engine):
    model = wrap(Net(), engine)

    def loss(x):
        value = model(x).square().mean()
        dist.all_reduce(value.detach().clone())
        gather(model(x).detach()).mean().item() if engine != "ddp" else None
        return value

    optimizer = train(model, loss=loss)
    with torch.no_grad():
        if engine != "ddp":
            model(batches(seed=0)[0])
        elif dist.get_rank() == 0:
            model.module(batches()[0])
    train(model, optimizer)


@correct("ddp", "fsdp2")
def teacher_and_moving_average(engine):
    teacher, average, model = Net(), Net(), wrap(Net(), engine)

    @torch.no_grad()
    def update():
        for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
            mine.lerp_(theirs.full_tensor() if engine == "fsdp2" else theirs, 0.1)

    train(model, loss=lambda x: (model(x) @ gather(teacher(x).detach()).T).mean(), before_step=update)


@correct(*ENGINES)
def two_optimizers(engine):
    maker, critic = wrap(Net(), engine), wrap(Net(), engine)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (maker, critic)]
    for x in batches():
        train(critic, optimizers[1], [x], lambda x: critic(x).mean() - critic(maker(x).detach()).mean())
        train(maker, optimizers[0], [x], lambda x: critic(maker(x)).mean())


@correct("ddp")
def sharded_optimizer(engine):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = wrap(Net(), engine, static_graph=True)
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


@correct("fsdp1", "fsdp2")
def compiled(engine):
    train(torch.compile(wrap(Net(), engine), backend="eager"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_FOLDER", str(tmp_path))


@pytest.mark.parametrize(("program", "engine", "kind", "name"), FAULTS)
def test_a_fault_gives_one_finding_of_its_kind(program, engine, kind, name):
    report = labkit.diagnose(program, engine, False, timeout=120)
    assert [finding.kind for finding in report.findings] == [kind] and not report.notes, report
    (finding,) = report.findings
    assert name is None or name in finding.names, report
    assert finding.file.endswith("test_invariants.py") and finding.ranks and "{" not in finding.message
    assert "# here" not in inspect.getsource(program) or "# here" in finding.code, report
    assert report.ok == (finding.severity == "note")


@pytest.mark.parametrize("program", CORRECT)
def test_a_correct_program_gives_none(program):
    report = labkit.diagnose(program, timeout=120)
    assert report.ok and not report.findings and not any("could not" in note for note in report.notes), report


@pytest.mark.parametrize("layout", ["hybrid1", "hybrid2", "fsdp2 over tp"])
@pytest.mark.parametrize("seeded", [True, False])
def test_two_dimensional_meshes(layout, seeded):
    def program():
        mesh, net = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner")), Net()
        if not seeded:
            torch.manual_seed(dist.get_rank())
            initialise(net)
        if layout == "hybrid1":
            return train(
                wrap(net, "fsdp1", device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
            )
        if layout == "hybrid2":
            return train(fully_shard(net, mesh=mesh))
        parallelize_module(net.first, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return train(fully_shard(net, mesh=mesh["outer"]), data=batches(seed=mesh.get_local_rank("outer")))

    report = labkit.diagnose(program, world_size=4)
    assert [finding.kind for finding in report.findings] == ["replica-drift"] * (not seeded), report
    assert not report.failure and not report.notes


def test_every_kind_is_tested():
    assert {case.values[2] for case in FAULTS} == {check.kind for check in CHECKS}


@pytest.mark.parametrize("engine", ENGINES)
def test_watching_changes_no_result_and_adds_no_collective(engine):
    def program():
        from labkit import engines
        from labkit.ranks import recorder

        model = wrap(Net(), engine)
        train(model)
        print(
            [held.value.local.tolist() for held in engines.read_model(model)],
            list(map(str, recorder.collectives())),
        )

    def kept(name):
        from contextlib import redirect_stdout

        with open(f"{folder()}/{name}{dist.get_rank()}", "w") as file, redirect_stdout(file):
            program()

    labkit.launch(kept, "plain")
    labkit.diagnose(kept, "watched").assert_ok()
    with open(f"{folder()}/plain1") as plain, open(f"{folder()}/watched1") as watched:
        assert (text := plain.read()) == watched.read() and "all_" in text
