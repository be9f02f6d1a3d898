"""Pairs what the two runs end with: named results, and tensors that nothing else uses."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from opdiff._align.likeness import best_assignment, distances
from opdiff._findings import SIDES, Side
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.metrics import gap, norm, value_gap
from opdiff._judge.pairs import ValuePair
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64
from opdiff._trace import Op, Result, Trace, Value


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


def _step_of(trace: Trace, result: Result) -> int:
    return trace[max(result.after - 1, 0)].step


def loss_scales(trace: Trace) -> dict[int, float]:
    """`GradScaler`'s factor in each step."""
    scaling = (op for op in trace if op.phase == "forward" and traits.is_loss_scaling(op))
    return {
        op.step: float(op.input_values[1].peek())
        for op in scaling
        if len(op.input_values) == 2
        and op.input_values[1].numel == 1
        and not op.input_values[1].skipped
    }


def named_results(reference: Trace, candidate: Trace) -> list[ResultPair]:
    """Results of one name, where both sides have equally many of it."""
    groups: defaultdict[Hashable, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    same_steps = reference.steps == candidate.steps
    for side, trace in enumerate((reference, candidate)):
        for result in trace.results:
            if (
                not result.value.skipped
                and result.value.numel
                and result.value.state == "initialised"
            ):
                is_gradient = result.name.startswith("gradient")
                root = result.value.shape if is_gradient else result.root
                groups[result.name, root, same_steps and _step_of(trace, result)][side].append(
                    result
                )
    scales = [loss_scales(trace) for trace in (reference, candidate)] if groups else []
    pairs = []
    for left, right in groups.values():
        if len(left) != len(right):
            continue
        matches = list(zip(left, right, strict=True))
        if len(left) > 1 and _order_may_differ(left, right):
            cost = distances([r.value for r in left], [r.value for r in right])
            matches = [(left[r], right[c]) for r, c in best_assignment(cost)]
        for a, b in matches:
            steps = _step_of(reference, a), _step_of(candidate, b)
            pair = ResultPair(b.name, "output", steps[1], (a.value, b.value))
            if b.name.startswith("gradient"):
                factors = scales[0].get(steps[0]) or 1.0, scales[1].get(steps[1]) or 1.0
                pair = ResultPair(b.name, "gradient", steps[1], pair.values, factors)
            pairs.append((b.after, pair))
    return _without_repeats([pair for _, pair in sorted(pairs, key=lambda entry: entry[0])])


def _order_may_differ(left: list[Result], right: list[Result]) -> bool:
    is_unnamed = left[0].name == "gradient of a leaf tensor"
    threaded = len({result.thread for result in left + right}) > 1
    return (is_unnamed or threaded) and len(left) <= 1000


def _without_repeats(pairs: list[ResultPair]) -> list[ResultPair]:
    """A model's output is often the run's result as well."""
    return list({tuple(v.serial for v in pair.values): pair for pair in reversed(pairs)}.values())[
        ::-1
    ]


class LooseEnds:
    """What unpaired ops wrote and nothing used, in each stretch between two pairs."""

    def __init__(self, flows: dict[Side, Dataflow]) -> None:
        self._flows = flows
        self._stretch = 0
        self._ops: list[tuple[int, Side, Op]] = []
        self._size = functools.cache(
            lambda value: norm(as_float64(value.peek()).nan_to_num(0, 0, 0))
        )

    def add(self, side: Side, op: Op) -> None:
        self._ops.append((self._stretch, side, op))

    def next_stretch(self) -> None:
        self._stretch += 1

    def by_stretch(self, named: set[tuple[Side, int]]) -> list[dict[Side, list[Value]]]:
        """Only where both sides have some: what one side alone adds, such as logging, is no fault."""
        sides = Counter(stretch for stretch, _ in {(s, side) for s, side, _ in self._ops})
        ends: defaultdict[int, dict[Side, list[Value]]] = defaultdict(
            lambda: {s: [] for s in SIDES}
        )
        for stretch, side, op in self._ops:
            flow = self._flows[side]
            if sides[stretch] == 2 and (side, op.index) not in named:
                first = (
                    p.output_values[0] for p in flow.parts(op.index) if p.outputs and flow.is_end(p)
                )
                ends[stretch][side] += (
                    value for value in first if value.numel and not value.skipped
                )
        return [found for found in ends.values() if all(found.values())]

    def likeliest_twins(self, side: Side, value: Value, twin_side: Side) -> list[Value]:
        """The other side's unpaired outputs that could be the same tensor, likeliest first."""
        writer = self._flows[side].writer(value)
        same_steps = len({flow.trace.steps for flow in self._flows.values()}) == 1
        rivals = [
            output
            for output in self._outputs[twin_side].get(value.numel, [])
            if not (same_steps and writer)
            or self._flows[twin_side].trace[output.writer or 0].step == writer.step
        ]
        if value.label and (same_name := [rival for rival in rivals if rival.label == value.label]):
            return same_name[-1:]
        if len(rivals) > 3:
            nearest = distances([value], rivals)[0].argsort()[:2]
            similar_size = min(rivals, key=lambda rival: abs(self._size(rival) - self._size(value)))
            return [*(rivals[at] for at in nearest), similar_size]
        return sorted(rivals, key=lambda rival: value_gap(rival, value))

    @functools.cached_property
    def _outputs(self) -> dict[Side, dict[int, list[Value]]]:
        outputs: dict[Side, dict[int, list[Value]]] = {side: {} for side in SIDES}
        for _, side, op in self._ops:
            for position in traits.result_outputs(op):
                if not (value := op.output_values[position]).skipped:
                    outputs[side].setdefault(value.numel, []).append(value)
        return outputs


def gap_in_any_order(left: Value, right: Value) -> float:
    """For tensors that hold the same numbers in another layout, such as a transposed weight."""
    a, b = (as_float64(value.peek()).flatten() for value in (left, right))
    return math.inf if a.is_complex() or b.is_complex() else gap(a.sort().values, b.sort().values)
