"""Sets and maps of storage versions that take a few bytes an op, for runs of millions."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from opdiff._findings import SIDES, Side
from opdiff._graph.parts import parts_of
from opdiff._trace import Op, Value, Version
from opdiff._trace.schema import Table

_ABSENT = -2


def grow(column: "array[Any]", length: int, filler: int = 0) -> None:
    if length > len(column):
        column.extend(array(column.typecode, [filler]) * (length - len(column) + 256))


class Versions:
    """A set. Most ops write one storage, so that is kept in a column, by writer."""

    def __init__(self) -> None:
        self._first = array("q")
        self._others: set[Version] = set()

    @classmethod
    def of(cls, storages: Table, writers: Table) -> "Versions":
        made, first = cls(), np.full(int(writers.max(initial=-2)) + 2, _ABSENT, np.int64)
        first[writers + 1] = storages
        made._first.frombytes(first.tobytes())
        rest = first[writers + 1] != storages
        made._others.update(zip(storages[rest].tolist(), writers[rest].tolist(), strict=True))
        return made

    def __bool__(self) -> bool:
        return bool(self._first)

    def __contains__(self, version: Version) -> bool:
        storage, writer = version
        return writer + 1 < len(self._first) and (
            self._first[writer + 1] == storage or version in self._others
        )

    def update(self, versions: Iterable[Version]) -> None:
        for storage, writer in versions:
            grow(self._first, writer + 2, _ABSENT)
            if self._first[writer + 1] == _ABSENT:
                self._first[writer + 1] = storage
            elif self._first[writer + 1] != storage:
                self._others.add((storage, writer))


class NumberPairs:
    """Two floats for each version, kept as `Versions` keeps them."""

    def __init__(self) -> None:
        self._storages, self._numbers = array("q"), array("d")
        self._others: dict[Version, tuple[float, float]] = {}

    def get(self, version: Version) -> tuple[float, float] | None:
        storage, at = version[0], version[1] + 1
        if at < len(self._storages) and self._storages[at] == storage:
            return self._numbers[2 * at], self._numbers[2 * at + 1]
        return self._others.get(version)

    def set(self, version: Version, numbers: tuple[float, float]) -> None:
        storage, at = version[0], version[1] + 1
        grow(self._storages, at + 1, _ABSENT)
        grow(self._numbers, 2 * at + 2)
        if self._storages[at] in (_ABSENT, storage):
            self._storages[at] = storage
            self._numbers[2 * at], self._numbers[2 * at + 1] = numbers
        else:
            self._others[version] = numbers

    def set_lone(self, storages: Table, writers: Table, numbers: Table) -> None:
        """Both floats alike, for what ops with one output wrote."""
        grow(self._storages, length := int(writers.max(initial=0)) + 2, _ABSENT)
        grow(self._numbers, 2 * length)
        np.frombuffer(self._storages, np.int64)[writers + 1] = storages
        for place in (2, 3):
            np.frombuffer(self._numbers)[2 * writers.astype(np.int64) + place] = numbers

    def firsts_of_lone(self, writers: Table) -> Table:
        """Zero for what has none."""
        grow(self._numbers, 2 * int(writers.max(initial=0)) + 4)
        found: Table = np.frombuffer(self._numbers)[2 * writers.astype(np.int64) + 2]
        return found


Inputs = list[tuple[Side, Value]]


class Taint:
    """The values of either trace that descend from something."""

    def __init__(self) -> None:
        self._versions = {side: Versions() for side in SIDES}
        self.exists = False

    def reaches(self, inputs: Iterable[tuple[Side, Value]]) -> bool:
        known = self._versions
        return self.exists and any(value.version in known[side] for side, value in inputs)

    def add(self, side: Side, values: Iterable[Value]) -> None:
        self._versions[side].update(value.version for value in values)
        self.exists |= bool(self._versions[side])

    def add_op(self, side: Side, op: Op) -> None:
        self.add(side, (value for value in op.output_values if value.writer == op.index))

    def pass_on(self, side: Side, op: Op) -> None:
        for part in parts_of(op) if self.exists else ():
            if self.reaches((side, value) for value in part.dependencies):
                self.add(side, part.output_values)


def inputs_of(*ops: tuple[Side, Op]) -> Inputs:
    return [(side, v) for side, op in ops for part in parts_of(op) for v in part.dependencies]


def on_sides(values: tuple[Value, Value]) -> Inputs:
    return list(zip(SIDES, values, strict=True))
