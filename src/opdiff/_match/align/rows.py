"""An alignment, held as columns because it may have millions of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opdiff._trace.schema import NONE, Table

_BATCH = 4096


class Row(NamedTuple):
    """A pair of op indices, or one op without a partner.

    `same_code` is false where only values suggest the pair, which may then be a coincidence.
    """

    reference: int | None
    candidate: int | None
    same_code: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """A side that has no op in a row holds `NONE`."""

    reference: Table
    candidate: Table
    same_code: Table

    def __len__(self) -> int:
        return len(self.same_code)

    def __getitem__(self, which: slice | Table) -> "Rows":
        return Rows(self.reference[which], self.candidate[which], self.same_code[which])

    def at(self, row: int) -> Row:
        left, right, same_code = (column[row].item() for column in self._columns())
        return Row(None if left == NONE else left, None if right == NONE else right, same_code)

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _BATCH):
            columns = (column[start : start + _BATCH].tolist() for column in self._columns())
            for left, right, same_code in zip(*columns, strict=True):
                yield Row(
                    None if left == NONE else left, None if right == NONE else right, same_code
                )

    def _columns(self) -> tuple[Table, Table, Table]:
        return self.reference, self.candidate, self.same_code

    @staticmethod
    def joined(pieces: "list[Rows]") -> "Rows":
        empty = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, bool)
        return Rows(*map(np.concatenate, zip(empty, *map(Rows._columns, pieces), strict=True)))
