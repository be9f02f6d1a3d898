"""Collects findings and counts as the ops are judged."""

import dataclasses
from array import array
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from opdiff._align import Rows
from opdiff._findings import SIDES, Coverage, Finding, Side, Unpaired
from opdiff._findings.alignment import IDENTICAL, Alignment
from opdiff._judge.compact import Differences, grow
from opdiff._judge.garbage import UNINITIALISED
from opdiff._judge.pairs import UNKNOWN_ERRORS, Errors, Pair
from opdiff._ops import traits
from opdiff._trace import Frame, Op

OpKey = tuple[Side, int]
UNPAIRED = "unpaired"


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


class Ledger:
    def __init__(self) -> None:
        self.doubts: list[str] = []
        self.notes: list[str] = []
        self.differences = Differences()
        self.alignment = Alignment()
        self.inheriting = 0
        self.computing_compared = 0
        self._position = 0
        self._positions = {side: array("i") for side in SIDES}  # by op; zero where it has no row
        self._findings: list[Finding] = []
        self._compared = array("i")
        self._identical = 0
        self._skipped: Counter[str] = Counter()
        self._not_replayed: Counter[str] = Counter()
        self._unpaired: Counter[tuple[Side, str, Frame | None]] = Counter()

    def advance(self, reference: int | None, candidate: int | None) -> None:
        """Move on to the next row of the alignment."""
        self._position += 1
        self.alignment.add(reference, candidate)
        for positions, index in zip(self._positions.values(), (reference, candidate), strict=True):
            if index is not None:
                grow(positions, index + 1)
                positions[index] = self._position

    def identical(self, rows: Rows, computing: int) -> None:
        """Advance through many pairs, all compared and identical."""
        numbers = np.arange(1, len(rows) + 1, dtype=np.intc) + self._position
        alignment = self.alignment
        columns = (rows.reference, alignment.reference), (rows.candidate, alignment.candidate)
        for positions, (indices, column) in zip(self._positions.values(), columns, strict=True):
            grow(positions, int(indices.max()) + 1)
            np.frombuffer(positions, np.intc)[indices] = numbers
            column.frombytes(indices.astype(np.intc).tobytes())
        alignment.state.extend(array("i", [alignment.states[IDENTICAL]]) * len(rows))
        self._compared.frombytes(numbers.tobytes())
        self._position += len(rows)
        self._identical += len(rows)
        self.computing_compared += computing

    def position(self, side: Side, index: int) -> int:
        """A view has no row, and counts as lying just after the op before it."""
        positions = self._positions[side]
        index = min(index, len(positions) - 1)
        while index >= 0 and not positions[index]:
            index -= 1
        return positions[index] if index >= 0 else 0

    def compared(self, op: Op, *, replayed: bool = True, side: Side = "candidate") -> None:
        self._compared.append(self.position(side, op.index))
        self.alignment.compared(self._compared[-1])
        self.computing_compared += traits.role(op) == "compute"
        if not replayed:
            self._not_replayed[op.name] += 1

    def compared_pair(
        self, pair: Pair, *, replayed: bool = True, errors: Errors = UNKNOWN_ERRORS
    ) -> None:
        self.compared(pair.candidate, replayed=replayed)
        if pair.is_identical:
            self._identical += 1
            self.alignment.compared(self._compared[-1], IDENTICAL)
        if difference := pair.difference(errors):
            self.differences.append(difference)

    def skipped(self, reason: str) -> None:
        self._skipped[reason] += 1
        self.alignment.skipped(reason)

    def skipped_elsewhere(self, reason: str, count: int) -> None:
        """Ops that are in no row."""
        self._skipped[reason] += count

    def allocation(self, op: Op) -> None:
        """Batch norm allocates a workspace of no elements, which is not worth a mention."""
        if any(value.numel for value in op.output_values):
            self.skipped(UNINITIALISED)

    def unpaired(self, side: Side, op: Op) -> None:
        self._unpaired[side, op.name, op.source] += 1

    def add(self, finding: Finding) -> None:
        self._findings.append(finding)

    @property
    def has_findings(self) -> bool:
        return bool(self._findings)

    def findings(self) -> tuple[Finding, ...]:
        """Repeats grouped, the culprit first, and the rest in the order that they happened."""
        groups: dict[Hashable, list[Finding]] = {}
        forward_lines = set()
        for finding in sorted(self._findings, key=lambda f: self.position(f.side, f.index)):
            if finding.cause in ("argument", "structure", "input"):
                line = finding.source, finding.module
                if finding.phase == "backward" and line in forward_lines:
                    continue  # the backward of an op that is already named
                if finding.phase == "forward":
                    forward_lines.add(line)
            groups.setdefault(_repeat_key(finding), []).append(finding)
        merged = [
            dataclasses.replace(
                group[0], count=len(group), modules=tuple(dict.fromkeys(f.module for f in group))
            )
            for group in groups.values()
        ]
        if culprit := next((finding for finding in merged if not is_weak(finding)), None):
            merged.sort(key=lambda finding: finding is not culprit)
        return tuple(merged)

    def summary(self) -> dict[str, Any]:
        """Most of the fields of an `Outcome`."""
        findings = self.findings()
        first = min((self.position(f.side, f.index) for f in findings), default=0)
        compared = len(self._compared)
        if not self.computing_compared:
            self.doubts.append("No computing op could be compared.")
        return {
            "findings": findings,
            "coverage": Coverage(
                ops=compared + self._skipped.total(),
                compared=compared,
                skipped=dict(self._skipped.most_common()),
                identical=self._identical,
                not_replayed=dict(self._not_replayed.most_common()),
            ),
            "doubts": tuple(self.doubts),
            "notes": tuple(dict.fromkeys(self.notes)),
            "unpaired": tuple(Unpaired(*key, count) for key, count in self._unpaired.items()),
            "differences": self.differences,
            "agreeing_before": int((np.asarray(self._compared) < first).sum()),
            "inheriting": self.inheriting,
            "alignment": self.alignment,
        }
