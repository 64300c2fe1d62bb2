import pytest

PREPARE = """
def prepare(model):
    model = {wrap}
    named = list(model.named_parameters())
    groups = [
        {{"params": [p for name, p in named if {test}], "weight_decay": 0.1}},
        {{"params": [p for name, p in named if not ({test})], "weight_decay": 0.0}},
    ]
    return model, torch.optim.AdamW(groups, lr=0.01)
"""
FSDP1 = "FSDP(model, device_id=labkit.device(), use_orig_params=True)"
CLIP = """
def clip_each(model, max_norm):
    for p in model.parameters():
        total = torch.zeros(()) if p.grad is None else p.grad.norm() ** {power}
        dist.all_reduce(total)
        if p.grad is not None:
            p.grad *= (max_norm / total ** (1 / {power})).clamp(max={most})
"""


def test_the_starters_fail_for_their_reasons(desk):
    assert "No parameter is in a group with weight decay" in desk("decay-groups").check().message
    assert "changed direction" in desk("clip-each").check().message


@pytest.mark.parametrize(
    ("wrap", "test", "why"),
    [
        ("DDP(model)", "p.ndim >= 2", "has to be sharded"),
        (FSDP1, "'weight' in name", "1.weight is not a matrix"),
    ],
)
def test_tempting_groups_fail(desk, wrap, test, why):
    result = desk("decay-groups").check(PREPARE.format(wrap=wrap, test=test))
    assert not result.passed and why in result.message, result


def test_moving_to_fsdp2_passes(desk):
    source = PREPARE.format(wrap="fully_shard(model, mesh=labkit.mesh())", test="p.ndim >= 2")
    result = desk("decay-groups").check(source)
    assert result.passed, result


@pytest.mark.parametrize(
    "source",
    [
        "def clip_each(model, max_norm): model.clip_grad_norm_(max_norm)",
        CLIP.format(power=1, most=1),  # adds up norms
        CLIP.format(power=2, most=1e9),  # lengthens short gradients too
    ],
)
def test_tempting_clips_fail(desk, source):
    result = desk("clip-each").check(source)
    assert not result.passed and "wrong length" in result.message, result


def test_an_all_reduce_for_each_parameter_passes(desk):
    result = desk("clip-each").check(CLIP.format(power=2, most=1))
    assert result.passed, result
