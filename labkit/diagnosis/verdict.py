"""In the caller: from everything that the ranks posted to a few findings, causes first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from labkit import style
from labkit.diagnosis.findings import NOTES, Evidence, Fact, Finding, Remark, Sighting, Withdrawn, listed
from labkit.diagnosis.invariants import CHECKS
from labkit.diagnosis.report import Report
from labkit.ranks import RankFailure

_EXPLAINS = {check.kind: check.explains for check in CHECKS}
Posts = Sequence[Sequence[Any]]


def report(posts: Posts, failure: RankFailure | None) -> Report:
    remarks: dict[str, list[Any]] = {}
    for remark in dict.fromkeys(post for lane in posts for post in lane if isinstance(post, Remark)):
        remarks.setdefault(remark.what, []).append(remark.value)
    if failure and failure.kind == "deadlock" and "stopped" in remarks:
        failure = None  # `steps` took a rank away from the others, as it can under `join`
    sightings = [*_seen_on_ranks(posts, failure), *_judged(posts, failure)]
    findings = _folded(_merged(sightings), failure)
    steps = max(remarks.get("steps", [0]))
    return Report(
        findings, failure, _notes(remarks, failure), remarks.get("watched", []), steps, len(posts), remarks
    )


def _seen_on_ranks(posts: Posts, failure: RankFailure | None) -> Iterator[Sighting]:
    for rank, lane in enumerate(posts):
        withdrawn = {post.kind: at for at, post in enumerate(lane) if isinstance(post, Withdrawn)}
        state = failure.states[rank] if failure else None
        lines = (
            {(frame.file, frame.line) for frame in state.stack}
            if state and state.status == "raised"
            else set()
        )
        for at, post in enumerate(lane):
            if not isinstance(post, Sighting):
                continue
            if post.counts == "unless withdrawn" and (
                withdrawn.get(post.kind, -1) > at or not _is_own(state)
            ):
                continue
            if post.counts == "failure" and not (post.frame and (post.frame.file, post.frame.line) in lines):
                continue
            yield replace(post, ranks=post.ranks or (rank,))


def _is_own(state: Any) -> bool:
    """Did the rank fail, or get stuck, as opposed to being ended in mid-stride because another had?"""
    return state is None or state.status != "running"


def _judged(posts: Posts, failure: RankFailure | None) -> Iterator[Sighting]:
    facts: dict[str, dict[Any, dict[int, Fact]]] = {check.kind: {} for check in CHECKS}
    for rank, lane in enumerate(posts):
        for post in lane:
            if isinstance(post, Fact):
                facts[post.kind].setdefault(post.key, {})[rank] = post
    for check in CHECKS:
        yield from check.judge(Evidence(facts[check.kind], failure))


def _merged(sightings: list[Sighting]) -> list[Sighting]:
    """One for each cause, over all parameters, ranks and steps, worded as when it was first seen."""
    merged: dict[tuple[str, str], Sighting] = {}
    for sighting in sorted(sightings, key=lambda each: (each.kind in NOTES, each.when)):
        key = sighting.kind, sighting.cause or sighting.fix
        first = merged.setdefault(key, sighting)
        names, ranks = dict.fromkeys((*first.names, *sighting.names)), {*first.ranks, *sighting.ranks}
        counts = first.counts if sighting.counts == "consequence" else sighting.counts
        merged[key] = replace(first, names=tuple(names), ranks=sorted(ranks), counts=counts)
    return list(merged.values())


def _follows(effect: Sighting, cause: Sighting) -> bool:
    if cause.kind in effect.apart_from or effect.kind in cause.apart_from:
        return False
    related = not (effect.names and cause.names) or bool(set(effect.names) & set(cause.names))
    if effect.kind == cause.kind:  # two causes of one kind are two faults only if they touch different things
        return cause.when < effect.when and related
    certain = cause.counts != "consequence"
    return effect.kind in _EXPLAINS[cause.kind] and (related or (certain and cause.when <= effect.when))


def _folded(sightings: list[Sighting], failure: RankFailure | None) -> list[Finding]:
    below: dict[int, list[Sighting]] = {id(each): [] for each in sightings}
    leaders = list(sightings)
    for effect in reversed(sightings):
        cause = next((each for each in leaders if each is not effect and _follows(effect, each)), None)
        if cause:
            leaders.remove(effect)
            below[id(cause)] += [*reversed(below[id(effect)]), effect][::-1]
    errors = [each for each in leaders if each.kind not in NOTES]
    unexplained = _raised_in_torch(failure) and all(each.counts == "consequence" for each in errors)

    def is_confirmed(sighting: Sighting) -> bool:
        return sighting.counts != "consequence" or any(map(is_confirmed, below[id(sighting)]))

    return [
        _finding(each, sorted(filter(is_confirmed, below[id(each)]), key=lambda effect: effect.when))
        for each in leaders
        if unexplained or is_confirmed(each)
    ]


def _raised_in_torch(failure: RankFailure | None) -> bool:
    if failure is None or failure.kind != "exception" or failure.rank is None:
        return False
    stack = failure.states[failure.rank].stack
    return any(
        frame.file.startswith(("torch/distributed/", "torch/nn/parallel/", "torch/autograd/"))
        for frame in stack
    )


def _finding(sighting: Sighting, consequences: Sequence[Sighting] = ()) -> Finding:
    frame = sighting.frame
    message = sighting.message.replace("{names}", listed(sighting.names))
    return Finding(
        kind=sighting.kind,
        severity="note" if sighting.kind in NOTES else "error",
        message=message.replace("{ranks}", style.ranks_label(sighting.ranks)),
        fix=sighting.fix,
        names=list(sighting.names),
        ranks=list(sighting.ranks),
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        lab=sighting.lab,
        code=frame.source if frame else "",
        consequences=[_finding(each) for each in consequences],
    )


def _notes(remarks: dict[str, list[Any]], failure: RankFailure | None) -> list[str]:
    notes = []
    if mapped := remarks.get("mapped"):
        notes.append(f"This ran on the CPU, over gloo. Mapped to it: {', '.join(mapped)}.")
    unmapped = remarks.get("unmapped", [])
    stack = failure.states[failure.rank].stack if failure and failure.rank is not None else ()
    if not unmapped and stack and stack[-1].file.startswith("torch/cuda/"):
        unmapped = ["the call that failed"]
    if unmapped:
        notes.append(f"Not mapped, because only a real GPU can answer: {', '.join(unmapped)}.")
    return [*notes, *remarks.get("note", [])]
