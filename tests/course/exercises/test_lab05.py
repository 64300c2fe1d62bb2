import pytest
import torch

from labkit.course.exercises import lab05

TAGGER = """
def forward(self, points):
    x = self.stem(points).tanh()
    mixed = self.mixer(x)
    {blank}
    return self.head(0.5 * (x + mixed))

Tagger.forward = forward
"""


def units(*endings):
    return f"def is_unit(name): return name.endswith({endings})"


def test_the_starters_miss_their_hooks(desk):
    assert desk("padded-points").check().evidence.missed_hooks == ["mixer"]
    missed = desk("choose-the-units").check().evidence.missed_hooks
    assert set(missed) == {"first.mixer", "first.router", "second.mixer", "second.router"}


@pytest.mark.parametrize(("exercise", "name"), [("padded-points", "Tagger"), ("choose-the-units", "Routed")])
def test_the_judge_has_the_model_that_the_lab_shows(desk, exercise, name):
    shown = []
    lab = desk(exercise)
    lab._module.shown = shown
    lab.run(f"shown.append({name}())")
    judged, points = getattr(lab05, name)(), torch.randn(3, 5, 2)
    judged.load_state_dict(shown[0].state_dict())
    assert torch.equal(judged(points), shown[0](points))


@pytest.mark.parametrize(
    ("exercise", "source", "why"),
    [
        ("padded-points", TAGGER.format(blank="with torch.no_grad(): mixed[:, -1] = 0"), "without passing"),
        ("padded-points", TAGGER.format(blank="mixed.data[:, -1] = 0"), "does not equal"),
        ("padded-points", TAGGER.format(blank="mixed = mixed.detach(); mixed[:, -1] = 0"), "does not equal"),
        ("choose-the-units", units(), "The root is a unit of 560"),
        ("choose-the-units", units("first", "second"), "a unit of 268"),
        ("choose-the-units", units("conv", "router"), "first.router, second.router without"),
    ],
)
def test_tempting_answers_fail(desk, exercise, source, why):
    result = desk(exercise).check(source)
    assert not result.passed and why in result.message, result


@pytest.mark.parametrize(
    ("exercise", "source"),
    [
        ("padded-points", TAGGER.format(blank="mixed = mixed * x.new_tensor([1, 1, 1, 1, 0])[:, None]")),
        ("choose-the-units", units("conv")),
    ],
)
def test_other_right_answers_pass(desk, exercise, source):
    result = desk(exercise).check(source)
    assert result.passed, result
