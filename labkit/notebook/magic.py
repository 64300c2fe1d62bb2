"""`%%ranks`, which runs a cell on the notebook's lasting group, and `%ranks`, which manages that group."""

from __future__ import annotations

import argparse
import re
import shlex
import sys
import traceback
from typing import Any, NoReturn, cast

from IPython.core.error import UsageError

from labkit.notebook.cells import Compiler
from labkit.ranks import Group, LaunchOptions, RankFailure, places, template
from labkit.style import count


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


def _parser(name: str) -> _Parser:
    parser = _Parser(prog=name, add_help=False, argument_default=argparse.SUPPRESS)
    if name == "%ranks":
        parser.add_argument("action", nargs="?", choices=("status", "restart", "stop"), default="status")
    parser.add_argument("-n", "--world-size", type=int, metavar="N")
    parser.add_argument("--device", metavar="cpu|cuda|auto")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--timeout", type=float, metavar="SECONDS")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--start-method", metavar="fork|spawn")
    parser.add_argument("--cluster", metavar="VARIABLE")
    return parser


class _LastingGroup:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._parsers = {name: _parser(name) for name in ("%ranks", "%%ranks")}
        self._compiler = Compiler()
        self._asked: dict[str, Any] = {}
        self._group = Group()

    def cell(self, line: str, cell: str) -> None:
        """Run this cell on every rank of the notebook's lasting group.

        %%ranks [-n N] [--device D] [--seed S] [--threads T] [--timeout SECONDS] [--start-method M] [--cluster VAR]

        Variables last from cell to cell, and the notebook's own are there to read. `--timeout` is for this cell;
        the other options last, and changing one restarts the ranks.
        """
        asked = self._parse("%%ranks", line)
        timeout = asked.pop("timeout", None)
        program = self._compiler.compile(f"# %%ranks {line}\n{cell}", _current_cell())
        self._configure(asked)
        try:
            self._group._set_timeout(timeout)
        except ValueError as error:
            raise UsageError(str(error)) from None
        try:
            self._group.run(program)
        except RankFailure as failure:
            missing = re.match(r"NameError: name '(\w+)'", failure.message)
            if missing and (reason := self._group._outbound.withheld.get(missing[1])):
                failure._remarks.insert(0, reason)
            raise

    def line(self, line: str) -> None:
        """Show, restart or stop the group that %%ranks cells run on.

        %ranks [status | restart | stop] [the options of %%ranks]
        """
        asked = self._parse("%ranks", line)
        action = asked.pop("action")
        if "timeout" in asked:
            raise UsageError("--timeout belongs to one cell: write %%ranks --timeout SECONDS there.")
        if action != "status":
            if self._group._running:
                print(f"Stopped {count(self._group.world_size, 'rank')}; their state is gone.")
            self._group.close()
            self._group = Group(**cast(LaunchOptions, self._asked))
        self._configure(asked)
        if action == "restart":
            self._group.run(self._compiler.compile("", "an empty cell"))
        print(self._status())

    def _status(self) -> str:
        group = self._group
        what = f"{count(group.world_size, 'rank')} on {self._asked.get('device', 'cpu')}"
        if not group._running:
            return f"No ranks are running. The next %%ranks cell starts {what}."
        names = sorted(name for _, name in group._outbound.theirs if not name.startswith("_"))
        return f"Running: {what}. Assigned there: {', '.join(names) or 'nothing yet'}."

    def _parse(self, name: str, line: str) -> dict[str, Any]:
        asked = vars(self._parsers[name].parse_args(shlex.split(line, comments=True)))
        if "cluster" in asked:
            if asked["cluster"] not in self._shell.user_ns:
                raise UsageError(
                    f"--cluster names a variable that holds a client, and there is no {asked['cluster']}."
                )
            asked["cluster"] = self._shell.user_ns[asked["cluster"]]
        return asked

    def _configure(self, asked: dict[str, Any]) -> None:
        changed = [name for name, value in asked.items() if getattr(self._group._options, name) != value]
        if not changed:
            return
        try:
            group = Group(**cast(LaunchOptions, self._asked | asked))
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None
        if self._group._running:
            print(
                f"[labkit] {changed[0]} changed, so the ranks restart: their state is gone.", file=sys.stderr
            )
        self._group.close()
        self._group, self._asked = group, self._asked | asked


def _current_cell() -> str:
    sources = (places.source_of(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next((source[0] for source in sources if source and source[0].startswith("cell ")), "cell")


def load(shell: Any) -> None:
    template.warm()
    group = _LastingGroup(shell)
    shell.register_magic_function(group.cell, "cell", "ranks")
    shell.register_magic_function(group.line, "line", "ranks")
