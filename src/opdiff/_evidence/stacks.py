"""Measures many pairs of small tensors at once, as `measure` does one."""

import numpy as np
import torch
from torch import Tensor

from opdiff._evidence.chunking import as_float_rows, row_dots
from opdiff._evidence.metrics import LARGEST_PLAIN, MASKED, Tolerance
from opdiff._findings.figures import FIGURES
from opdiff._ops.numbers import unit
from opdiff._trace.schema import Table

_SHORTEST = 1e-10  # below this length, squares may have underflowed in float32


@np.errstate(all="ignore")
def measure_stacks(reference: Tensor, candidate: Tensor, tolerance: Tolerance) -> Table:
    """A row stays empty where it needs more care, as one with a mask or a NaN does."""
    dtypes = reference.dtype, candidate.dtype
    found = np.zeros(len(reference), FIGURES)
    if tolerance.is_given and dtypes[0] == dtypes[1] and dtypes[0].itemsize < 4:
        return found  # `torch.isclose` then rounds to 16 bits as it goes
    (rtol, atol), info = tolerance.resolved(*dtypes), torch.finfo(max(dtypes, key=unit))
    a, b = as_float_rows(reference), as_float_rows(candidate)
    if a.dtype != b.dtype:
        a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    error, each = b - a, np.arange(len(a))
    left, right, apart = (np.sqrt(row_dots(x, x), dtype=np.float64) for x in (a, b, error))
    position, size = np.abs(error, out=error).argmax(1), np.abs(a)
    found["max_abs_error"] = np.abs(b[each, position].astype(np.float64) - a[each, position])
    scratch = np.divide(error, size)
    found["max_rel_error"] = np.fmax.reduce(scratch, 1, initial=0)
    if not found["max_abs_error"].max() <= atol / 2:
        off = error > np.add(np.multiply(size, rtol, out=scratch), atol, out=scratch)
        found["share_off"] = np.count_nonzero(off, 1) / a.shape[1]
        worst = np.multiply(error, off, out=scratch).argmax(1)
        position = np.where(found["share_off"] > 0, worst, position)
    np.maximum(size, np.abs(b, out=scratch), out=size)
    bits = size.view(f"i{size.itemsize}")  # without its mantissa, each is a power of two
    bits &= np.array(np.inf, size.dtype).view(bits.dtype)
    np.maximum(size, info.tiny, out=size)
    found["max_ulps"] = np.divide(error, size, out=size).max(1).astype(np.float64) / info.eps
    found["relative_l2"] = apart / np.maximum(left, right)
    found["cosine"] = ((left / right + right / left - apart / left * apart / right) / 2).clip(-1, 1)
    found["worst_reference"], found["worst_candidate"] = a[each, position], b[each, position]
    is_plain = (left + right + apart < LARGEST_PLAIN) & (np.minimum(left, right) > _SHORTEST)
    if not left.max() <= -MASKED:
        is_plain &= a.min(1) > MASKED
    if a.dtype == np.float32:
        is_plain &= (apart > _SHORTEST) | (found["max_abs_error"] == 0)
    found["position"] = (position + 1) * is_plain
    return found
