"""Each op's own error: a pure pass over one trace."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opdiff._check.accelerating import accelerator, replaying_on
from opdiff._check.batching import clear_together
from opdiff._check.modes import review
from opdiff._check.rating import judge_op
from opdiff._check.replay import CannotReplay, ReplayFailed
from opdiff._check.scoring import Judgement
from opdiff._evidence.metrics import is_all_finite
from opdiff._findings import Side
from opdiff._graph.graph import UNINITIALISED, Graph, garbage_read_by
from opdiff._ops import traits
from opdiff._ops.growth import MISFIT
from opdiff._trace import Op
from opdiff._trace.schema import Table


@dataclass(frozen=True, slots=True)
class Check:
    """What replay says of one op on one side: a judgement, or why there is none.

    `notes` names a mode of the device, such as TF32, that bears on the judgement.
    """

    side: Side
    op: Op
    judgement: Judgement | None
    obstacle: str = ""
    notes: tuple[str, ...] = ()
    has_failed: bool = False

    @property
    def is_wrong(self) -> bool:
        return self.judgement is not None and self.judgement.is_wrong

    @property
    def score(self) -> float:
        return self.judgement.score if self.judgement else 0.0


def check_kernel(side: Side, op: Op, environment: Mapping[str, Any] | None = None) -> Check:
    """Given the environment that the op ran in, its device's modes are no fault."""
    try:
        judgement, note = judge_op(op), ""
        if judgement.is_wrong and _has_gaps(op):
            return Check(side, op, None, "a partly written tensor")
        if judgement.is_wrong and environment is not None:
            judgement, note = review(op, judgement, environment)
        return Check(side, op, judgement, notes=(note,) if note else ())
    except CannotReplay as reason:
        has_failed = isinstance(reason, ReplayFailed) or str(reason) == MISFIT
        return Check(side, op, None, str(reason), has_failed=has_failed)


def _has_gaps(op: Op) -> bool:
    """They are stored as zeros, yet may be elements that were written with the bytes they held."""
    values = *traits.read_inputs(op).values(), *op.output_values
    return traits.is_foreign(op) and any(value.state != "initialised" for value in values)


def has_non_finite_input(op: Op) -> bool:
    inputs = traits.read_inputs(op).values()
    return not all(is_all_finite(value) for value in inputs if not value.skipped)


class Checked(NamedTuple):
    """Of some ops. `figures` has their scores and errors as two rows, with NaN for not known.

    `remarks` holds, for each op that has any, its index, name, obstacle, notes and if it failed.
    """

    figures: Table
    remarks: list[tuple[int, str, str, tuple[str, ...], bool]]


class Checks:
    """What came of checking some of a trace's ops, as columns. NaN stands for not known."""

    def __init__(self, count: int) -> None:
        self.scores, self.errors, self.budgets = np.full((3, count), math.nan)
        self.obstacles: dict[str, int] = {"": 0}
        self.notes: dict[str, None] = {}
        self.failures: dict[str, str] = {}  # by op name
        self._obstacles = np.zeros(count, np.int32)

    def add(self, indices: Table, figures: Table, remarks: Iterable[Any]) -> None:
        self.scores[indices], self.errors[indices] = scores, errors = figures
        # The error at which the op would be blamed, if its errors kept their pattern.
        has_budget = (errors > 0) & (scores > 0) & (scores < math.inf)
        self.budgets[indices[has_budget]] = errors[has_budget] / scores[has_budget]
        for index, name, obstacle, notes, has_failed in remarks:
            self.notes |= dict.fromkeys(notes)
            reason, has_raised, _ = obstacle.partition(":")
            reason = f"{reason} in {name}" if has_raised else reason
            self._obstacles[index] = self.obstacles.setdefault(reason, len(self.obstacles))
            if has_failed:
                self.failures.setdefault(name, obstacle)

    def obstacle(self, index: int) -> str:
        return list(self.obstacles)[int(self._obstacles[index])]

    def is_replayed(self, index: int) -> bool:
        return not math.isnan(self.scores[index])

    def is_wrong(self, index: int) -> bool:
        return bool(self.scores[index] > 1)


def check_ops(graph: Graph, indices: Table, check: Callable[[Op], Check] | None = None) -> Checked:
    """Ops of one form. By default each is judged as it was recorded."""
    trace, remarks = graph.trace, []
    figures = np.full((2, len(indices)), math.nan) if check else clear_together(trace, indices)
    for at in np.flatnonzero(np.isnan(figures[0])).tolist():
        if garbage_read_by(op := trace[int(indices[at])]):
            found = Check(graph.side, op, None, UNINITIALISED)
        else:
            found = check(op) if check else _confirmed(graph, op)
        if found.judgement:
            figures[:, at] = found.judgement.score, found.judgement.error
        if found.obstacle or found.notes:
            remarks.append((op.index, op.name, found.obstacle, found.notes, found.has_failed))
    return Checked(figures, remarks)


def _confirmed(graph: Graph, op: Op) -> Check:
    """An accelerator may clear an op. All else is for the CPU to say."""
    found = check_kernel(graph.side, op, graph.environment)
    if accelerator() and (found.is_wrong or found.notes):
        with replaying_on(None):
            return check_kernel(graph.side, op, graph.environment)
    return found
