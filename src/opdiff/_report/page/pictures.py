"""Boils the error of a tensor down to a heat map and a histogram, a chunk at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from opdiff._judge.metrics import CHUNK, differences
from opdiff._ops.numbers import as_comparable, is_inexact
from opdiff._trace.schema import Table

_ROWS, _COLUMNS = 64, 128
_BINS_PER_DECADE = 4
_LOWEST_DECADE, _DECADES = -324, 634  # all of float64
_MOST_BARS = 48


@dataclass(frozen=True, slots=True)
class Bar:
    """The elements whose error lies from `low` up to `high`."""

    low: float
    high: float
    count: int


class Picture:
    """Each cell holds the largest absolute error of the elements that it covers.

    The grid's columns follow the last dimension longer than 1, and its rows all those before it.
    `axes` has a strip for each such dimension, by its position in `shape`.
    """

    def __init__(self, wanted: Tensor, got: Tensor) -> None:
        self.shape = tuple(got.shape)
        dims = [dim for dim, size in enumerate(self.shape) if size > 1]
        self._sizes = [self.shape[dim] for dim in dims] or [1]
        self._height = math.prod(self._sizes[:-1])
        self.grid = np.zeros((min(self._height, _ROWS), min(self._sizes[-1], _COLUMNS)))
        self._strips = [np.zeros(min(size, _COLUMNS)) for size in self._sizes]
        self.axes = dict(zip(dims, self._strips, strict=True)) if len(dims) > 1 else {}
        self._counts = np.zeros(_DECADES * _BINS_PER_DECADE, np.int64)
        self.non_finite = 0
        wanted, got = wanted.reshape(self._sizes), got.reshape(self._sizes)
        for block in _blocks(self._sizes):
            self._add([part.start for part in block], _errors(wanted[block], got[block]))
        self.equal = got.numel() - self.non_finite - int(self._counts.sum())

    def _add(self, corner: Sequence[int], errors: Table) -> None:
        for axis, strip in enumerate(self._strips):
            others = tuple(other for other in range(errors.ndim) if other != axis)
            cells, pooled = _pooled(errors.max(others), corner[axis], self._sizes[axis], len(strip))
            strip[cells] = np.maximum(strip[cells], pooled)
        height, width = self.grid.shape
        first_row = int(np.ravel_multi_index(corner, self._sizes)) // self._sizes[-1]
        folded = errors.reshape(-1, errors.shape[-1])
        rows, pooled = _pooled(folded, first_row, self._height, height)
        columns, pooled = _pooled(pooled.T, corner[-1], self._sizes[-1], width)
        self.grid[rows, columns] = np.maximum(self.grid[rows, columns], pooled.T)
        self.non_finite += int(np.isinf(errors).sum())
        decades = np.log10(errors[(errors > 0) & (errors < math.inf)]) - _LOWEST_DECADE
        bins = (decades * _BINS_PER_DECADE).astype(np.int64)
        self._counts += np.bincount(bins, minlength=len(self._counts))

    def bars(self) -> list[Bar]:
        """Over whole decades, from the smallest error to the largest."""
        if not len(used := np.flatnonzero(self._counts)):
            return []
        first = int(used[0]) // _BINS_PER_DECADE * _BINS_PER_DECADE
        end = (int(used[-1]) // _BINS_PER_DECADE + 1) * _BINS_PER_DECADE
        width = 1 << max(math.ceil(math.log2((end - first) / _MOST_BARS)), 0)
        return [
            Bar(_edge(start), _edge(start + width), int(self._counts[start : start + width].sum()))
            for start in range(first, end, width)
        ]


def _edge(position: int) -> float:
    return math.pow(10, min(max(position / _BINS_PER_DECADE + _LOWEST_DECADE, -323), 308))


def _blocks(sizes: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Runs of neighbouring elements, cut so that no layout has to be copied whole."""
    axis = next(at for at in range(len(sizes)) if math.prod(sizes[at + 1 :]) <= CHUNK)
    step = CHUNK // math.prod(sizes[axis + 1 :])
    whole = [slice(0, size) for size in sizes[axis + 1 :]]
    for outer in np.ndindex(*sizes[:axis]):
        for start in range(0, sizes[axis], step):
            yield *(slice(at, at + 1) for at in outer), slice(start, start + step), *whole


def _errors(wanted: Tensor, got: Tensor) -> Table:
    """Infinite where only one of the two is a NaN or an infinity."""
    errors = differences(wanted, got)[2].abs().nan_to_num(math.inf, math.inf)
    if not (is_inexact(wanted.dtype) or is_inexact(got.dtype)):  # too large for float64 to tell
        errors = errors.maximum((as_comparable(wanted) != as_comparable(got)).double())
    return errors.numpy()


def _pooled(errors: Table, start: int, size: int, count: int) -> tuple[slice, Table]:
    """Along the first axis, which is a stretch from `start` of `size` places in `count` cells."""
    cells = np.arange(start, start + len(errors)) * count // size
    firsts = np.flatnonzero(np.diff(cells, prepend=-1))
    return slice(cells[0], cells[-1] + 1), np.maximum.reduceat(errors, firsts)
