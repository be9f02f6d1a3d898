"""Containers that take a few bytes an op, for runs of millions."""

import dataclasses
import marshal
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, overload

from opdiff._findings import Difference, Metrics
from opdiff._trace import Frame, Version

_ABSENT = -2
_BATCH = 1024
_metrics = attrgetter(*(field.name for field in dataclasses.fields(Metrics)))
_numbers = attrgetter("reference_index", "candidate_index", "step")
_errors = attrgetter("own_error", "inherited_error", "budget")
_Place = tuple[str, str, str, Frame | None]


def grow(column: "array[int]", length: int, filler: int = 0) -> None:
    if length > len(column):
        column.extend(array(column.typecode, [filler]) * (length - len(column) + 256))


class Versions:
    """A set. Most ops write one storage, so that is kept in a column, by writer."""

    def __init__(self) -> None:
        self._first = array("q")
        self._others: set[Version] = set()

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


class Differences(Sequence[Difference]):
    """As objects they take 750 bytes each, so all but the latest are kept compressed."""

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._latest: list[tuple[Any, ...]] = []
        self._opened: tuple[int, list[tuple[Any, ...]]] = (-1, [])
        self._places: list[_Place] = []
        self._place_numbers: dict[_Place, int] = {}

    def append(self, item: Difference) -> None:
        place = item.op, item.phase, item.module, item.source
        number = self._place_numbers.setdefault(place, len(self._places))
        if number == len(self._places):
            self._places.append(place)
        self._latest.append((number, _numbers(item), _metrics(item.metrics), _errors(item)))
        if len(self._latest) == _BATCH:
            self._batches.append(zlib.compress(marshal.dumps(self._latest), 1))
            self._latest = []

    def __len__(self) -> int:
        return len(self._batches) * _BATCH + len(self._latest)

    def __iter__(self) -> Iterator[Difference]:
        return map(self._unpacked, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Difference: ...
    @overload
    def __getitem__(self, index: slice) -> list[Difference]: ...
    def __getitem__(self, index: int | slice) -> Difference | list[Difference]:
        at = range(len(self))[index]
        return self._unpacked(at) if isinstance(at, int) else list(map(self._unpacked, at))

    def _unpacked(self, index: int) -> Difference:
        batch, at = divmod(index, _BATCH)
        rows = self._latest if batch == len(self._batches) else self._batch(batch)
        number, (reference, candidate, step), metrics, errors = rows[at]
        op, phase, module, source = self._places[number]
        where = reference, candidate, phase, step, module, source
        return Difference(op, *where, Metrics(*metrics), *errors)

    def _batch(self, number: int) -> list[tuple[Any, ...]]:
        if (opened := self._opened)[0] != number:
            self._opened = opened = number, marshal.loads(zlib.decompress(self._batches[number]))
        return opened[1]
