"""How far apart two tensors are by the four statistics that a dump holds of each."""

import math

import torch
from torch import Tensor

from opdiff._findings.wording import distinguished
from opdiff._ops.numbers import as_float64, unit
from opdiff._trace import Value
from opdiff._trace.model import Statistics

_MASKED = -3e4
_WORDS = dict(zip(Statistics._fields, ("maximum", "minimum", "mean", "norm"), strict=True))


def statistics_of(value: Value) -> Statistics:
    if value.skipped:
        return value.statistics or Statistics(None, None, None, None)
    x = as_float64(value.peek())
    x = x.abs() if x.is_complex() else x
    return Statistics(*(float(each) for each in (x.max(), x.min(), x.mean(), x.norm())))


def length_of(value: Value) -> float:
    """About the L2 norm."""
    known = statistics_of(value)
    return next((abs(x) for x in (known.norm, known.max, known.min) if x and math.isfinite(x)), 0.0)


def largest_move(left: Value, right: Value) -> tuple[float, str] | None:
    """How far the statistic that moved most did so, against its scale, and that in words."""
    a, b = statistics_of(left), statistics_of(right)
    if not (moves := _moves(a, b, left.numel, max(unit(left.dtype), unit(right.dtype)))):
        return None
    worst = max(moves, key=moves.__getitem__)
    has, wanted = distinguished(getattr(b, worst), getattr(a, worst))
    return moves[worst], f"the {_WORDS[worst]} is {has} against the reference's {wanted}"


def side_by_side(left: Value, right: Value) -> tuple[Tensor, ...]:
    """The statistics that both have."""
    both = zip(statistics_of(left), statistics_of(right), strict=True)
    return torch.tensor([pair for pair in both if None not in pair], dtype=torch.float64).unbind(1)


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
