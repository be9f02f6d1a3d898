"""The table of ops, with both sides aligned, as columns. The page and the CSV are made from it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdiff._findings import SIDES, Finding, Outcome, Side
from opdiff._findings.alignment import COMPARED, IDENTICAL, UNJUDGED
from opdiff._findings.wording import other
from opdiff._printable import printable
from opdiff._report.parts import Part
from opdiff._trace.outline import Outline
from opdiff._trace.schema import KINDS, NONE, PHASES, Table

_ERRORS = ("own_error", "inherited_error", "budget")
_METRICS = (
    "relative_l2", "max_abs_error", "max_rel_error", "max_ulps", "cosine", "share_off",
    "reference_nans", "candidate_nans", "reference_infinities", "candidate_infinities",
)  # fmt: skip
FIGURES = (_METRICS[0], *_ERRORS, *_METRICS[1:])
_LONGEST_TEXT = 1000


class Texts:
    """Numbers each distinct text. Number 0 is the empty one."""

    def __init__(self) -> None:
        self.numbers = {"": 0}

    def add(self, text: str) -> int:
        shown = printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…")
        return self.numbers.setdefault(shown, len(self.numbers))

    def column(self, keys: Table, spell: Callable[[int], str]) -> Table:
        """Spells each distinct key once. A negative key stands for nothing."""
        distinct, places = np.unique(keys, return_inverse=True)
        spelled = [self.add(spell(key)) if key >= 0 else 0 for key in distinct.tolist()]
        return np.array(spelled, np.int32)[places]


class Rows:
    """`indices` holds each side's op in each row, or -1. A figure that is not known is NaN."""

    def __init__(self, part: Part, findings: Sequence[Finding]) -> None:
        self.part, self.texts = part, Texts()
        alignment = part.outcome.alignment
        self.indices = {side: np.array(getattr(alignment, side), np.int32) for side in SIDES}
        # A trace that is judged alone, or against its own twin, has no other side to show.
        has_reference = (self.indices["reference"] >= 0).any() or len({*part.paths.values()}) > 1
        self.sides: Sequence[Side] = SIDES[0 if has_reference and len(part.paths) > 1 else 1 :]
        self.figures = self._figures(part.outcome)
        self.status = self._statuses(part.outcome)
        self.of_finding = self._place(findings)
        self.cause = np.zeros(len(self), np.int32)
        for finding, row in reversed(list(zip(findings, self.of_finding, strict=True))):
            self._mark(finding, row)

    def __len__(self) -> int:
        return len(self.indices["candidate"])

    def outline(self, side: Side) -> Outline:
        return self.part.outlines[side]

    def ops(self, side: Side, column: str) -> Table:
        """A column of that side's ops, row by row."""
        indices = self.indices[side]
        found = np.full(len(self), NONE, np.int64)
        if side in self.sides:
            found[indices >= 0] = self.outline(side).tables["ops"][column][indices[indices >= 0]]
        return found

    def either(self, column: Callable[[Side], Table]) -> Table:
        """The candidate's, or the reference's where only that ran."""
        merged = column("candidate")
        if "reference" in self.sides:
            merged = np.where(self.indices["candidate"] >= 0, merged, column("reference"))
        return merged

    def strings(self, side: Side, column: str) -> Table:
        return self.texts.column(self.ops(side, column), self.outline(side).string)

    def phases(self) -> Table:
        return self.texts.column(self.either(lambda s: self.ops(s, "phase")), PHASES.__getitem__)

    def partner(self, side: Side, row: int) -> int | None:
        index = int(self.indices[other(side)][row])
        return None if index == NONE else index

    def _figures(self, outcome: Outcome) -> dict[str, Table]:
        table = np.full((len(self), len(FIGURES)), math.nan)
        candidates = self.indices["candidate"]
        row_of = np.full(candidates.max(initial=0) + 1, NONE)
        row_of[candidates[candidates >= 0]] = np.flatnonzero(candidates >= 0)
        figures = dict(zip(FIGURES, table.T, strict=True))
        figures["relative_l2"][np.array(outcome.alignment.state) == _state(outcome, IDENTICAL)] = 0
        rows, errors, budgets = np.array(outcome.alignment.ratings).reshape(-1, 3).T
        figures["own_error"][rows.astype(int)] = errors
        figures["budget"][rows.astype(int)] = budgets
        for difference in outcome.differences:
            listed = (
                getattr(difference if n in _ERRORS else difference.metrics, n) for n in FIGURES
            )
            table[row_of[difference.candidate_index]] = tuple(listed)
        for estimate in outcome.estimates or ():
            figures["relative_l2"][row_of[estimate.candidate_index]] = estimate.relative_l2
        return figures

    def _statuses(self, outcome: Outcome) -> Table:
        states, names = np.array(outcome.alignment.state, np.int32), list(outcome.alignment.states)
        is_alone = len(self.sides) == 1
        words = {UNJUDGED: "not counted", IDENTICAL: IDENTICAL}
        words[COMPARED] = "checked" if is_alone else COMPARED

        def spell(state: int) -> str:
            return words.get(names[state], f"not compared: {names[state]}")

        status = self.texts.column(states, spell)
        is_compared = states == _state(outcome, COMPARED)
        status[is_compared & (self.figures["relative_l2"] >= 0)] = self.texts.add("differs")
        if not is_alone:
            is_unpaired = np.minimum(*self.indices.values()) < 0
            status[is_compared & is_unpaired] = self.texts.add("unpaired")
        # Such a row holds what eager gives inside a compiled graph, and not what the graph gave.
        is_twin = np.logical_or.reduce([self._is_twin(side) for side in self.sides])
        known = list(self.texts.numbers)
        status[is_twin] = self.texts.column(status[is_twin], lambda at: _of_twin(known[at]))
        return status

    def _is_twin(self, side: Side) -> Table:
        is_twin: Table = self.ops(side, "kind") != KINDS.index("compiled")
        return is_twin & (self.ops(side, "parent") >= 0)

    def _place(self, findings: Sequence[Finding]) -> list[int]:
        """A view has no row until a finding names it."""
        for finding in findings:
            indices = self.indices[finding.side]
            if finding.index not in indices:
                at = np.flatnonzero((indices >= 0) & (indices < finding.index)).max(initial=-1) + 1
                for side in SIDES:
                    index = finding.index if side == finding.side else NONE
                    self.indices[side] = np.insert(self.indices[side], at, index)
                self.status = np.insert(self.status, at, 0)
                self.figures = {n: np.insert(f, at, math.nan) for n, f in self.figures.items()}
        return [int(np.argmax(self.indices[f.side] == f.index)) for f in findings]

    def _mark(self, finding: Finding, row: int) -> None:
        self.status[row], self.cause[row] = self.texts.add("finding"), self.texts.add(finding.cause)
        if not self.figures["relative_l2"][row] > 0:  # a compiled op's row holds its eager twin
            for name in _METRICS:
                self.figures[name][row] = getattr(finding.metrics, name, None)


def _of_twin(status: str) -> str:
    return status if status.startswith("not ") else f"twin: {status}"


def _state(outcome: Outcome, name: str) -> int:
    return outcome.alignment.states[name]


def tensor_text(outline: Outline, layout: int) -> str:
    """Like `float32[2, 3]`."""
    data: Any = outline.data(layout)
    return f"{data.get('dtype')}{data.get('shape')}" if isinstance(data, dict) else "?"


def findings_of(part: Part, findings: Sequence[Finding]) -> list[Finding]:
    """A rank that is held against a single process has only its own trace."""
    return [f for f in findings if part.rank in (None, f.rank) and f.side in part.paths]
