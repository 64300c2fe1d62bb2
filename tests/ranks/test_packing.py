import functools
import io
import threading
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import labkit

SCALE = 2
HISTORY = []
LOCK = threading.Lock()


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE


@dataclass
class Score:
    value: int

    def scaled(self):
        return self.value * SCALE


def test_tensors_survive_the_round_trip():
    tensors = [
        torch.rand(300, 300),
        torch.rand(300, 300).T,
        torch.rand(9)[::2],
        torch.rand(1).expand(3),
        torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last),
        torch.rand(3).bfloat16(),
        torch.rand(3, dtype=torch.cfloat).conj(),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.eye(3).to_sparse(),
    ]
    for sent, back in zip(tensors, labkit.launch(lambda: tensors)[1], strict=True):
        torch.testing.assert_close(back, sent, rtol=0, atol=0)
    assert tensors[0].untyped_storage().resizable()


def test_received_tensors_are_ordinary_ones():
    def use(small, large):
        return small.untyped_storage().resizable(), large.untyped_storage().resizable(), large._base

    assert labkit.launch(use, torch.ones(2), torch.ones(100_000))[0] == (True, True, None)


def test_a_returned_model_keeps_its_class_ties_and_gradients():
    def train(net):
        net(torch.ones(2)).sum().backward()
        return net, net.weight, net(torch.ones(2))

    net, weight, output = labkit.launch(train, Net(2, 2))[0]
    assert type(net) is Net and weight is net.weight and isinstance(weight, nn.Parameter)
    assert weight.grad.tolist() == [[2, 2], [2, 2]] and not output.requires_grad


def test_a_returned_instance_leaves_the_callers_class_alone():
    method = Score.scaled
    assert labkit.launch(lambda: Score(3))[0] == Score(3)
    assert Score.scaled is method


def test_a_global_that_only_a_nested_class_body_reads():
    def build():
        class Local:
            factor = SCALE

        return Local.factor

    assert labkit.launch(build)[0] == 2


@functools.cache
def times_scale(value):
    return value * SCALE


def test_a_cached_function_travels_and_its_cache_lasts():
    with labkit.Group() as group:
        group.run(lambda: times_scale(3))
        assert group.run(lambda: (times_scale(3), times_scale.cache_info().hits))[0] == (6, 1)


def test_plain_pickle_finds_travelling_classes():
    def save_and_load(net):
        file = io.BytesIO()
        torch.save(net, file)
        return type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is type(net)

    assert all(labkit.launch(save_and_load, Net(1, 1)))


def test_globals_last_follow_the_caller_and_yield_to_the_ranks(monkeypatch):
    def remember():
        HISTORY.append(SCALE)
        return HISTORY

    def assign():
        global SCALE
        SCALE = 10 + dist.get_rank()

    with labkit.Group() as group:
        group.run(remember)
        monkeypatch.setitem(globals(), "SCALE", 3)
        assert group.run(remember)[0] == [2, 3]
        group.run(assign)
        monkeypatch.setitem(globals(), "SCALE", 4)
        assert list(group.run(remember)) == [[2, 3, 10], [2, 3, 11]]
        monkeypatch.setitem(globals(), "HISTORY", ["new"])
        assert group.run(remember)[0] == ["new", 10]
    assert labkit.launch(remember)[0] == ["new", 4]


@pytest.mark.parametrize(
    ("fn", "args", "named"),
    [
        (print, (1, {"a": [threading.Lock()]}), r"argument 2\['a'\]\[0\], a lock"),
        (print, ((n for n in ()),), "argument 1, a generator"),
        (lambda: LOCK, (), "the global LOCK, a lock"),
        ((lambda held: lambda: held)(threading.Lock()), (), "variable held, a lock"),
    ],
)
def test_what_cannot_be_sent_is_named(fn, args, named):
    with pytest.raises(TypeError, match=f"{named}.*Create it inside the function"):
        labkit.launch(fn, *args)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (
            lambda: {"lock": threading.Lock()},
            r"result\['lock'\], a lock, cannot be pickled.*Return plain data",
        ),
        (
            lambda: [distribute_tensor(torch.ones(2), labkit.mesh(), [Shard(0)])],
            r"\[0\].*DTensor.*full_tensor",
        ),
        (
            lambda: nn.parallel.DistributedDataParallel(Net(2, 2)),
            "DistributedDataParallel.*Return plain tensors",
        ),
        (lambda: FullyShardedDataParallel(Net(2, 2), device_id=labkit.device()), "FullyShardedDataParallel"),
        (lambda: fully_shard(Net(2, 2), mesh=labkit.mesh()), "FSDPNet.*Return plain tensors"),
    ],
)
def test_what_cannot_be_returned_is_named(make, advice):
    labkit.reproduce(make, match=advice)


def test_a_result_that_cannot_be_rebuilt():
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(TypeError, match="result of rank 0 cannot be rebuilt"):
        labkit.launch(Fragile)


def test_torchs_unusual_modules_travel():
    from torch.backends import cudnn

    def use():
        torch.backends.cudnn.benchmark = True
        return cudnn.benchmark, torch.ops.aten.neg(torch.ones(1)).item()

    assert labkit.launch(use)[0] == (True, -1) and not cudnn.benchmark


def test_a_submodule_that_the_caller_imported_is_there_for_any_code(kernel):
    kernel.ok("import wsgiref.util, wsgiref.headers\ndef f(): return (lambda: wsgiref.util.__name__)()")
    assert "wsgiref.util" in kernel.ok("print(labkit.launch(f))").text
    assert "wsgiref.headers" in kernel.ok("%%ranks\nprint(wsgiref.headers.__name__)").text


def test_a_function_keeps_what_was_set_on_it():
    def countdown(n: int, step=1, *, floor=0):
        """Its own name is in its closure."""
        return n if n <= floor else countdown(n - step)

    countdown.tag = "mine"
    facts = ("tag", "__name__", "__qualname__", "__module__", "__doc__", "__annotations__")
    there = labkit.launch(lambda: (countdown(3), [getattr(countdown, fact) for fact in facts]))[0]
    assert there == (0, [getattr(countdown, fact) for fact in facts])
