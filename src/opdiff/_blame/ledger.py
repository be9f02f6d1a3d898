"""Collects what the rules have to say, and puts the findings in order."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from opdiff._findings import OF_THE_PROGRAM, Finding


def is_weak(finding: Finding) -> bool:
    """These describe noise or ignorance, and yield to any finding that names a fault."""
    return finding.cause in ("precision", "random") or (
        finding.cause == "tolerance" and "rtol" not in finding.details
    )


def _repeat_key(finding: Finding) -> Hashable:
    if finding.cause == "random":  # once the streams part, every later draw differs
        return "random"
    if finding.cause in ("kernel", "precision", "tolerance"):
        return finding.cause, finding.source, finding.op, finding.side, finding.phase
    if finding.cause == "argument":
        return finding.cause, finding.source, finding.details.get("argument")
    return finding.cause, finding.source


@dataclass
class Ledger:
    """`skipped` and `compared` count what has no row of its own, such as a graph's outputs."""

    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    compared: int = 0
    inheriting: int = 0


def in_order(
    findings: Iterable[Finding], position: Callable[[Finding], int]
) -> tuple[Finding, ...]:
    """Repeats grouped, the culprit first, and the rest in the order that they happened."""
    groups: dict[Hashable, list[Finding]] = {}
    forward_lines = set()
    for finding in sorted(findings, key=position):
        if finding.cause in OF_THE_PROGRAM:
            line = finding.source, finding.module
            if finding.phase == "backward" and line in forward_lines:
                continue  # the backward of an op that is already named
            if finding.phase == "forward":
                forward_lines.add(line)
        groups.setdefault(_repeat_key(finding), []).append(finding)
    return culprit_first(
        dataclasses.replace(
            group[0], count=len(group), modules=tuple(dict.fromkeys(f.module for f in group))
        )
        for group in groups.values()
    )


def culprit_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    every = list(findings)
    culprit = next((finding for finding in every if not is_weak(finding)), None)
    return tuple(sorted(every, key=lambda finding: finding is not culprit))
