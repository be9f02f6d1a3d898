"""Two aligned ops, and how their outputs compare."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from opdiff._evidence.distances import (
    IDENTICAL,
    Distance,
    distance,
    estimate_details,
    is_close,
    is_measurable,
)
from opdiff._evidence.metrics import Tolerance, measure, same_bytes
from opdiff._findings import SIDES, Metrics, Side
from opdiff._findings.figures import as_metrics
from opdiff._graph.graph import UNINITIALISED
from opdiff._match.align import Row
from opdiff._match.gapped import written_parts
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact
from opdiff._trace import Op, Trace, Value
from opdiff._trace.schema import ONLY_STATISTICS

ValuePair = tuple[Value, Value]


def ops_in(row: Row, *traces: Trace) -> dict[Side, Op]:
    indices = zip(SIDES, traces, row, strict=False)
    return {side: trace[index] for side, trace, index in indices if index is not None}


@dataclass(frozen=True, eq=False)
class Pair:
    """`factors` holds the ratio of the sides' loss scales, where that may lie between them.

    `figures` is a row of `FIGURES`, if the first of its `outputs` has been measured already.
    """

    reference: Op
    candidate: Op
    same_code: bool
    tolerance: Tolerance
    factors: tuple[float, ...] = (1.0,)
    figures: Any = None

    @property
    def ops(self) -> tuple[Op, Op]:
        return self.reference, self.candidate

    @property
    def sides(self) -> list[tuple[Side, Op]]:
        return [("reference", self.reference), ("candidate", self.candidate)]

    @property
    def is_cast(self) -> bool:
        """Or a copy into new memory."""
        return traits.role(self.candidate) == "move" and not self.candidate.written

    @property
    def has_other_shapes(self) -> bool:
        return bool(self.other_shape) or any(a.shape != b.shape for a, b in self.inputs)

    @functools.cached_property
    def all_outputs(self) -> list[ValuePair]:
        left, right = map(traits.output_places, self.ops)
        return [
            (self.reference.output_values[left[place]], self.candidate.output_values[position])
            for place, position in right.items()
            if place in left
        ]

    @functools.cached_property
    def outputs(self) -> list[ValuePair]:
        """Those that can be compared."""
        return [
            (a, b)
            for a, b in self.all_outputs
            if a.shape == b.shape
            and all(is_measurable(v) and v.state == "initialised" for v in (a, b))
        ]

    @property
    def overwritten(self) -> list[ValuePair]:
        """The tensors that it writes to, where the rest of their storage stays as it was."""
        targets = [
            {op.output_values[after]: op.input_values[at] for at, after in op.written.items()}
            for op in self.ops
        ]
        return [
            (targets[0].get(a, a), targets[1].get(b, b))
            for a, b in self.all_outputs
            if (a in targets[0] and not a.fills_storage)
            or (b in targets[1] and not b.fills_storage)
        ]

    @functools.cached_property
    def inputs(self) -> list[ValuePair]:
        """Matched by argument name. Ops that name theirs differently are matched by position."""
        left, right = map(traits.read_inputs, self.ops)
        if (
            len(left) == len(right)
            and self.reference.name != self.candidate.name
            and not left.keys() & right.keys()
        ):
            return list(zip(left.values(), right.values(), strict=True))
        return [(left[place], value) for place, value in right.items() if place in left]

    @property
    def has_unmatched_inputs(self) -> bool:
        return any(len(traits.read_inputs(op)) != len(self.inputs) for op in self.ops)

    @functools.cached_property
    def other_shape(self) -> ValuePair | None:
        """Beyond the first output, devices are free to shape statistics as they like."""
        is_list = len(self.candidate.written) > 1 or "_foreach_" in self.candidate.name
        return next(
            ((a, b) for a, b in self.all_outputs[: None if is_list else 1] if a.shape != b.shape),
            None,
        )

    @functools.cached_property
    def skipped(self) -> str | None:
        """Why the outputs cannot be compared."""
        if self.reference.raised or self.candidate.raised:
            return "raised an error"
        if self.other_shape or any(apart for _, apart, _ in self._measured):
            return None
        values = [value for pair in self.all_outputs for value in pair]
        if any(value.state != "initialised" for value in values):
            return UNINITIALISED
        reason = next(filter(None, (value.skipped for value in values)), "scratch output")
        return "no elements or statistics" if reason == ONLY_STATISTICS else reason

    @functools.cached_property
    def _measured(self) -> list[tuple[ValuePair, Distance | None, Metrics | None]]:
        return [(values, *self._measure(*values)) for values in (*self.outputs, *self.parts)]

    @functools.cached_property
    def parts(self) -> list[ValuePair]:
        """Of outputs with gaps. Replay answers for those of torch's own ops."""
        return [
            part
            for a, b in (self.all_outputs if traits.is_foreign(self.candidate) else ())
            if a.shape == b.shape and not a.state == b.state == "initialised"
            for part in written_parts(a, b)
        ]

    def _measure(self, a: Value, b: Value) -> tuple[Distance | None, Metrics | None]:
        if a.skipped or b.skipped or not a.numel or same_bytes(a, b):
            return distance(a, b, self.factors), None
        if self.figures is not None and [(a, b)] == self.outputs[:1]:
            metrics = as_metrics(self.figures, a.shape)
        else:
            metrics = measure(a.peek(), b.peek(), self.tolerance)
        if not metrics.max_abs_error:
            return IDENTICAL, None
        is_scaled = len(self.factors) > 1
        return distance(a, b, self.factors) if is_scaled else Distance(metrics.relative_l2), metrics

    @functools.cached_property
    def distances(self) -> list[tuple[ValuePair, Distance]]:
        """Of the outputs that are not known to be identical."""
        return [(v, apart) for v, apart, _ in self._measured if apart and not apart.is_identical]

    @property
    def differing(self) -> list[tuple[ValuePair, Metrics]]:
        """Those of them that are stored, and so have elements to point at."""
        return [(values, metrics) for values, _, metrics in self._measured if metrics]

    @property
    def worst(self) -> tuple[ValuePair, Distance] | None:
        return max(self.distances, key=lambda entry: entry[1].relative, default=None)

    @property
    def estimate(self) -> dict[str, Any]:
        """For a finding's details, where the distance is not exact."""
        return estimate_details(self.worst[1]) if self.worst else {}

    @property
    def outside(self) -> tuple[ValuePair, Distance] | None:
        """The first output that is past the tolerance."""
        for values, apart, metrics in self._measured:
            if apart and (
                metrics.share_off if metrics else not is_close(values, apart, self.tolerance)
            ):
                return values, apart
        return None

    @property
    def draws(self) -> bool:
        return self.reference.rng is not None or self.candidate.rng is not None

    @property
    def is_identical(self) -> bool:
        return not (self.distances or self.other_shape or self.skipped)

    @functools.cached_property
    def metrics(self) -> Metrics | None:
        """Of the output that is furthest off."""
        every = (metrics for _, metrics in self.differing)
        return max(every, key=lambda m: (m.share_off > 0, m.relative_l2), default=None)

    @functools.cached_property
    def gap(self) -> float:
        """The largest relative distance between floating outputs."""
        floats = (apart.relative for (a, _), apart in self.distances if is_inexact(a.dtype))
        return math.inf if self.other_shape else max(floats, default=0.0)

    @property
    def chose_differently(self) -> bool:
        choices = (apart for (a, _), apart in self.distances if not is_inexact(a.dtype))
        return any(apart.relative or not apart.statistic for apart in choices)


def is_same_op(pair: Pair, is_rerouted: bool) -> bool:
    """But for the values of its arguments."""
    reference, candidate = pair.ops
    if pair.has_unmatched_inputs or (pair.has_other_shapes and not is_rerouted):
        return False
    if any(is_inexact(a.dtype) != is_inexact(b.dtype) for a, b in pair.all_outputs[:1]):
        return False
    if (reference.name, reference.overload) == (candidate.name, candidate.overload):
        return (
            traits.scalar_arguments(reference).keys() == traits.scalar_arguments(candidate).keys()
        )
    left, right = (traits.scalar_arguments(traits.with_common_names(op)) for op in pair.ops)
    return left.keys() == right.keys()
