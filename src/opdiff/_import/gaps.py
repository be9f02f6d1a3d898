"""How far apart two dumped tensors are: by their elements, or else by their statistics."""

import math
from dataclasses import dataclass

import torch

from opdiff._import.calls import Statistics
from opdiff._import.writing import STATISTICS
from opdiff._judge.metrics import Tolerance, finite_norm, outside, value_gap
from opdiff._judge.wording import distinguished
from opdiff._ops.numbers import as_float64, is_inexact, unit
from opdiff._trace import Op, Value

_NOTHING = Statistics(None, None, None, None)
_MASKED = -3e4
_WORDS = dict(zip(Statistics._fields, ("maximum", "minimum", "mean", "norm"), strict=True))


@dataclass(frozen=True, slots=True)
class Gap:
    """`relative` is the L2 distance, or the most that a statistic moved against its scale."""

    values: tuple[Value, Value]
    relative: float
    size: float  # about the L2 norm
    statistics: tuple[Statistics, Statistics] | None = None
    worst: str = ""

    @property
    def is_choice(self) -> bool:
        """Integers and booleans, which the least noise in a float may flip."""
        return not is_inexact(self.values[1].dtype)

    def describe(self) -> str:
        """Of the statistic that moved most. Empty where elements were compared."""
        if not (self.statistics and self.worst):
            return ""
        reference, candidate = (getattr(side, self.worst) for side in self.statistics)
        has, wanted = distinguished(candidate, reference)
        return f"Its {_WORDS[self.worst]} is {has} on the candidate and {wanted} on the reference."

    def is_outside(self, tolerance: Tolerance) -> bool:
        limits = tolerance.resolved(*(value.dtype for value in self.values))
        if self.statistics is None:
            return bool(outside(self.values[0].peek(), self.values[1].peek(), *limits).any())
        known = [pair for pair in zip(*self.statistics, strict=True) if None not in pair]
        reference, candidate = torch.tensor(known, dtype=torch.float64).unbind(1)
        return bool(outside(reference, candidate, *limits).any())


def measure_gap(ops: tuple[Op, Op], values: tuple[Value, Value]) -> Gap | None:
    """None where there is nothing to compare."""
    left, right = values
    if left.shape != right.shape or not left.numel:
        return None
    if not (left.skipped or right.skipped):
        return Gap(values, value_gap(left, right), finite_norm(left))
    a, b = _statistics(ops[0], left), _statistics(ops[1], right)
    if not (moves := _moves(a, b, left.numel, max(unit(left.dtype), unit(right.dtype)))):
        return None
    worst = max(moves, key=moves.__getitem__)
    size = next((abs(x) for x in (a.norm, a.max, a.min) if x and math.isfinite(x)), 0.0)
    return Gap(values, moves[worst], size, (a, b), worst)


def _statistics(op: Op, value: Value) -> Statistics:
    if value.skipped:
        position = (*op.input_values, *op.output_values).index(value)
        match op.arguments.get(STATISTICS):
            case list(rows) if position < len(rows) and isinstance(row := rows[position], list):
                numbers = [x if isinstance(x, float) else None for x in row]
                return Statistics(*numbers) if len(numbers) == 4 else _NOTHING
        return _NOTHING
    x = as_float64(value.peek())
    x = x.abs() if x.is_complex() else x
    return Statistics(*(float(each) for each in (x.max(), x.min(), x.mean(), x.norm())))


def _moves(a: Statistics, b: Statistics, count: int, rounding: float) -> dict[str, float]:
    """How far each statistic moved, beyond the error of computing it."""
    both = {
        name: (x, y)
        for name, x, y in zip(Statistics._fields, a, b, strict=True)
        if x is not None and y is not None
    }
    if "min" in both and max(both["min"]) < _MASKED:  # a mask, which each dtype writes its own way
        both = {name: both[name] for name in ("max",) if name in both and max(both[name]) > _MASKED}
    extremes = [abs(x) for name in ("max", "min") for x in both.get(name, ()) if math.isfinite(x)]
    largest = max(extremes, default=0.0)
    norm = max((x for x in both.get("norm", ()) if math.isfinite(x)), default=0.0)
    # msProbe sums in the tensor's dtype, where a long sum drifts and a float16 one overflows.
    summing = 2 * rounding + min(rounding, 2**-24) * (math.sqrt(count) + count / 64)
    scales = {"mean": norm / math.sqrt(count) or largest, "norm": norm}
    moves = {}
    for name, (x, y) in both.items():
        if x == y or (math.isnan(x) and math.isnan(y)):
            moves[name] = 0.0
        elif math.isfinite(x) and math.isfinite(y):
            move = abs(x - y) / max(scales.get(name, largest), abs(x), abs(y))
            moves[name] = max(move - summing, 0.0) if name in scales else move
        elif name not in scales:
            moves[name] = math.inf
    return moves
