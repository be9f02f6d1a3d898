"""Boils the error of a tensor down to a heat map and a histogram, a chunk at a time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from opdiff._evidence.chunking import CHUNK, blocks
from opdiff._evidence.metrics import differences
from opdiff._ops.numbers import as_comparable, is_inexact
from opdiff._trace.schema import Table

_ROWS, _COLUMNS = 64, 128
_BINS_PER_DECADE = 4
_LOWEST_DECADE, _DECADES = -324, 634  # all of float64
_MOST_BARS = 48


class Piece(NamedTuple):
    """A block of both tensors, and the index of its first element."""

    origin: Sequence[int]
    wanted: Tensor
    got: Tensor


@dataclass(frozen=True, slots=True)
class Bar:
    """The elements whose error lies from `low` up to `high`."""

    low: float
    high: float
    count: int


class Picture:
    """Each cell holds the largest absolute error of the elements that it covers.

    The grid's columns follow the last dimension longer than 1, and its rows all those before it.
    `axes` has a strip for each such dimension, by its position in `shape`. `worst` is the element
    that the finding has `named`, or else the one furthest off, and `worst_error` is its error.
    """

    def __init__(
        self, shape: Sequence[int], pieces: Iterable[Piece], named: Sequence[int] | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.worst, self.worst_error = tuple(named or [0] * len(shape)), 0.0
        dims = [dim for dim, size in enumerate(self.shape) if size > 1]
        self._sizes = [self.shape[dim] for dim in dims] or [1]
        self._height = math.prod(self._sizes[:-1])
        self.grid = np.zeros((min(self._height, _ROWS), min(self._sizes[-1], _COLUMNS)))
        self._strips = [np.zeros(min(size, _COLUMNS)) for size in self._sizes]
        self.axes = dict(zip(dims, self._strips, strict=True)) if len(dims) > 1 else {}
        self._counts = np.zeros(_DECADES * _BINS_PER_DECADE, np.int64)
        self.non_finite = 0
        for origin, wanted, got in pieces:
            corner, sizes = [origin[dim] for dim in dims] or [0], [got.size(d) for d in dims] or [1]
            wanted, got = wanted.reshape(sizes), got.reshape(sizes)
            for block in blocks(sizes, CHUNK):
                ends = zip(corner, block, strict=True)
                places = [start + np.arange(along.start, along.stop) for start, along in ends]
                self._add(places, errors := _errors(wanted[block], got[block]))
                starts = dict(zip(dims, (int(along[0]) for along in places), strict=False))
                self._note_worst(starts, errors, named is not None)
        self.equal = math.prod(self.shape) - self.non_finite - int(self._counts.sum())

    def _note_worst(self, starts: dict[int, int], errors: Table, is_named: bool) -> None:
        """`starts` holds the block's first index along each dimension longer than 1."""
        if is_named:
            at = tuple(self.worst[dim] - start for dim, start in starts.items()) or (0,)
            if all(0 <= place < size for place, size in zip(at, errors.shape, strict=True)):
                self.worst_error = float(errors[at])
        elif errors.max() > self.worst_error:
            inside = dict(
                zip(starts, np.unravel_index(errors.argmax(), errors.shape), strict=False)
            )
            self.worst = tuple(
                int(starts.get(d, 0) + inside.get(d, 0)) for d in range(len(self.shape))
            )
            self.worst_error = float(errors.max())

    def _add(self, places: Sequence[Table], errors: Table) -> None:
        """`places` holds the block's indices along each dimension."""
        for axis, strip in enumerate(self._strips):
            others = tuple(other for other in range(errors.ndim) if other != axis)
            cells, pooled = _pooled(errors.max(others), places[axis], self._sizes[axis], len(strip))
            strip[cells] = np.maximum(strip[cells], pooled)
        height, width = self.grid.shape
        corners: Any = np.ix_(*places[:-1], np.zeros(1, int))
        starts = np.ravel(np.ravel_multi_index(corners, self._sizes))
        folded = errors.reshape(-1, errors.shape[-1])
        rows, pooled = _pooled(folded, starts // self._sizes[-1], self._height, height)
        columns, pooled = _pooled(pooled.T, places[-1], self._sizes[-1], width)
        covered = np.ix_(rows, columns)
        self.grid[covered] = np.maximum(self.grid[covered], pooled.T)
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


def _errors(wanted: Tensor, got: Tensor) -> Table:
    """Infinite where only one of the two is a NaN or an infinity."""
    errors = differences(wanted, got)[2].abs().nan_to_num(math.inf, math.inf)
    if not (is_inexact(wanted.dtype) or is_inexact(got.dtype)):  # too large for float64 to tell
        errors = errors.maximum((as_comparable(wanted) != as_comparable(got)).double())
    return errors.numpy()


def _pooled(errors: Table, places: Table, size: int, count: int) -> tuple[Table, Table]:
    """Along the first axis, whose rising `places` are among `size` that share `count` cells."""
    cells = places * count // size
    firsts = np.flatnonzero(np.diff(cells, prepend=-1))
    return cells[firsts], np.maximum.reduceat(errors, firsts)
