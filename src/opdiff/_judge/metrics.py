"""Measures how two tensors differ."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._findings import Metrics
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, unit
from opdiff._trace import Value

CHUNK = 1 << 17  # small enough to stay in cache


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None

    @property
    def is_given(self) -> bool:
        return self != (None, None)

    def resolved(self, *dtypes: torch.dtype) -> tuple[float, float]:
        """An omitted part takes `assert_close`'s default: the loosest among the dtypes."""
        rtol, atol = torch.testing._comparison.default_tolerances(*dtypes)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def same_bytes(left: Value, right: Value) -> bool:
    """True only if the values are identical, which their hashes show without reading them."""
    a, b = left.layout, right.layout
    if (a.dtype, a.shape, a.conj, a.neg) != (b.dtype, b.shape, b.conj, b.neg):
        return False
    same_place = (a.strides, left.offset) == (b.strides, right.offset)
    same_hash = left.content_hash is not None and left.content_hash == right.content_hash
    return not left.numel or (same_place and same_hash)


def chunks(left: Tensor, right: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(left.reshape(-1).split(CHUNK), right.reshape(-1).split(CHUNK), strict=True)


def _is_finite(tensor: Tensor) -> bool:
    """Quicker than testing each element, and wrong only by being cautious."""
    return bool(tensor.sum().isfinite())


def is_mask(tensor: Tensor) -> Tensor:
    """Elements that stand for "excluded": minus infinity, or near the most negative float."""
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
        return torch.zeros(tensor.shape, dtype=torch.bool)
    # float16's lowest value is still a mask after a cast to something wider.
    lowest = torch.finfo(torch.float16).min
    near_float16 = (tensor - lowest).abs() <= 128
    return near_float16 | (tensor <= max(torch.finfo(tensor.dtype).min, -3e38) / 2)


def differences(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both in float64 and their difference, with shared masks and non-finite values set to zero."""
    a, b = as_float64(left), as_float64(right)
    error = b - a
    if _is_finite(error) and (a.is_complex() or not a.numel() or a.min() > -3e4):
        return a, b, error
    same = (a.isnan() & b.isnan()) | ((a == b) & ~a.isfinite()) | (is_mask(left) & is_mask(right))
    a, b = a.masked_fill(same, 0), b.masked_fill(same, 0)
    return a, b, b - a


def gap(left: Tensor, right: Tensor) -> float:
    """The relative L2 distance. It is infinite if only one side has a NaN or infinity somewhere."""
    apart = left_size = right_size = 0.0
    for chunk in chunks(left, right):
        a, b, error = differences(*chunk)
        apart = math.hypot(apart, norm(error))
        left_size, right_size = math.hypot(left_size, norm(a)), math.hypot(right_size, norm(b))
    return relative(apart, max(left_size, right_size))


def value_gap(left: Value, right: Value) -> float:
    if left.numel != right.numel:
        return math.inf
    return 0.0 if same_bytes(left, right) else gap(left.peek(), right.peek())


def norm(tensor: Tensor) -> float:
    length = float(torch.linalg.vector_norm(tensor))
    return math.inf if math.isnan(length) else length


def finite_norm(value: Value) -> float:
    return norm(as_float64(value.peek()).nan_to_num(0, 0, 0))


def relative(apart: float, size: float) -> float:
    return apart if apart in (0, math.inf) else apart / max(size, 1e-300)


def outside(reference: Tensor, candidate: Tensor, rtol: float, atol: float) -> Tensor:
    """The elements that `torch.isclose` rejects, in the wider dtype."""
    reference, candidate = as_comparable(reference), as_comparable(candidate)
    dtype = torch.promote_types(reference.dtype, candidate.dtype)
    return ~torch.isclose(candidate.to(dtype), reference.to(dtype), rtol, atol, equal_nan=True)


class _Worst(NamedTuple):
    is_off: bool
    error: float
    position: int


def measure(reference: Tensor, candidate: Tensor, tolerance: Tolerance) -> Metrics:
    """The worst element is the one furthest off among those outside the tolerance, if any are."""
    rtol, atol = tolerance.resolved(reference.dtype, candidate.dtype)
    coarsest = max(reference.dtype, candidate.dtype, key=unit)
    largest = np.zeros(3)  # absolute, relative, ULPs
    lengths = np.zeros(3)  # reference, candidate, error
    counts = np.zeros(5, int)  # off, then NaNs and infinities on each side
    worst, start = _Worst(False, -1.0, 0), 0
    for left, right in chunks(reference, candidate):
        a, b = as_float64(left), as_float64(right)
        error = (b - a).abs() if is_inexact(coarsest) else _integer_error(left, right)
        if not _is_finite(error):
            counts[1:] += [
                int(test(side).sum()) for side in (a, b) for test in (torch.isnan, torch.isinf)
            ]
            same = (a == b) | (a.isnan() & b.isnan())
            error = error.masked_fill(same, 0).nan_to_num(math.inf, math.inf)
        off = outside(left, right, rtol, atol)
        counts[0] += (off_count := int(off.count_nonzero()))
        size, position = (error * off if off_count and _is_finite(error) else error).max(0)
        worst = max(worst, _Worst(off_count > 0, float(size), -start - int(position)))
        largest = np.maximum(largest, _largest_errors(error, a.abs(), b.abs(), coarsest))
        lengths = np.hypot(lengths, [norm(part) for part in differences(left, right)])
        start += len(left)
    index = tuple(int(i) for i in np.unravel_index(-worst.position, reference.shape))
    a_size, b_size, apart = lengths.tolist()
    absolute, relative_error, ulps = largest.tolist()
    off_count, *non_finite = counts.tolist()
    return Metrics(
        elements=reference.numel(),
        max_abs_error=absolute,
        max_rel_error=relative_error,
        max_ulps=ulps,
        relative_l2=relative(apart, max(a_size, b_size)),
        cosine=_cosine(a_size, b_size, apart),
        share_off=off_count / reference.numel(),
        worst_index=index,
        worst_reference=as_comparable(reference[index]).item(),
        worst_candidate=as_comparable(candidate[index]).item(),
        reference_nans=non_finite[0],
        reference_infinities=non_finite[1],
        candidate_nans=non_finite[2],
        candidate_infinities=non_finite[3],
    )


def _cosine(a: float, b: float, apart: float) -> float | None:
    """Of the angle between two vectors, from their lengths and their distance."""
    if not (min(a, b) > 0 and max(a, b, apart) < math.inf):
        return None
    return max(-1.0, min((a / b + b / a - apart / a * apart / b) / 2, 1.0))


def _integer_error(left: Tensor, right: Tensor) -> Tensor:
    """At least 1 wherever they differ, although float64 cannot tell large integers apart."""
    differs = as_comparable(left) != as_comparable(right)
    return (as_float64(right) - as_float64(left)).abs().maximum(differs.double())


def _largest_errors(error: Tensor, size: Tensor, other: Tensor, dtype: torch.dtype) -> list[float]:
    """Absolute, relative to `size`, and in ULPs of the larger side."""
    share = (error / size).nan_to_num_(0, math.inf).max()
    if not is_inexact(dtype):
        return [float(error.max()), float(share), float(error.max())]
    if error.max() == math.inf:
        return [math.inf] * 3
    info = torch.finfo(dtype)
    # Clearing the mantissa leaves the power of two at or below each number.
    power = (size.maximum(other).clamp_min_(info.tiny).view(torch.int64) & (0x7FF << 52)).view(
        torch.float64
    )
    return [float(error.max()), float(share), float((error / power).max()) / info.eps]
