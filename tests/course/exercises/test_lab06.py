import pytest

WHOLE = "DTensor.from_local(rows, labkit.mesh(), [Shard(2)]).full_tensor(grad_placements=[Partial()])"
SUMMED = """
class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, term):
        total = term.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, grad):
        return {backward}

def centre(rows):
    return rows - Sum.apply(rows.mean((2, 3), keepdim=True)) / dist.get_world_size()
"""
SWAPPED = """
def swap(top, bottom):
    up, down = ((dist.get_rank() + step) % dist.get_world_size() for step in (-1, 1))
    above, below = top.new_empty(top.shape), top.new_empty(top.shape)
    sends = [dist.P2POp(dist.isend, top.contiguous(), up), dist.P2POp(dist.isend, bottom.contiguous(), down)]
    receives = [dist.P2POp(dist.irecv, below, down), dist.P2POp(dist.irecv, above, up)]
    for request in dist.batch_isend_irecv(sends + receives[::{order}]):
        request.wait()
    return above, below

class Swap(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, top, bottom: swap(top, bottom))

def ring_halo(rows, width):
    above, below = {exchange}(rows[:, :, :width], rows[:, :, -width:])
    return torch.cat([above, rows, below], dim=2)
"""
OUTPUT, GRADIENT = "output is not", "input's gradient is not"


@pytest.mark.parametrize(
    ("exercise", "source", "why"),
    [
        ("image-mean", "", GRADIENT),
        ("image-mean", "def centre(rows): return rows - rows.mean((2, 3), keepdim=True)", OUTPUT),
        ("image-mean", SUMMED.format(backward="grad * dist.get_world_size()"), GRADIENT),
        (
            "image-mean",
            f"def centre(rows): return rows - {WHOLE}.mean((2, 3), keepdim=True)",
            "Do not gather",
        ),
        ("ring-halo", "", OUTPUT),
        ("ring-halo", SWAPPED.format(order=1, exchange="swap"), GRADIENT),
        ("ring-halo", SWAPPED.format(order=-1, exchange="Swap.apply"), OUTPUT),
    ],
    ids=["mean starter", "local", "scaled", "gathered", "ring starter", "one way", "crossed"],
)
def test_starters_and_tempting_answers_fail(desk, exercise, source, why):
    result = desk(exercise).check(source, world_size=2)
    assert not result.passed and why in result.message, result


@pytest.mark.parametrize(
    ("exercise", "source"),
    [
        ("image-mean", SUMMED.format(backward="Sum.apply(grad)")),
        ("ring-halo", SWAPPED.format(order=1, exchange="Swap.apply")),
    ],
    ids=["all-reduce both ways", "swap both ways"],
)
def test_other_right_answers_pass(desk, exercise, source):
    result = desk(exercise).check(source, world_size=2)
    assert result.passed, result
