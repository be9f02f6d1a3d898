"""The figures of differing ops, in a few bytes each, for runs of millions."""

import abc
import dataclasses
import marshal
import math
import zlib
from array import array
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar, overload

import numpy as np

from opdiff._findings import Difference, Estimate, Metrics
from opdiff._findings.figures import FIGURES, as_metrics
from opdiff._trace import Frame
from opdiff._trace.schema import Table

_BATCH = 1024
_metrics = attrgetter(*(field.name for field in dataclasses.fields(Metrics)))
_numbers = attrgetter("reference_index", "candidate_index", "step")
_errors = attrgetter("own_error", "inherited_error", "budget")
_Place = tuple[str, str, str, Frame | None]
Kind = tuple[str, str, str, Frame | None, tuple[int, ...]]  # a place, and the output's shape
TABLED = np.dtype([
    *((name, "<i4") for name in ("row", "reference", "candidate", "step", "kind")),
    *((name, "<f8") for name in ("own", "inherited", "budget")),
    ("figures", FIGURES),
])  # fmt: skip
_Item = TypeVar("_Item", Difference, Estimate)


class _Packed(Sequence[_Item], Generic[_Item]):
    """As objects they take up to 750 bytes each, so all but the latest are kept compressed."""

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._latest: list[tuple[Any, ...]] = []
        self._opened: tuple[int, list[tuple[Any, ...]]] = (-1, [])
        self._places: list[_Place] = []
        self._place_numbers: dict[_Place, int] = {}

    @abc.abstractmethod
    def _figures(self, item: _Item) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def _built(self, where: tuple[Any, ...], figures: tuple[Any, ...]) -> _Item: ...

    def append(self, item: _Item) -> None:
        place = item.op, item.phase, item.module, item.source
        number = self._place_numbers.setdefault(place, len(self._places))
        if number == len(self._places):
            self._places.append(place)
        self._latest.append((number, _numbers(item), self._figures(item)))
        if len(self._latest) == _BATCH:
            self._batches.append(zlib.compress(marshal.dumps(self._latest), 1))
            self._latest = []

    def __len__(self) -> int:
        return len(self._batches) * _BATCH + len(self._latest)

    def __iter__(self) -> Iterator[_Item]:
        return map(self._unpacked, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[_Item]: ...
    def __getitem__(self, index: int | slice) -> _Item | list[_Item]:
        at = range(len(self))[index]
        return self._unpacked(at) if isinstance(at, int) else list(map(self._unpacked, at))

    def _unpacked(self, index: int) -> _Item:
        batch, at = divmod(index, _BATCH)
        rows = self._latest if batch == len(self._batches) else self._batch(batch)
        number, (reference, candidate, step), figures = rows[at]
        op, phase, module, source = self._places[number]
        return self._built((op, reference, candidate, phase, step, module, source), figures)

    def _batch(self, number: int) -> list[tuple[Any, ...]]:
        if (opened := self._opened)[0] != number:
            self._opened = opened = number, marshal.loads(zlib.decompress(self._batches[number]))
        return opened[1]


class _LoneDifferences(_Packed[Difference]):
    def _figures(self, item: Difference) -> tuple[Any, ...]:
        return _metrics(item.metrics), _errors(item)

    def _built(self, where: tuple[Any, ...], figures: tuple[Any, ...]) -> Difference:
        fields: tuple[Any, ...] = *where, Metrics(*figures[0]), *figures[1]
        return Difference(*fields)


class Differences(Sequence[Difference]):
    """In the order of their rows in the alignment, whether they came one by one or as tables."""

    def __init__(self) -> None:
        self._lone, self._lone_rows = _LoneDifferences(), array("i")
        self._tables: list[tuple[Table, list[Kind]]] = []
        self._order = np.zeros(0, np.int32)

    def append(self, row: int, item: Difference) -> None:
        self._lone.append(item)
        self._lone_rows.append(row)

    def extend(self, table: Table, kinds: list[Kind]) -> None:
        """A table of `TABLED`, whose "kind" is a position in `kinds`."""
        self._tables.append((table, kinds))

    def __len__(self) -> int:
        return len(self._lone) + sum(len(table) for table, _ in self._tables)

    @overload
    def __getitem__(self, index: int) -> Difference: ...
    @overload
    def __getitem__(self, index: slice) -> list[Difference]: ...
    def __getitem__(self, index: int | slice) -> Difference | list[Difference]:
        if len(self._order) != len(self):
            rows = [np.array(self._lone_rows, np.int32), *(t["row"] for t, _ in self._tables)]
            self._order = np.concatenate(rows).argsort(kind="stable").astype(np.int32)
        if isinstance(index, slice):
            return [self[at] for at in range(len(self._order))[index]]
        if (at := int(self._order[index]) - len(self._lone)) < 0:
            return self._lone[at]
        for table, kinds in self._tables:
            if at < len(table):
                return _untabled(table[at], kinds)
            at -= len(table)
        raise AssertionError


def _untabled(entry: Any, kinds: list[Kind]) -> Difference:
    _, reference, candidate, step, kind, *errors, _ = entry.item()
    op, phase, module, source, shape = kinds[kind]
    shares = (None if math.isnan(error) else error for error in errors)
    metrics = as_metrics(entry["figures"], shape)
    return Difference(op, reference, candidate, phase, step, module, source, metrics, *shares)


class Estimates(_Packed[Estimate]):
    def _figures(self, item: Estimate) -> tuple[Any, ...]:
        return float(item.relative_l2), float(item.low), float(item.high)

    def _built(self, where: tuple[Any, ...], figures: tuple[Any, ...]) -> Estimate:
        return Estimate(*where, *figures)
