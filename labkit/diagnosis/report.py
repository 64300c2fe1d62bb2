"""The result of `diagnose`, as data, text, HTML and JSON."""

from __future__ import annotations

import html
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from labkit import style
from labkit.diagnosis.findings import Finding, listed
from labkit.ranks import RankFailure

_WIDTH = 100


@dataclass(repr=False, eq=False)
class Report:
    """`findings` lead with the cause. `ok` is true if something distributed ran to its end with no error finding."""

    findings: list[Finding]
    failure: RankFailure | None
    notes: list[str]
    watched: list[str]  # the engines that were seen
    steps: int
    world_size: int
    _remarks: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self._status == 0

    @property
    def _status(self) -> int:
        if self.failure or any(finding.severity == "error" for finding in self.findings):
            return 1
        return 0 if self.watched else 3

    def assert_ok(self) -> None:
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def _as_json(self) -> dict[str, Any]:
        failure = self.failure and {
            "kind": self.failure.kind,
            "rank": self.failure.rank,
            "message": self.failure.message,
            "states": [
                {"rank": state.rank, "status": state.status, "detail": state.detail, "place": state.place}
                for state in self.failure.states
            ],
        }
        about = {
            "notes": self.notes,
            "watched": self.watched,
            "steps": self.steps,
            "world_size": self.world_size,
        }
        return {
            "version": 1,
            "findings": [asdict(each) for each in self.findings],
            "failure": failure,
            **about,
        }

    @property
    def _summary(self) -> str:
        if not self.watched and not self.findings:
            before = " before the run failed" if self.failure else ""
            return (
                f"Nothing was watched: no DDP, FSDP or DTensor was seen{before}, "
                "so this says nothing about the program."
            )
        errors = sum(finding.severity == "error" for finding in self.findings)
        counts = [
            style.count(n, noun)
            for n, noun in ((errors, "error"), (len(self.findings) - errors, "note"))
            if n
        ]
        found = " and ".join(counts) or "No finding"
        engines = f"{listed(self.watched)} " if self.watched else ""
        scope = (
            f"{engines}on {style.count(self.world_size, 'rank')}, {style.count(self.steps, 'optimizer step')}"
        )
        return f"{found} ({scope})." + " No rule that labkit knows explains the failure." * self._unexplained

    @property
    def _unexplained(self) -> bool:
        return self.failure is not None and not any(finding.severity == "error" for finding in self.findings)

    def __repr__(self) -> str:
        parts = [self._summary, *map(_as_text, self.findings)]
        if self.failure:
            told = str(self.failure) if self._unexplained else _brief(self.failure)
            parts.append(f"The run failed:\n{textwrap.indent(told, '  ')}")
        return "\n\n".join([*parts, *(textwrap.fill(note, _WIDTH) for note in self.notes)])

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        parts = [f"<p><b>{html.escape(self._summary)}</b></p>", *map(_as_html, self.findings)]
        if self.failure:
            shown = self.failure._repr_mimebundle_()["text/html"]
            title = f"<summary>How the run failed ({self.failure.kind})</summary>"
            parts.append(shown if self._unexplained else f"<details>{title}{shown}</details>")
        parts += [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return {
            "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>',
            "text/plain": repr(self),
        }


def _brief(failure: RankFailure) -> str:
    """Where a finding explains the failure, its first words are enough."""
    return textwrap.fill(
        textwrap.shorten(failure._lead.partition("\n")[0], 300, placeholder=" ..."), _WIDTH - 2
    )


def _where(finding: Finding) -> str:
    return style.ranks_label(finding.ranks) + (
        f", {finding.file}, line {finding.line}" if finding.file else ""
    )


def _as_text(finding: Finding) -> str:
    def wrap(text: str, indent: str = "  ") -> str:
        return textwrap.fill(
            text,
            _WIDTH,
            initial_indent="  ",
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )

    lines = [
        f"{finding.severity}: {finding.kind} ({_where(finding)})",
        *[f"    {finding.code}"] * bool(finding.code),
    ]
    lines += [wrap(finding.message), wrap(f"Fix: {finding.fix}", " " * 7), f"  Lab: {finding.lab}"]
    lines += [wrap(f"Led to {each.kind}: {each.message}", "    ") for each in finding.consequences]
    return "\n".join(lines)


def _as_html(finding: Finding) -> str:
    escape = html.escape
    parts = [f"<b>{finding.severity}: {finding.kind}</b> ({escape(_where(finding))})"]
    parts += [style.preformatted(f"    {finding.code}")] * bool(finding.code)
    parts += [f"<p>{escape(finding.message)}</p><p><b>Fix:</b> {escape(finding.fix)} (Lab {finding.lab})</p>"]
    if finding.consequences:
        items = "".join(
            f"<li><b>{each.kind}</b>: {escape(each.message)}</li>" for each in finding.consequences
        )
        parts.append(f"<details><summary>What it led to</summary><ul>{items}</ul></details>")
    return style.callout("".join(parts), style.WARNING if finding.severity == "error" else style.MUTED)
