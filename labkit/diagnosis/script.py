"""`labkit diagnose`: a script or module, run on each rank as torchrun would run it."""

from __future__ import annotations

import importlib.machinery
import json
import os
import runpy
import sys
import traceback
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.diagnosis import Report, watch
from labkit.diagnosis.findings import Remark
from labkit.ranks import LaunchOptions, machine, places, template
from labkit.ranks.exchange import exchange, post
from labkit.ranks.options import MAX_WORLD_SIZE, checked, whole_number


class CannotRun(Exception):
    """The script cannot be started, for a reason that the message gives in full."""


@dataclass(frozen=True)
class Script:
    target: str
    is_module: bool
    arguments: Sequence[str]

    def check(self) -> None:
        """Refuse, without running anything, what Python could not start."""
        if self.is_module:
            package = self.target.partition(".")[0]
            search = [os.getcwd(), *sys.path]
            if not (importlib.machinery.PathFinder.find_spec(package, search) or _is_installed(package)):
                raise CannotRun(f"there is no module {package!r} here or in this environment.")
            return
        path = Path(self.target)
        if path.suffix == ".ipynb":
            raise CannotRun("that is a notebook. Call labkit.diagnose(fn) in it, or export it as a script.")
        try:
            compile(
                (path / "__main__.py" if path.is_dir() else path).read_bytes(),
                self.target,
                "exec",
                dont_inherit=True,
            )
        except OSError as error:
            raise CannotRun(f"cannot read {error.filename}: {error.strerror}.") from None
        except (SyntaxError, ValueError) as error:
            detail = "".join(traceback.format_exception_only(error)).rstrip()
            raise CannotRun(f"Python cannot compile {self.target}:\n{detail}") from None

    def __call__(self) -> None:
        _adopt_spawn()
        sys.argv = [self.target, *self.arguments]
        if self.is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(self.target, run_name="__main__", alter_sys=True)
        elif os.path.isdir(self.target):
            runpy.run_path(self.target, run_name="__main__")
        else:
            path = os.path.abspath(self.target)
            sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
            main = sys.modules["__main__"]
            main.__file__ = path
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _is_installed(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def _adopt_spawn() -> None:
    """A script that starts its own ranks gets these ones."""
    import multiprocessing.process

    import torch.multiprocessing

    def spawn(fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> Any:
        if nprocs != int(os.environ["WORLD_SIZE"]):
            post(Remark("nprocs", nprocs))
            sys.exit()
        post(
            Remark(
                "note",
                "mp.spawn ran its function on labkit's ranks, each of which also ran the code around it.",
            )
        )
        # Rank 0's arguments, as if one parent had made them: they may hold a temporary folder or a random seed.
        plain = exchange(
            [value if isinstance(value, str | int | float | Path) else None for value in args], "mp.spawn"
        )[0]
        fn(
            int(os.environ["RANK"]),
            *(own if first is None else first for own, first in zip(args, plain, strict=True)),
        )
        exchange(None, "the end of mp.spawn")
        return types.SimpleNamespace(join=lambda *_, **__: True)

    start = multiprocessing.process.BaseProcess.start

    def start_unless_a_rank(process: Any) -> None:
        if places.is_users(sys._getframe(1).f_code.co_filename) and _joins_a_group(
            vars(process).get("_target"), set()
        ):
            raise RuntimeError(
                "This script starts its ranks with multiprocessing.Process, where labkit cannot watch them. Start them "
                "with torch.multiprocessing.spawn, or call the worker with RANK and WORLD_SIZE from os.environ."
            )
        start(process)

    for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        vars(module).update(spawn=spawn, start_processes=spawn)
    multiprocessing.process.BaseProcess.start = start_unless_a_rank  # type: ignore[method-assign, assignment]


def _joins_a_group(function: Any, seen: set[int]) -> bool:
    if not isinstance(function, types.FunctionType) or id(function) in seen:
        return False
    seen.add(id(function))
    names = function.__code__.co_names
    called = (function.__globals__.get(name) for name in names)
    return "init_process_group" in names or any(_joins_a_group(each, seen) for each in called)


def _diagnose(script: Script, steps: int | None, options: LaunchOptions) -> Report:
    """Without a `world_size`, a script that calls `mp.spawn` gets as many ranks as it asks for."""
    report = watch(script, (), steps, options, group_ready=False)
    if asked := report._remarks.get("nprocs"):
        if "world_size" in options or not 1 <= asked[0] <= MAX_WORLD_SIZE:
            raise CannotRun(
                f"the script calls mp.spawn with nprocs={asked[0]}. Make that and --nproc-per-node equal."
            )
        return _diagnose(script, steps, {**options, "world_size": asked[0]})
    return report


def command(script: Script, steps: int | None, options: LaunchOptions, json_file: Path | None) -> int:
    """Print the report and return the exit status."""
    script.check()
    if json_file and (json_file.is_dir() or not os.access(json_file.absolute().parent, os.W_OK)):
        raise CannotRun(f"cannot write {json_file}. Give --json a file in a folder that exists.")
    if json_file and json_file.resolve() == Path(script.target).resolve():
        raise CannotRun(f"--json would overwrite {script.target}. Give it a file of its own.")
    try:
        whole_number("--steps", 1 if steps is None else steps, 1, 2**63)
        asked = checked(options)
        template.extras.append("labkit.diagnosis.session")
        template.warm()  # it imports torch while this process does
        machine.gpus(asked.device)
        machine.check_room(asked.world_size, "fork")
    except (TypeError, ValueError, OSError) as error:
        raise CannotRun(str(error).replace("world_size", "--nproc-per-node")) from None
    report = _diagnose(script, steps, options)
    print(f"\n{report}")
    if json_file:
        json_file.write_text(json.dumps(report._as_json(), indent=2) + "\n", encoding="utf-8")
    return report._status
