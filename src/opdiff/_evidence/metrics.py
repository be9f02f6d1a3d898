"""Measures how two tensors differ."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._evidence.chunking import Floats, chunks, dot, memory_order, tallies
from opdiff._findings import Metrics
from opdiff._ops.numbers import as_bits, as_comparable, as_float64, is_inexact, unit
from opdiff._trace import Value

MASKED = -3e4  # below this, a number may be a mask
LARGEST_PLAIN = 1e15  # its square, summed over a chunk, fits in float32
_default_tolerances = functools.cache(torch.testing._comparison.default_tolerances)


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None

    @property
    def is_given(self) -> bool:
        return self != (None, None)

    def resolved(self, *dtypes: torch.dtype) -> tuple[float, float]:
        """An omitted part takes `assert_close`'s default: the loosest among the dtypes."""
        rtol, atol = _default_tolerances(*dtypes)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def same_bytes(left: Value, right: Value) -> bool:
    """True only if the values are identical, which their hashes show without reading them."""
    a, b = left.layout, right.layout
    if (a.dtype, a.shape, a.conj, a.neg) != (b.dtype, b.shape, b.conj, b.neg):
        return False
    same_place = (a.strides, left.offset) == (b.strides, right.offset)
    same_hash = left.content_hash is not None and left.content_hash == right.content_hash
    return not left.numel or (same_place and same_hash)


def is_bitwise_equal(left: Tensor, right: Tensor) -> bool:
    """For one dtype and shape. Several times as quick as `torch.equal`."""
    if left.is_complex():
        return torch.equal(as_comparable(left), as_comparable(right))
    return np.array_equal(as_bits(left).numpy(force=True), as_bits(right).numpy(force=True))


def _is_finite(tensor: Tensor) -> bool:
    """Quicker than testing each element, and wrong only by being cautious."""
    return bool(tensor.sum().isfinite())


def is_all_finite(value: Value) -> bool:
    return all(as_float64(chunk).isfinite().all() for (chunk,) in chunks(value.peek()))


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
    if not (is_inexact(left.dtype) or is_inexact(right.dtype)):
        return a, b, _integer_error(left, right)
    error = b - a
    if _is_finite(error) and (a.is_complex() or not a.numel() or a.min() > MASKED):
        return a, b, error
    same = (a.isnan() & b.isnan()) | ((a == b) & ~a.isfinite()) | (is_mask(left) & is_mask(right))
    a, b = a.masked_fill(same, 0), b.masked_fill(same, 0)
    return a, b, b - a


def gap(left: Tensor, right: Tensor) -> float:
    """The relative L2 distance. It is infinite if only one side has a NaN or infinity somewhere."""

    def quickly(a: Floats, b: Floats) -> tuple[float, ...] | None:
        found = length(a), length(b), length(b - a)
        return found if sum(found) < math.inf and a.min() > MASKED else None

    found = tallies(quickly, _lengths, *_in_memory_order(left, right))
    *sizes, apart = (math.hypot(*column) for column in zip((0, 0, 0), *found, strict=True))
    return relative(apart, max(sizes))


def _lengths(left: Tensor, right: Tensor) -> tuple[float, ...]:
    return tuple(map(norm, differences(left, right)))


def value_gap(left: Value, right: Value) -> float:
    if left.numel != right.numel:
        return math.inf
    return 0.0 if same_bytes(left, right) else gap(left.peek(), right.peek())


def norm(tensor: Tensor) -> float:
    found = float(torch.linalg.vector_norm(tensor))
    return math.inf if math.isnan(found) else found


def finite_norm(value: Value) -> float:
    def quickly(numbers: Floats) -> float | None:
        return found if (found := length(numbers)) < math.inf else None

    def carefully(chunk: Tensor) -> float:
        return norm(as_float64(chunk).nan_to_num(0, 0, 0))

    return math.hypot(*tallies(quickly, carefully, *_in_memory_order(value.peek())))


def length(numbers: Floats) -> float:
    squares = dot(numbers, numbers)
    if squares < 1e-25 and numbers.dtype == np.float32 and numbers.any():  # they have underflowed
        return length(numbers.astype(np.float64))
    return math.sqrt(squares)


def mean_size(tensor: Tensor, recorded: torch.dtype) -> float:
    """The mean absolute value, with masks and what is not finite counted as zero."""

    def quickly(numbers: Floats) -> float | None:
        size = float(np.abs(numbers).sum())
        return size if size < -MASKED or (size < math.inf and numbers.min() > MASKED) else None

    def carefully(chunk: Tensor) -> float:
        size = as_float64(chunk).abs().masked_fill_(is_mask(chunk.to(recorded)), 0)
        return float(size.nan_to_num_(0, 0).sum())

    return sum(tallies(quickly, carefully, *_in_memory_order(tensor))) / tensor.numel()


def _in_memory_order(*tensors: Tensor) -> tuple[Tensor, ...]:
    last = tensors[-1]
    if last.is_contiguous() or tensors[0].shape != last.shape:
        return tensors
    return tuple(tensor.permute(memory_order(last)) for tensor in tensors)


def relative(apart: float, size: float) -> float:
    return apart if apart in (0, math.inf) else apart / max(size, 1e-300)


def outside(reference: Tensor, candidate: Tensor, rtol: float, atol: float) -> Tensor:
    """The elements that `torch.isclose` rejects, in the wider dtype."""
    reference, candidate = as_comparable(reference), as_comparable(candidate)
    dtype = torch.promote_types(reference.dtype, candidate.dtype)
    return ~torch.isclose(candidate.to(dtype), reference.to(dtype), rtol, atol, equal_nan=True)


class _Tally(NamedTuple):
    """Of one chunk."""

    elements: int
    largest: Sequence[float]  # absolute, relative, ULPs
    lengths: Sequence[float]  # reference, candidate, error
    off: int = 0
    worst: tuple[float, int] = (0.0, 0)  # an error and its position
    non_finite: Sequence[int] = (0, 0, 0, 0)  # NaNs and infinities on each side


def measure(reference: Tensor, candidate: Tensor, tolerance: Tolerance) -> Metrics:
    """The worst element is the one furthest off among those outside the tolerance, if any are."""
    dtypes = reference.dtype, candidate.dtype
    limits = *tolerance.resolved(*dtypes), max(dtypes, key=unit)
    carefully = functools.partial(_tally, *limits)
    left, right = _in_memory_order(reference, candidate)
    if tolerance.is_given and dtypes[0] == dtypes[1] and dtypes[0].itemsize < 4:
        # `torch.isclose` then rounds to 16 bits as it goes, which must be followed exactly.
        found = [carefully(*chunk) for chunk in chunks(left, right)]
    else:
        found = tallies(functools.partial(_plain_tally, *limits), carefully, left, right)
    place = max(range(len(found)), key=lambda at: (found[at].off > 0, found[at].worst[0]))
    position = sum(tally.elements for tally in found[:place]) + found[place].worst[1]
    index = tuple(map(int, np.unravel_index(position, right.shape)))
    if right is not candidate:
        index = tuple(at for _, at in sorted(zip(memory_order(candidate), index, strict=True)))
    counts, largest, lengths, off, _, non_finite = zip(*found, strict=True)
    absolute, relative_error, ulps = map(max, zip(*largest, strict=True))
    a_size, b_size, apart = (math.hypot(*column) for column in zip(*lengths, strict=True))
    nans, infinities, other_nans, other_infinities = map(sum, zip(*non_finite, strict=True))
    return Metrics(
        elements=sum(counts),
        max_abs_error=absolute,
        max_rel_error=relative_error,
        max_ulps=ulps,
        relative_l2=relative(apart, max(a_size, b_size)),
        cosine=_cosine(a_size, b_size, apart),
        share_off=sum(off) / sum(counts),
        worst_index=index,
        worst_reference=as_comparable(reference[index]).item(),
        worst_candidate=as_comparable(candidate[index]).item(),
        reference_nans=nans,
        reference_infinities=infinities,
        candidate_nans=other_nans,
        candidate_infinities=other_infinities,
    )


def _tally(rtol: float, atol: float, coarsest: torch.dtype, left: Tensor, right: Tensor) -> _Tally:
    a, b = as_float64(left), as_float64(right)
    error = (b - a if is_inexact(coarsest) else _integer_error(left, right)).abs()
    counts = [0] * 4
    if not _is_finite(error):
        counts = [int(test(side).sum()) for side in (a, b) for test in (torch.isnan, torch.isinf)]
        same = (a == b) | (a.isnan() & b.isnan())
        error = error.masked_fill(same, 0).nan_to_num(math.inf, math.inf)
    off = outside(left, right, rtol, atol)
    off_count = int(off.count_nonzero())
    size, position = (error * off if off_count and _is_finite(error) else error).max(0)
    largest = _largest_errors(error, a.abs(), b.abs(), coarsest)
    worst = float(size), int(position)
    return _Tally(len(left), largest, _lengths(left, right), off_count, worst, counts)


def _plain_tally(
    rtol: float, atol: float, coarsest: torch.dtype, a: Floats, b: Floats
) -> _Tally | None:
    """The same for finite numbers without masks. The difference of near numbers is exact."""
    if a.dtype != b.dtype:
        a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    lengths = length(a), length(b), length(error := b - a)
    if not sum(lengths) < LARGEST_PLAIN or (lengths[0] > -MASKED and a.min() <= MASKED):
        return None
    position = int(np.abs(error, out=error).argmax())
    if not (absolute := abs(float(b[position]) - float(a[position]))):
        return _Tally(len(a), (0.0, 0.0, 0.0), lengths)
    size, off_count = np.abs(a), 0
    scratch = np.divide(error, size)
    share = float(np.fmax.reduce(scratch))
    if absolute > atol / 2:
        np.multiply(size, rtol, out=scratch)
        off = error > np.add(scratch, atol, out=scratch)
        if off_count := int(np.count_nonzero(off)):
            position = int(np.multiply(error, off, out=scratch).argmax())
    info = torch.finfo(coarsest)
    np.maximum(size, np.abs(b, out=scratch), out=size)
    # Clearing the mantissa leaves the power of two at or below each number.
    bits = size.view(f"i{size.itemsize}")
    bits &= np.array(np.inf, size.dtype).view(bits.dtype)
    if size.min() < info.tiny:
        size[size < info.tiny] = info.tiny
    ulps = float(np.divide(error, size, out=size).max()) / info.eps
    worst = float(error[position]), position
    return _Tally(len(a), (absolute, share, ulps), lengths, off_count, worst)


def _cosine(a: float, b: float, apart: float) -> float | None:
    """Of the angle between two vectors, from their lengths and their distance."""
    if not (min(a, b) > 0 and max(a, b, apart) < math.inf):
        return None
    return max(-1.0, min((a / b + b / a - apart / a * apart / b) / 2, 1.0))


def _integer_error(left: Tensor, right: Tensor) -> Tensor:
    """In float64, which cannot tell large integers apart, but does not wrap around."""
    rough = as_float64(right) - as_float64(left)
    exact = as_comparable(right).long() - as_comparable(left).long()
    return rough.where(rough.abs() > 2**62, exact.double())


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
