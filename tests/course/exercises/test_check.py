"""What holds for every exercise. `test_labNN.py` proves that its starters and tempting answers fail, and why."""

import os
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch.distributed as dist

import labkit
from labkit.course.exercises import exercises

NAMES = list(exercises())


@pytest.mark.parametrize("name", NAMES)
def test_the_solution_passes_as_shown_and_doing_nothing_does_not(name, desk):
    shown = repr(labkit.solution(name)).partition("```python\n")[2].partition("```")[0]
    result = desk(name).check(shown, world_size=3)
    assert result.passed, result
    assert not labkit.check(name, lambda *args, **kwargs: None).passed


def test_every_lab_has_two_exercises_with_hints():
    labs = {path.name[:2] for path in Path(__file__).parents[3].glob("notebooks/*.ipynb")} - {"00"}
    counts = Counter(exercise.judge.__module__[-2:] for exercise in exercises().values())
    assert all(counts[lab] >= 2 for lab in labs), counts
    assert all(len(exercise.hints) >= 2 and exercise.explanation for exercise in exercises().values())


def raises(*args):
    raise ValueError("<script>")


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (None, "without calling it"),
        (raises, "ValueError: <script>"),
        (lambda *args: os._exit(1), "crashed"),
        (lambda *args: time.sleep(3600), "did not finish in time"),
        (lambda *args: dist.barrier() if dist.get_rank() else dist.new_group([0, 1]), "Deadlock"),
        ((lambda lock: lambda *args: lock)(threading.Lock()), "cannot be pickled"),
    ],
)
def test_no_answer_makes_it_raise(answer, text):
    result = labkit.check(NAMES[0], answer, timeout=1 if "time" in text else 60)
    assert not result.passed and text in repr(result)
    assert "<script>" not in result._repr_mimebundle_()["text/html"]


def test_each_call_gives_one_more_hint():
    hints = exercises()[NAMES[0]].hints
    for given in (*range(1, len(hints) + 1), len(hints)):
        shown = repr(labkit.hint(NAMES[0]))
        assert [hint in shown for hint in hints] == [number < given for number in range(len(hints))]
    assert "labkit.solution" in shown


@pytest.mark.parametrize("call", [labkit.hint, labkit.solution, lambda name: labkit.check(name, print)])
def test_an_unknown_name_lists_the_valid_ones(call):
    with pytest.raises(ValueError, match=f"Did you mean '{NAMES[0]}'.*{', '.join(NAMES)}"):
        call(NAMES[0] + "x")
