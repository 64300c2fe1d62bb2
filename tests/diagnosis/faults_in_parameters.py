"""Ways to mishandle a model's parameters, each with its fix."""

import copy
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad_norm_, parametrizations

import labkit

from .programs import ENGINES, FSDPS, Block, Net, batches, fault, folder, initialise, train, wrap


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


@fault("missed-backward-hook", "fsdp2", name="second")
def auxiliary_loss_made_last(engine, fixed):
    def forward(x):
        y = Block.forward(net.second, x)
        net.second.aux = net.second.up(y).square().mean()
        return (y, net.second.aux) if fixed else (y,)

    net = Net(lambda net, x: net.second(net.head(x))[0])
    net.second.forward = forward
    model = wrap(net, engine)
    train(model, loss=lambda x: (model(x), net.second.aux)[1])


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


@fault("stale-optimizer", "ddp", "fsdp2", name="head.weight")
def optimizer_of_the_original(engine, fixed):
    net = Net()
    early = torch.optim.SGD(net.parameters())  # here
    train(wrap(copy.deepcopy(net), engine), None if fixed else early)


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


@fault("broken-tie", "ddp", name="second.up.weight")
def untied_by_to_empty(engine, fixed):
    with torch.device("meta"):
        net = Net()
    net.second.up.weight = net.first.up.weight
    initialise(net.to_empty(device="cpu"))  # here
    if fixed:
        net.second.up.weight = net.first.up.weight
    train(wrap(net, engine))


@fault("broken-tie", "ddp", name="second.up.weight")
def untied_by_assignment(engine, fixed):
    net = Net()
    net.second.up.weight = net.first.up.weight
    net.load_state_dict(Net().state_dict(), assign=not fixed)  # here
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


@fault("checkpoint-mismatch", "flat", name="head.weight")
def read_but_not_applied(engine, fixed):
    model = wrap(Net(), engine)
    dcp.save(model.state_dict(), checkpoint_id=folder())
    dcp.load(state := model.state_dict(), checkpoint_id=folder())  # here
    if fixed:
        model.load_state_dict(state)
    train(model)


@fault("uninitialised-state", "bool", "int64", name="index")
def index_buffer_left_empty(dtype, fixed):
    with torch.device("meta"):
        net = Net(lambda net, x: net.head(x)[:, net.index])  # here
        net.register_buffer("index", torch.ones(4, dtype=getattr(torch, dtype)), persistent=False)
    model = wrap(net, "fsdp2")
    initialise(model.to_empty(device="cpu"))
    if fixed:
        net.index.fill_(1)
    train(model)


@fault("changed-after-wrap", "ddp", name="head.bias")
def resized_through_data(engine, fixed):
    net = Net()
    model = None if fixed else wrap(net, engine)
    net.head.weight.data, net.head.bias.data = torch.ones(6, 4), torch.ones(6)  # here
    train(model or wrap(net, engine))
