"""Pairs what the two runs end with: named results, and tensors that nothing else uses."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from opdiff._align.likeness import best_assignment, distances
from opdiff._judge.metrics import finite_norm, gap, value_gap
from opdiff._judge.pairs import ValuePair
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64
from opdiff._trace import Result, Trace
from opdiff._trace.model import UNNAMED_LEAF

_MOST_REORDERED = 1000


@dataclass(frozen=True, eq=False)
class ResultPair:
    """An "end" has no name: it may be the program's answer, or only a number for a log."""

    name: str
    kind: Literal["output", "gradient", "end"]
    step: int
    values: ValuePair
    loss_scales: tuple[float, float] = (1.0, 1.0)

    @functools.cached_property
    def gap(self) -> float:
        if self.loss_scales[0] == self.loss_scales[1]:
            return value_gap(*self.values)
        left, right = (
            as_float64(v.peek()) / s for v, s in zip(self.values, self.loss_scales, strict=True)
        )
        return gap(left, right) if left.shape == right.shape else math.inf

    @functools.cached_property
    def size(self) -> float:
        """The L2 norm of the reference's finite elements."""
        return finite_norm(self.values[0]) / self.loss_scales[0]


def _step_of(trace: Trace, result: Result) -> int:
    return trace.step_before(result.after)


def loss_scales(trace: Trace) -> dict[int, float]:
    """`GradScaler`'s factor in each step."""
    is_scaling = trace.columns.by_form(lambda form: traits.is_loss_scaling(trace[form]), bool)
    scaling = (trace[index] for index in is_scaling.nonzero()[0].tolist())
    return {
        op.step: float(op.input_values[1].peek())
        for op in scaling
        if op.phase == "forward"
        and len(op.input_values) == 2
        and op.input_values[1].numel == 1
        and not op.input_values[1].skipped
    }


def named_results(reference: Trace, candidate: Trace) -> list[ResultPair]:
    """Results of one name, where both sides have equally many of it."""
    groups: defaultdict[Hashable, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    same_steps = reference.steps == candidate.steps
    for side, trace in enumerate((reference, candidate)):
        for result in trace.results:
            value = result.value
            is_known = value.is_sketched or not value.skipped
            if value.numel and is_known and value.state == "initialised":
                root = value.shape if result.parameter else result.root
                step = _step_of(trace, result) if same_steps else None
                groups[result.name, root, step][side].append(result)
    scales = [loss_scales(trace) for trace in (reference, candidate)] if groups else []
    pairs = []
    for left, right in groups.values():
        if len(left) != len(right):
            continue
        for a, b in _matched(left, right):
            steps = _step_of(reference, a), _step_of(candidate, b)
            pair = ResultPair(b.name, "output", steps[1], (a.value, b.value))
            if b.parameter:
                factors = scales[0].get(steps[0]) or 1.0, scales[1].get(steps[1]) or 1.0
                pair = ResultPair(b.name, "gradient", steps[1], pair.values, factors)
            pairs.append((b.after, pair))
    return _without_repeats([pair for _, pair in sorted(pairs, key=lambda entry: entry[0])])


def _matched(left: list[Result], right: list[Result]) -> list[tuple[Result, Result]]:
    """In order, unless the values show that the sides made them in another."""
    if 1 < len(left) <= _MOST_REORDERED:
        cost = distances([r.value for r in left], [r.value for r in right])
        best = best_assignment(cost)
        is_unnamed = left[0].parameter == UNNAMED_LEAF
        if is_unnamed or cost.diagonal().max() > 0.5 > 4 * max(cost[match] for match in best):
            return [(left[r], right[c]) for r, c in best]
    return list(zip(left, right, strict=True))


def _without_repeats(pairs: list[ResultPair]) -> list[ResultPair]:
    """A model's output is often the run's result as well."""
    distinct: dict[tuple[int, int], ResultPair] = {}
    for pair in pairs:
        distinct.setdefault((pair.values[0].serial, pair.values[1].serial), pair)
    return list(distinct.values())
