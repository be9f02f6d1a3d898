"""Finds one run's tensors among another's, within rounding, in whatever order and pieces."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from opdiff._evidence.fingerprints import fingerprint, numbers_of, totals_apart
from opdiff._thresholds import RELATED
from opdiff._trace.schema import Table

_PER_ROW = 12  # with fewer, one of some thousand rows is near any other by chance
_NARROW = 8  # and so it is with narrower rows
_SAMPLED = 16


class Rows(NamedTuple):
    """`prints` are random projections of each row, along the last dimension."""

    totals: Table
    width: int
    prints: Table

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        numbers = numbers_of(tensor)
        width = tensor.shape[-1] if tensor.dim() else 1
        prints = numbers.reshape(-1, width) @ _weights(width)
        return cls(fingerprint(numbers).totals, width, prints)


@functools.lru_cache(64)
def _weights(width: int) -> Table:
    if width <= _PER_ROW:
        return np.eye(width)
    return np.random.default_rng(0).normal(0, _PER_ROW**-0.5, (width, _PER_ROW))


class Stock:
    """All of one run's tensors. Add them before asking."""

    def __init__(self) -> None:
        self._totals: defaultdict[float, list[Table]] = defaultdict(list)  # by size
        self._prints: defaultdict[int, list[Table]] = defaultdict(list)  # by width
        self._tree = functools.cache(self._plant)

    def add(self, rows: Rows) -> None:
        self._totals[rows.totals[0]].append(rows.totals)
        self._prints[rows.width].append(rows.prints)

    def has(self, rows: Rows, allowed: float) -> bool:
        """These numbers in any order, or each of these rows. `allowed` is a relative distance."""
        if any(totals_apart(rows.totals, each) <= allowed for each in self._totals[rows.totals[0]]):
            return True
        lengths = np.linalg.norm(rows.prints, axis=1)
        room = allowed * (lengths + lengths.mean())
        return bool(
            (np.minimum(self._apart(rows.prints, rows.width, room.max()), lengths) <= room).all()
        )

    def resembles(self, rows: Rows) -> bool:
        """Whether most of the rows are here with an error, rather than not at all."""
        prints = rows.prints[rows.prints.any(axis=1)]
        if rows.width < _NARROW or not len(prints):
            return False
        prints = prints[:: -(-len(prints) // _SAMPLED)]
        room = RELATED * np.linalg.norm(prints, axis=1)
        return bool((self._apart(prints, rows.width, room.max()) <= room).mean() > 0.5)

    def _apart(self, prints: Table, width: int, most: float) -> Table:
        if not self._prints[width]:
            return np.full(len(prints), np.inf)
        found: Table = self._tree(width).query(prints, distance_upper_bound=most)[0]
        return found

    def _plant(self, width: int) -> Any:
        from scipy.spatial import KDTree  # slow to import

        return KDTree(np.concatenate(self._prints[width]))
