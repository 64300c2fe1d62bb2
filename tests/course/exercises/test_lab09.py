import pytest

ACCUMULATE = """
def accumulate(model, micro_batches):
    count = sum((labels != PAD).sum() for _, labels in micro_batches)
    {reduce}
    losses = (F.cross_entropy(model(x), y, reduction="sum") * {factor} / count for x, y in micro_batches)
    for loss in {losses}:
        loss.backward()
"""
RIGHT_ACCUMULATE = {"reduce": "dist.all_reduce(count)", "factor": "dist.get_world_size()", "losses": "losses"}
NO_SYNC = """
def accumulate(model, micro_batches):
    def backward(tokens, labels):
        F.cross_entropy(model(tokens), labels, reduction="sum").backward()

    with model.no_sync():
        for each in micro_batches[:-1]:
            backward(*each)
    backward(*micro_batches[-1])
    count = sum((labels != PAD).sum() for _, labels in micro_batches)
    dist.all_reduce(count)
    for weight in model.parameters():
        weight.grad *= dist.get_world_size() / count
"""
RAGGED = """
def ragged_loss(queries, keys):
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, len(keys))
    real = torch.cat([torch.arange(max(counts)) < count for count in counts])

    def everyones(rows):
        return gather_with_grad(F.pad(rows, (0, 0, 0, max(counts) - len(rows))))[real]

    own = torch.arange(sum(counts)).split(counts)[dist.get_rank()]
    return {loss}
"""
WHOLE = "F.cross_entropy(everyones(queries) @ everyones(keys){}.T, torch.arange(sum(counts)))"


def test_the_starters_fail_for_their_reasons(desk):
    assert "some tokens weigh more" in desk("accumulated-tokens").check().message
    assert "every real key" in desk("ragged-pairs").check().message


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"reduce": "pass", "factor": "1"}, "some tokens weigh more"),
        ({"factor": "1"}, "0.5 times"),
        ({"losses": "[sum(losses)]"}, "more than one micro-batch"),
    ],
)
def test_tempting_accumulations_fail(desk, change, why):
    result = desk("accumulated-tokens").check(ACCUMULATE.format(**RIGHT_ACCUMULATE | change))
    assert not result.passed and why in repr(result), result


def test_scaling_the_gradients_afterwards_passes(desk):
    result = desk("accumulated-tokens").check(NO_SYNC)
    assert result.passed, result


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        ("F.cross_entropy(queries @ everyones(keys).T, own)", "not those of one process"),
        (WHOLE.format(".detach()"), "not those of one process"),
        (WHOLE.format("") + " * len(counts)", "2 times"),
    ],
)
def test_tempting_ragged_losses_fail(desk, loss, why):
    result = desk("ragged-pairs").check(RAGGED.format(loss=loss))
    assert not result.passed and why in result.message, result


def test_the_whole_loss_on_every_rank_passes(desk):
    result = desk("ragged-pairs").check(RAGGED.format(loss=WHOLE.format("")))
    assert result.passed, result
