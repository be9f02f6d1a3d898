"""Scores an output's error against its budget. Above 1 is wrong."""

import math
from dataclasses import dataclass
from itertools import repeat
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._judge.budget import is_wide, output_unit, score_rounding
from opdiff._judge.metrics import CHUNK, chunks, norm, relative
from opdiff._judge.replay import (
    Part,
)
from opdiff._ops import traits
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact
from opdiff._trace import Op


class _Limits(NamedTuple):
    """Of error over budget: its systematic part, its typical size, and the worst element."""

    bias: float
    rms: float
    peak: float


_WIDE_LIMITS = _Limits(2, 3, 32)
_NARROW_LIMITS = _Limits(2, 1.5, 12)  # 16-bit kernels mostly compute in float32 and round once
_CHANCE = 3  # standard errors


@dataclass(frozen=True, slots=True)
class Judgement:
    """The worst of an op's outputs. `allowed` is the error that rounding explains at `element`.

    `error` is the output's distance from float64, in relative L2.
    """

    score: float
    part: Part | None = None
    position: int = 0
    exact: Tensor | None = None
    element: tuple[int, ...] = ()
    allowed: float = 0.0
    broken_identity: str = ""  # for a factorisation, which has no one exact result
    error: float | None = None

    @property
    def is_wrong(self) -> bool:
        return self.score > 1

    @property
    def budget(self) -> float | None:
        """The `error` at which the op would be blamed, if its errors kept their pattern."""
        return self.error / self.score if self.error and 0 < self.score < math.inf else None


class _Sums(NamedTuple):
    """Of `ratio`, error over budget, and `own`, one rounding of the value over budget."""

    own_squares: float = 0.0
    ratio_squares: float = 0.0
    product: complex = 0.0
    nonzero: int = 0


def excess(
    part: Part, position: int, got: Tensor, want: Tensor, spread: Tensor | float
) -> Judgement:
    if not is_inexact(got.dtype):
        error = (as_float64(got) - as_float64(want)).abs()
        wrong = (as_comparable(got) != as_comparable(want)) & (error >= 4 * spread)
        score = math.inf if wrong.any() else 0.0
        return Judgement(score, part, position, want, index_of_largest(error * wrong))
    rounding = output_unit(part, position)
    spreads = spread.reshape(-1).split(CHUNK) if isinstance(spread, Tensor) else repeat(spread)
    sums, peak, apart, length = _Sums(), 0.0, 0.0, 0.0
    for (got_chunk, want_chunk), spread_chunk in zip(chunks(got, want), spreads, strict=False):
        ratio, own, budget = _over_budget(part.op, got_chunk, want_chunk, spread_chunk, rounding)
        if (peak := max(peak, float(ratio.abs().max()))) == math.inf:
            apart = math.inf
            break
        apart = math.hypot(apart, norm(ratio * budget))
        length = math.hypot(length, norm(own * budget) / rounding)
        found = norm(own) ** 2, min(norm(ratio), 1e100) ** 2, torch.vdot(own, ratio).item()
        sums = _Sums(*map(add, sums, (*found, int(own.logical_or(ratio).count_nonzero()))))
    limits = _WIDE_LIMITS if is_wide(part) else _NARROW_LIMITS
    # The slope of error on value, and its typical size. Both are damped where elements are few.
    weight = max(sums.own_squares + math.sqrt(sums.own_squares), 1e-300)
    rms = math.sqrt(sums.ratio_squares) / (math.sqrt(sums.nonzero) + 2)
    unbiased = max(rms / limits.rms, peak / limits.peak)
    distance = relative(apart, length)
    if (score := max(abs(sums.product) / weight / limits.bias, unbiased)) <= 1:
        return Judgement(score, error=distance)
    ratio, own, budget = _over_budget(part.op, got, want, spread, rounding)
    if score > unbiased and not traits.is_pointwise(part.op):
        chance = _CHANCE * _slope_scatter(ratio, own)
        bias = limits.bias + score_rounding(part.op) / rounding / 8
        score = max(abs(sums.product) / (weight * bias + chance), unbiased)
    size = ratio.abs()
    by_peak = score == peak / limits.peak
    element = index_of_largest(size if by_peak else size * budget * (size > min(peak / 2, 1)))
    return Judgement(score, part, position, want, element, float(budget[element]), error=distance)


def _slope_scatter(ratio: Tensor, own: Tensor) -> float:
    """The standard error of the slope's sum, where a whole row or head may share one error."""
    products, squares = (own.conj() * ratio).real, own.abs().square()
    residuals = products - squares * (products.sum() / squares.sum())
    scatter = 0.0
    while residuals.dim() > 1 and (residuals := residuals.sum(-1)).numel() > 2:
        scatter = max(scatter, norm(residuals))
    return scatter


def _over_budget(
    op: Op, got: Tensor, want: Tensor, spread: Tensor | float, rounding: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The error and one rounding of the value, both over the budget; then the budget."""
    error = as_float64(got) - want
    if not error.sum().isfinite():
        error = _error_beside_non_finite(op, got, want, error)
        want = want.nan_to_num(0, 0, 0).masked_fill(~as_float64(got).isfinite(), 0)
    info = torch.finfo(got.dtype)
    # float16 has subnormals in earnest; the wider types may be flushed.
    underflow = info.tiny * (info.eps if info.tiny > 1e-10 else 1)
    own = want * rounding
    budget = own.abs().add_(spread).add_(underflow)
    return error.div_(budget).nan_to_num_(math.inf, math.inf, -math.inf), own.div_(budget), budget


def _error_beside_non_finite(op: Op, got: Tensor, want: Tensor, error: Tensor) -> Tensor:
    """An honest overflow is no error. A NaN or infinity on one side alone is an infinite one."""
    largest = torch.finfo(got.dtype).max
    rounded, got = as_float64(want.to(got.dtype)), as_float64(got)
    right = (got == rounded) | (got.isnan() & rounded.isnan())
    if not traits.is_pointwise(op) or got.is_complex():  # which kind depends on the order of a sum
        right |= ~got.isfinite() & ~rounded.isfinite()
    if not got.is_complex():
        right |= got.isinf() & (want * got.sign() > 0.98 * largest)
    return error.masked_fill(right, 0).masked_fill(~right & ~error.isfinite(), math.inf)


def index_of_largest(tensor: Tensor) -> tuple[int, ...]:
    position = int(tensor.nan_to_num(math.inf, math.inf).argmax())
    return tuple(int(index) for index in np.unravel_index(position, tensor.shape))
