"""A few numbers that stand for a float64 tensor, so that twins need not be kept."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._evidence.chunking import dot
from opdiff._evidence.metrics import is_mask
from opdiff._ops.numbers import as_comparable, as_float64
from opdiff._trace.projection import WEIGHTINGS, project_on_host
from opdiff._trace.schema import Table

ORDERED = WEIGHTINGS
SAMPLES = 32
_PER_ROW = 4
_SHORTEST_BLOCK, _MOST_BLOCKS = 16, 4096
_PRIME = 2**31 - 1
_FILL, _APART = 1e4, 100  # a fill is at least this large, and this many times any other number


class Fingerprint(NamedTuple):
    """`ordered` are random projections, each about as large as the L2 norm.

    `totals` do not depend on the elements' order, and add up over the pieces of a tensor: their
    count, their sum, and the sums of their sizes and of their squares.
    """

    ordered: Table
    totals: Table

    @property
    def length(self) -> float:
        return math.sqrt(self.totals[3])

    def apart(self, other: "Fingerprint") -> float:
        """An estimate of the L2 distance."""
        return math.hypot(*(self.ordered - other.ordered).tolist()) / math.sqrt(ORDERED)


def numbers_of(tensor: Tensor) -> Table:
    """Flat and finite. NaNs, infinities and masks each become a mark of the others' size.

    So do fills such as -1e9, beside which no difference in the others would show. Of a huge
    integer only a remainder is kept, since float64 would lose its last digits.
    """
    if tensor.dtype in (torch.int32, torch.int64, torch.uint32, torch.uint64):
        tensor = torch.from_numpy(np.asarray(np.fmod(tensor.numpy(), _PRIME)))
    wide = as_float64(tensor).resolve_conj().resolve_neg()
    flat = (torch.view_as_real(wide) if wide.is_complex() else wide).reshape(-1).contiguous()
    numbers = flat.numpy()
    if numbers.min() > -_FILL and numbers.max() < _FILL:
        return numbers
    is_low, is_high, sizes = is_mask(flat).numpy(), numbers >= 1e100, np.abs(numbers)
    is_special = is_low | is_high | np.isnan(numbers)
    is_fill = (sizes >= _FILL) & ~is_special
    rest = sizes[~is_special & ~is_fill]
    if not rest.any() or sizes[is_fill].min(initial=math.inf) < _APART * rest.max():
        is_fill, rest = np.zeros_like(is_fill), sizes[~is_special]
    size = rest.sum() / max(len(rest), 1) or 1.0
    shrunk = np.copysign(size * np.log10(np.where(is_fill, sizes, 1)), numbers)
    marks = [-5 * size, 5 * size, 7 * size, shrunk]
    return np.select([is_low, is_high, is_special, is_fill], marks, numbers)


def fingerprint(numbers: Table) -> Fingerprint:
    ordered = project_on_host(iter([numbers]), len(numbers))[:: WEIGHTINGS + 1]
    totals = len(numbers), numbers.sum(), np.abs(numbers).sum(), dot(numbers, numbers)
    return Fingerprint(ordered, np.array(totals))


def totals_apart(left: Table, right: Table) -> float:
    """A relative distance between the elements of two sets of tensors, in whatever order."""
    if left[0] != right[0]:
        return math.inf
    largest = np.maximum(left, right)
    scales = np.array([math.sqrt(largest[3]), largest[2], largest[3]])
    return float((np.abs(left - right)[1:] / np.maximum(scales, 1e-300)).max())


def row_prints(numbers: Table, shape: tuple[int, ...]) -> Table:
    """Random projections of each row."""
    rows = numbers.reshape(math.prod(shape[:-1]), -1)
    found: Table = rows @ _row_weights(rows.shape[1])
    return found


def block_prints(numbers: Table) -> Table:
    """The same for short runs of elements, whatever the shape. The last run may overlap."""
    width = min(max(_SHORTEST_BLOCK, len(numbers) // _MOST_BLOCKS), len(numbers))
    whole = numbers[: len(numbers) // width * width].reshape(-1, width)
    weights = _row_weights(width)
    return np.vstack([whole @ weights, numbers[-width:] @ weights])


@functools.lru_cache(64)
def _row_weights(width: int) -> Table:
    return np.random.default_rng(0).normal(0, _PER_ROW**-0.5, (width, _PER_ROW))


def samples_of(tensor: Tensor) -> Table:
    """Elements from all over the tensor, and not from one column."""
    spots = (np.arange(SAMPLES) * 0.6180339887 % 1 * tensor.numel()).astype(int) - 1
    found: Table = as_comparable(tensor).take(torch.from_numpy(spots)).real.double().numpy()
    return found
