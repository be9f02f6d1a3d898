"""The figures of differing ops, in a few bytes each, for runs of millions."""

import abc
import dataclasses
import marshal
import zlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar, overload

from opdiff._findings import Difference, Estimate, Metrics
from opdiff._trace import Frame

_BATCH = 1024
_metrics = attrgetter(*(field.name for field in dataclasses.fields(Metrics)))
_numbers = attrgetter("reference_index", "candidate_index", "step")
_errors = attrgetter("own_error", "inherited_error", "budget")
_Place = tuple[str, str, str, Frame | None]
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


class Differences(_Packed[Difference]):
    def _figures(self, item: Difference) -> tuple[Any, ...]:
        return _metrics(item.metrics), _errors(item)

    def _built(self, where: tuple[Any, ...], figures: tuple[Any, ...]) -> Difference:
        fields: tuple[Any, ...] = *where, Metrics(*figures[0]), *figures[1]
        return Difference(*fields)


class Estimates(_Packed[Estimate]):
    def _figures(self, item: Estimate) -> tuple[Any, ...]:
        return float(item.relative_l2), float(item.low), float(item.high)

    def _built(self, where: tuple[Any, ...], figures: tuple[Any, ...]) -> Estimate:
        return Estimate(*where, *figures)
