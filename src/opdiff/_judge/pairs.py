"""Two aligned ops, and how their outputs compare."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from opdiff._align import Row
from opdiff._findings import SIDES, Difference, Metrics, Side
from opdiff._judge.metrics import Tolerance, measure, same_bytes
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Trace, Value

ValuePair = tuple[Value, Value]


class Errors(NamedTuple):
    """The fields of these names in a `Difference`."""

    own_error: float | None = None
    inherited_error: float | None = None
    budget: float | None = None


UNKNOWN_ERRORS = Errors()


def coarsest_unit(*ops: Op) -> float:
    values = (value for op in ops for value in (*op.input_values, *op.output_values))
    return max((unit(value.dtype) for value in values), default=0.0)


def ops_in(row: Row, *traces: Trace) -> dict[Side, Op]:
    indices = zip(SIDES, traces, row, strict=False)
    return {side: trace[index] for side, trace, index in indices if index is not None}


@dataclass(frozen=True, eq=False)
class Pair:
    reference: Op
    candidate: Op
    same_code: bool
    tolerance: Tolerance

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
    def writes_elsewhere(self) -> bool:
        """Whether the sides write to different parts of a tensor, such as rows of a cache."""
        return any(a.offset != b.offset and not a.fills_storage for a, b in self.all_outputs)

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
        """Those that can be compared element by element."""
        return [
            (a, b)
            for a, b in self.all_outputs
            if a.shape == b.shape and not (a.skipped or b.skipped)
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

    @property
    def skipped(self) -> str | None:
        """Why the outputs cannot be compared."""
        if self.reference.raised or self.candidate.raised:
            return "raised an error"
        if self.outputs or self.other_shape:
            return None
        reasons = (value.skipped for pair in self.all_outputs for value in pair)
        return next(filter(None, reasons), "scratch output")

    @functools.cached_property
    def differing(self) -> list[tuple[ValuePair, Metrics]]:
        measured = (
            ((a, b), measure(a.peek(), b.peek(), self.tolerance))
            for a, b in self.outputs
            if a.numel and not same_bytes(a, b)
        )
        return [(values, metrics) for values, metrics in measured if metrics.max_abs_error]

    @property
    def is_identical(self) -> bool:
        return not (self.differing or self.other_shape)

    @functools.cached_property
    def metrics(self) -> Metrics | None:
        """Of the output that is furthest off."""
        every = (metrics for _, metrics in self.differing)
        return max(every, key=lambda m: (m.share_off > 0, m.relative_l2), default=None)

    @functools.cached_property
    def gap(self) -> float:
        """The largest relative distance between floating outputs."""
        floats = (m.relative_l2 for (a, _), m in self.differing if is_inexact(a.dtype))
        return math.inf if self.other_shape else max(floats, default=0.0)

    @property
    def chose_differently(self) -> bool:
        return any(not is_inexact(a.dtype) for (a, _), _ in self.differing)

    def difference(self, errors: Errors = UNKNOWN_ERRORS) -> Difference | None:
        if self.metrics is None:
            return None
        op = self.candidate
        where = self.reference.index, op.index, op.phase, op.step, op.module, op.source
        return Difference(op.name, *where, self.metrics, *errors)
