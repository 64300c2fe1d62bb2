"""A plain call starts while the template is still importing, and any other call waits for it."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import SGD

import labkit
from labkit.ranks.plain import is_plain

# The template's last import goes on only when the test says so.
HELD = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
SET_UP = f"""
import os, sys, threading, time, torch, torch.distributed as dist
from labkit import launch, Group
from labkit.ranks import template

open("held.py", "w").write({HELD!r})
template.extras.append("held")

def loaded():
    dist.all_reduce(torch.ones(1))
    return "torch._dynamo" in vars(sys)["modules"]  # naming sys.modules would name all that is in it

def waits():
    print("running")
    while not os.path.exists("finish"):
        time.sleep(0.02)
    return "finished"
"""


class Net(nn.Linear):
    def forward(self, x):
        return nn.functional.relu(super().forward(x))


class Trainer:
    @staticmethod
    def optimizer(model):
        return SGD(model.parameters())


def step(rows, kind=Net):
    model = kind(2, 2).to(labkit.device())
    model(labkit.split(rows)).sum().backward()
    dist.all_reduce(model.weight.grad, op=dist.ReduceOp.SUM)
    return torch.tensor(dist.get_rank())


def imports():
    import transformers

    return transformers


def test_what_is_plain():
    assert is_plain(step, (torch.ones(2, 2), Net(1, 1)))
    assert is_plain(functools.partial(step, kind=nn.Linear), dist.get_rank, {"size": 1.0})


@pytest.mark.parametrize(
    "value",
    [
        lambda: torch.optim.Adam,
        lambda: nn.parallel.DistributedDataParallel,
        lambda: torch.compile,
        lambda: dist.not_imported_yet.Thing,
        lambda: [fully_shard for _ in range(2)],
        lambda: labkit.shard_map,
        lambda: vars(torch),
        lambda: Trainer,
        lambda wrap=fully_shard: wrap,
        (lambda wrap: lambda: wrap)(fully_shard),
        functools.partial(step, kind=Trainer()),
        functools.cache(lambda: SGD),
        imports,
        list(range(5000)),
    ],
)
def test_what_is_not(value):
    assert not is_plain(value)


@pytest.fixture
def held(start_kernel):
    kernel = start_kernel(load=False)
    kernel.ok(SET_UP)
    yield kernel
    touch(kernel, "go")


def touch(kernel, name):
    (kernel.temporary.parent / name).touch()


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only there")
class TestWhileTheTemplateImports:
    def test_a_plain_call_runs_and_a_lasting_group_waits(self, held, eventually):
        held.ok("assert list(launch(loaded)) == list(launch(loaded)) == [False, False]")
        assert "Deadlock" in held.run("launch(lambda: dist.get_rank() or dist.barrier())").error
        held.ok("threading.Timer(1, lambda: open('go', 'w').close()).start()")
        held.ok("with Group() as group: assert list(group.run(loaded)) == [True, True]")
        held.ok("assert list(launch(loaded)) == [True, True]")
        eventually(lambda: len(held.process.children(recursive=True)) == 1)

    def test_its_ranks_outlast_the_import_and_a_change_of_template(self, held, eventually):
        held.ok("call = threading.Thread(target=lambda: globals().update(run=launch(waits))); call.start()")
        eventually(lambda: len(held.process.children(recursive=True)) == 4)
        touch(held, "go")
        held.ok("assert launch(lambda: torch.optim.SGD and loaded())[0]")
        held.ok("os.environ['NCCL_DEBUG'] = 'WARN'; launch(loaded)")
        touch(held, "finish")
        held.ok("call.join(); assert list(run) == ['finished'] * 2")
        eventually(lambda: len(held.helpers) == 1)

    @pytest.mark.parametrize("victim", [0, 1], ids=["template", "deputy"])
    def test_a_killed_helper_leaves_nothing(self, held, victim, all_end):
        held.start("launch(waits)")
        held.wait(until="running")
        processes = held.process.children(recursive=True)
        processes[victim].kill()
        assert "template" in held.wait().error
        all_end(processes[1:])
        assert not list(held.temporary.glob("labkit-*"))
        touch(held, "go")
        held.ok("launch(loaded)")
