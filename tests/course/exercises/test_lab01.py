import pytest

BUDGET = """
def sharded_lm():
    model = TinyLM()
    for module in [{units}]:
        fully_shard(module, mesh=labkit.mesh(), {settings})
    return model
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "3,012 weights gathered"),
        (BUDGET.format(units="", settings=""), "has to be sharded"),
        (BUDGET.format(units="*model.layers, model.head", settings=""), "all of embed.weight"),
        (BUDGET.format(units="*model.layers, model.head, model", settings=""), "2,400 weights gathered"),
        (
            BUDGET.format(
                units="model.embed, *model.layers, model.head, model", settings="reshard_after_forward=False"
            ),
            "4,236 weights gathered",
        ),
    ],
    ids=["starter", "unsharded", "embedding left out", "embedding in the root", "never freed"],
)
def test_what_does_not_meet_the_budget(desk, source, reason):
    result = desk("unit-budget").check(source)
    assert not result.passed and reason in result.message, result


def test_fsdp1_meets_the_budget_despite_prefetching(desk):
    result = desk("unit-budget").check("""
def sharded_lm():
    policy = ModuleWrapPolicy({nn.Embedding, nn.Linear})
    return FSDP(TinyLM(), auto_wrap_policy=policy, device_id=labkit.device())
""")
    assert result.passed, result


GATHER = """
class Gather(Gather):
    @staticmethod
    def backward(ctx, grad):
        total = grad.contiguous().clone()
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()] / {}
"""


@pytest.mark.parametrize(("source", "verdict"), [("", "differs"), (GATHER.format(1), "scaled")])
def test_a_gradient_that_is_not_the_mean_over_ranks(desk, source, verdict):
    result = desk("gather-by-hand").check(source)
    first = result.evidence.row("weight", what="grad", step=0)
    assert not result.passed and first.verdict == verdict


def test_an_all_reduce_and_a_slice_also_pass(desk):
    result = desk("gather-by-hand").check(GATHER.format("dist.get_world_size()"))
    assert result.passed, result
