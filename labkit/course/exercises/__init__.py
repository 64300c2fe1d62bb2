"""`check`, `hint` and `solution`. Each lab's exercises are the `EXERCISES` of a module here called `labNN`."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import io
import pkgutil
from collections import Counter
from typing import Any, Unpack

from labkit.course.exercises.exercise import Exercise, NotYet
from labkit.course.exercises.shown import Checked, Text
from labkit.ranks import LaunchOptions, RankFailure, machine, options

_PATIENCE = 20.0  # seconds for one run of an answer
_hints_given: Counter[str] = Counter()


def exercises() -> dict[str, Exercise]:
    labs = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name.startswith("lab"))
    return {
        each.name: each for lab in labs for each in importlib.import_module(f"{__name__}.{lab}").EXERCISES
    }


def _find(name: str) -> Exercise:
    known = exercises()
    if isinstance(name, str) and name in known:
        return known[name]
    close = difflib.get_close_matches(name, known, n=1) if isinstance(name, str) else []
    guess = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"There is no exercise called {name!r}.{guess} The exercises: {', '.join(known)}.")


def check(name: str, answer: Any, /, **launch_options: Unpack[LaunchOptions]) -> Checked:
    """Run your answer to an exercise on real ranks. The result has `.passed`, and shows why if it is not right yet.

    No answer makes it raise. A run that takes more than `timeout` seconds (20 by default) is ended.
    """
    exercise = _find(name)
    asked = options.checked(launch_options)
    if asked.cluster is None:
        machine.gpus(asked.device)
    # One rank would hide every fault that the exercises are about.
    settled: LaunchOptions = {**launch_options, "world_size": max(asked.world_size, 2)}
    settled["timeout"] = asked.timeout or _PATIENCE
    if not callable(answer):
        why = f"Pass `{exercise.solution.__name__}` itself, without calling it. This is a {type(answer).__name__}."
        return Checked(name, False, why)
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):  # torch's own stack dumps would bury the verdict
            return Checked(name, True, exercise.judge(answer, settled))
    except NotYet as verdict:
        return Checked(name, False, verdict.why, verdict.evidence)
    except RankFailure as failure:
        return Checked(name, False, _about(failure), failure.during("").with_traceback(None))
    except Exception as error:
        return Checked(name, False, f"Your answer could not be judged: {type(error).__name__}: {error}")


def _about(failure: RankFailure) -> str:
    if failure.kind in ("deadlock", "mismatch"):
        return "The ranks did not issue the same collectives."
    return "The run did not finish in time." if failure.kind == "timeout" else "The run failed."


def hint(name: str) -> Text:
    """One more hint for this exercise, after those already given."""
    hints = _find(name).hints
    _hints_given[name] = given = min(_hints_given[name] + 1, len(hints))
    lines = [f"**Hint {number} of {len(hints)}.** {text}" for number, text in enumerate(hints[:given], 1)]
    last = [f'That was the last one. `labkit.solution("{name}")` shows the answer.'] * (given == len(hints))
    return Text("\n\n".join(lines + last))


def solution(name: str) -> Text:
    """An answer to paste over the starter, and why it works."""
    exercise = _find(name)
    return Text(f"```python\n{exercise.source}```\n\n{exercise.explanation}")
