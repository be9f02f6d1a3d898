"""Scores an output's error against its budget. Above 1 is wrong."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._check.budget import is_wide, score_rounding
from opdiff._check.slabs import Slab
from opdiff._evidence.chunking import Floats, as_float_rows, dot, row_dots, tallies
from opdiff._evidence.metrics import length, norm, relative
from opdiff._evidence.rounding import output_unit
from opdiff._graph.parts import Part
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
PLAINLY_RIGHT = 0.5  # a score that no closer look could take above 1
_CHANCE = 3  # standard errors


@dataclass(frozen=True, slots=True)
class Judgement:
    """The worst of an op's outputs. `allowed` is the error that rounding explains at `element`.

    `error` is the output's distance from float64, in relative L2. Where an op was too large to
    be replayed whole, these and `exact` are of its worst `slab`.
    """

    score: float
    part: Part | None = None
    position: int = 0
    exact: Tensor | None = None
    element: tuple[int, ...] = ()
    allowed: float = 0.0
    broken_identity: str = ""  # for a factorisation, which has no one exact result
    error: float | None = None
    slab: Slab | None = None

    @property
    def is_wrong(self) -> bool:
        return self.score > 1


class Sums(NamedTuple):
    """Of `ratio`, error over budget, and `own`, one rounding of the value over budget."""

    own_squares: float = 0.0
    ratio_squares: float = 0.0
    product: complex = 0.0
    nonzero: int = 0
    peak: float = 0.0
    apart: float = 0.0  # the length of the error
    length: float = 0.0  # and of the exact result

    @property
    def weight(self) -> float:
        """For the slope of error on value, which is damped where elements are few."""
        return max(self.own_squares + math.sqrt(self.own_squares), 1e-300)

    def unbiased(self, limits: _Limits) -> float:
        rms = math.sqrt(self.ratio_squares) / (math.sqrt(self.nonzero) + 2)
        return max(rms / limits.rms, self.peak / limits.peak)

    def judgement(self, part: Part) -> Judgement:
        limits = _limits(part)
        score = max(self.unbiased(limits), abs(self.product) / self.weight / limits.bias)
        return Judgement(score, error=relative(self.apart, self.length))


def total(pieces: Sequence[Sums]) -> Sums:
    if len(pieces) == 1:
        return pieces[0]
    own, ratio, product, nonzero, peak, apart, size = zip(Sums(), *pieces, strict=True)
    lengths = math.hypot(*apart), math.hypot(*size)
    return Sums(sum(own), sum(ratio), sum(product), sum(nonzero), max(peak), *lengths)


def _limits(part: Part) -> _Limits:
    return _WIDE_LIMITS if is_wide(part) else _NARROW_LIMITS


def sums_of(part: Part, position: int, got: Tensor, want: Tensor, spread: Tensor | float) -> Sums:
    rounding, underflow = output_unit(part, position), _underflow(got.dtype)

    def quickly(got: Floats, want: Floats, spread: Any = spread) -> Sums | None:
        error = got.astype(np.float64)
        error -= want
        apart, size = length(error), length(want)
        if not (apart or size or got.any() or want.any()):
            return Sums()
        is_live = want != 0
        nonzero = len(want) if is_live.all() else int(np.count_nonzero(is_live | (got != 0)))
        budget = np.abs(want)  # in roundings
        budget += (spread + underflow) / rounding
        error /= budget
        own = np.divide(want, budget, out=budget)
        peak = max(float(error.max()), -float(error.min())) / rounding
        if not (peak < 1e90 and apart < math.inf):
            return None
        products = dot(error, error) / rounding**2, dot(own, error) / rounding
        return Sums(dot(own, own), *products, nonzero, peak, apart, size)

    def carefully(got: Tensor, want: Tensor, spread: Tensor | float = spread) -> Sums:
        ratio, own, budget = _over_budget(part.op, got, want, spread, rounding)
        if (peak := float(ratio.abs().max())) == math.inf:
            return Sums(peak=peak, apart=peak)
        products = norm(own) ** 2, min(norm(ratio), 1e100) ** 2, torch.vdot(own, ratio).item()
        nonzero = int(own.logical_or(ratio).count_nonzero())
        return Sums(*products, nonzero, peak, norm(ratio * budget), norm(own * budget) / rounding)

    tensors = (got, want, spread) if isinstance(spread, Tensor) else (got, want)
    return total(tallies(quickly, carefully, *tensors))


def row_scores(part: Part, position: int, got: Tensor, want: Floats, spread: Floats) -> Floats:
    """The same score, and the error, for each member of a stack. NaN where one is not finite."""
    rounding, limits = output_unit(part, position), _limits(part)
    error = as_float_rows(got) - want
    apart, size = np.sqrt(row_dots(error, error)), np.sqrt(row_dots(want, want))
    nonzero = want.shape[1] if want.all() else np.logical_or(want, error).sum(1)
    budget = np.abs(want)  # in roundings
    budget += (spread + _underflow(got.dtype)) / rounding
    error /= budget
    own = np.divide(want, budget, out=budget)
    squares = row_dots(own, own)
    bias = np.abs(row_dots(own, error)) / np.maximum(squares + np.sqrt(squares), 1e-300)
    rms = np.sqrt(row_dots(error, error)) / (np.sqrt(nonzero) + 2)
    peak = np.abs(error, out=error).max(1)
    score = np.maximum.reduce([bias / limits.bias, rms / limits.rms, peak / limits.peak]) / rounding
    return np.stack([np.where(size < math.inf, score, math.nan), apart / np.maximum(size, 1e-300)])


def excess(
    part: Part, position: int, got: Tensor, want: Tensor, spread: Tensor | float
) -> Judgement:
    if not is_inexact(got.dtype):
        error = (as_float64(got) - as_float64(want)).abs()
        wrong = (as_comparable(got) != as_comparable(want)) & (error >= 4 * spread)
        score = math.inf if wrong.any() else 0.0
        return Judgement(score, part, position, want, index_of_largest(error * wrong))
    sums = sums_of(part, position, got, want, spread)
    if not (first := sums.judgement(part)).is_wrong:
        return first
    rounding, limits = output_unit(part, position), _limits(part)
    score, unbiased = first.score, sums.unbiased(limits)
    ratio, own, budget = _over_budget(part.op, got, want, spread, rounding)
    if score > unbiased:
        # Subnormals are so few that rounding to them can lean all one way.
        chance = float((own.abs() / budget).sum()) * _underflow(got.dtype)
        chance += 0 if traits.is_pointwise(part.op) else _CHANCE * _slope_scatter(ratio, own)
        bias = limits.bias + score_rounding(part.op) / rounding / 8
        score = max(abs(sums.product) / (sums.weight * bias + chance), unbiased)
    size = ratio.abs()
    by_peak = score == sums.peak / limits.peak
    element = index_of_largest(size if by_peak else size * budget * (size > min(sums.peak / 2, 1)))
    return Judgement(
        score, part, position, want, element, float(budget[element]), error=first.error
    )


def _slope_scatter(ratio: Tensor, own: Tensor) -> float:
    """The standard error of the slope's sum, where a whole row or head may share one error."""
    products, squares = (own.conj() * ratio).real, own.abs().square()
    residuals = products - squares * (products.sum() / squares.sum())
    scatter = 0.0
    while residuals.dim() > 1 and (residuals := residuals.sum(-1)).numel() > 2:
        scatter = max(scatter, norm(residuals))
    return scatter


@functools.cache
def _underflow(dtype: torch.dtype) -> float:
    """float16 has subnormals in earnest; the wider types may be flushed."""
    info = torch.finfo(dtype)
    return info.tiny * (info.eps if info.tiny > 1e-10 else 1)


def _over_budget(
    op: Op, got: Tensor, want: Tensor, spread: Tensor | float, rounding: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The error and one rounding of the value, both over the budget; then the budget."""
    want = want.to(torch.complex128) if got.is_complex() else as_float64(want)
    error = as_float64(got) - want
    if not error.sum().isfinite():
        error = _error_beside_non_finite(op, got, want, error)
        want = want.nan_to_num(0, 0, 0).masked_fill(~as_float64(got).isfinite(), 0)
    own = want * rounding
    budget = own.abs().add_(spread).add_(_underflow(got.dtype))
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
