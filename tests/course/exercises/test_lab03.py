import pytest

STAGES = """
def sharded_stages():
    model = Stages()
    for module in [{units}]:
        fully_shard(module, mesh=labkit.mesh())
        for name in {methods}:
            if hasattr(module, name):
                register_fsdp_forward_method(module, name)
    return model
"""


def used_while_sharded(result):
    assert not result.passed and "while sharded" in result.message, result
    return {(event.unit, event.step) for event in result.evidence.events if event.kind == "ungathered"}


@pytest.mark.parametrize(
    ("source", "method"),
    [
        ("", "encode"),
        (STAGES.format(units="*(stage.net for stage in model.stages), model", methods=[]), "generate"),
        (STAGES.format(units="*model.stages, model", methods=["encode", "generate"]), "decode"),
    ],
    ids=["starter", "generate goes around the root", "decode is not registered"],
)
def test_a_way_in_that_gathers_nothing(desk, source, method):
    result = desk("flow-units").check(source)
    assert not result.passed and "mixed torch.Tensor and DTensor" in repr(result)
    assert method in str(result.evidence)


@pytest.mark.parametrize(
    ("units", "reason"),
    [
        ("", "has to be sharded"),
        ("*(stage.net for stage in model.stages)", "gain"),
        ("model", "more than half"),
    ],
)
def test_avoiding_the_units_is_no_repair(desk, units, reason):
    result = desk("flow-units").check(STAGES.format(units=units, methods=["generate"]))
    assert not result.passed and reason in result.message, result


def test_registering_every_way_in_also_passes(desk):
    source = STAGES.format(units="*model.stages, model", methods=["encode", "decode", "generate"])
    result = desk("flow-units").check(source)
    assert result.passed, result


def test_the_starter_inverts_a_shard(desk):
    assert used_while_sharded(desk("flow-two-way").check()) == {("layers.1", 0)}


@pytest.mark.parametrize(
    ("returned", "reason"),
    [
        ("layer", "unit of its own"),
        (
            "FSDP(layer, device_id=labkit.device(), use_orig_params=True, ignored_states=[layer.matrix])",
            "sharded",
        ),
    ],
)
def test_a_layer_outside_a_unit_of_its_own(desk, returned, reason):
    result = desk("flow-two-way").check(f"def two_way_unit(layer): return {returned}")
    assert not result.passed and reason in result.message, result


def test_a_flag_on_the_layers_own_forward_also_passes(desk):
    result = desk("flow-two-way").check("""
def two_way_unit(layer):
    forward = layer.forward
    layer.forward = lambda x, reverse=False: layer.inverse(x) if reverse else forward(x)
    unit = FSDP(layer, device_id=labkit.device(), use_orig_params=True)
    unit.inverse = partial(unit, reverse=True)
    return unit
""")
    assert result.passed, result
