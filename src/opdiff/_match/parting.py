"""Where two programs part, element by element. In float64, a number is its own name.

From the wrong elements of a result, each side is walked back to the numbers that the other side has
too, in whatever op, layout or batch row. An op that makes new numbers from those alone is a source.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._check.inside import depended_on, steps_of
from opdiff._check.twin import Twin
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part
from opdiff._match.links import Links
from opdiff._match.pairs import ValuePair
from opdiff._match.twins import Twins
from opdiff._ops import replayable, traits
from opdiff._ops.numbers import as_float64
from opdiff._thresholds import SAME_NUMBER, SAME_PROGRAM
from opdiff._trace import Op, Value, Version
from opdiff._trace.schema import Table

_MOST_ELEMENTS = 1 << 25  # of one side's twin, all of which is kept
_MOST_OPS = 20_000
_SMALL_LEAF = 1 << 16  # such as a table, which the other side may compute
_CHANCE = 0.01  # about how often two different quantities may be taken for one


class Numbers:
    """A set of float64 numbers, in which near ones are the same."""

    def __init__(self, tensors: list[Tensor]) -> None:
        flat = [as_float64(tensor).reshape(-1).numpy() for tensor in tensors]
        self._sorted = np.sort(np.concatenate([[-math.inf, math.inf], *flat]))
        self._slack = min(max(_CHANCE / len(self._sorted), SAME_NUMBER), SAME_PROGRAM / 10)

    def lacks(self, tensor: Tensor) -> Tensor:
        """Zeros and masks occur everywhere, and are never lacking."""
        numbers: Table = as_float64(tensor).reshape(-1).numpy()
        sizes = np.abs(numbers)
        is_telling = (sizes > 0) & (sizes < 1e30)
        # A sum that cancels is only as exact as its terms.
        slack = self._slack * sizes + SAME_NUMBER * sizes[is_telling].sum() / len(sizes) / 100
        nearest = self._sorted[self._sorted.searchsorted(np.nan_to_num(numbers - slack))]
        is_lacking = (is_telling & (nearest > numbers + slack)) | np.isnan(numbers)
        return torch.from_numpy(is_lacking).view(tensor.shape)


class Source(NamedTuple):
    """`used` has the elements of each input that its wrong outputs depend on."""

    op: Op
    used: dict[Value, Tensor]


class Parting(NamedTuple):
    """Attributes:
    results: each side's twin of the result.
    wrong: its elements that differ, if both have one shape.
    sources: each side's, the earliest first.
    """

    results: tuple[Tensor, Tensor]
    wrong: Tensor | None
    sources: dict[Side, list[Source]]
    twins: dict[Side, Twin]


def parting_behind(links: Links, twins: Twins, values: ValuePair) -> Parting | None:
    """None where the way to the result is too long to hold in memory."""
    results, own = dict(zip(SIDES, values, strict=True)), twins.fresh()
    routes = {side: links.graphs[side].upstream([results[side]]) for side in SIDES}
    if (
        any(value.skipped or not value.numel for value in values)
        or max(map(len, routes.values())) > _MOST_OPS
    ):
        return None
    ops = {side: [links.graphs[side].trace[at] for at in routes[side]] for side in SIDES}
    made = {side: [value for op in ops[side] for value in op.output_values] for side in SIDES}
    if any(
        sum(v.storage_bytes // v.dtype.itemsize for v in made[s]) > _MOST_ELEMENTS for s in SIDES
    ):
        return None
    numbers = {}
    for side, graph in links.graphs.items():
        reads = np.flatnonzero(graph.have_role("read")[: max(routes[side], default=0)]).tolist()
        own[side].values(sorted({*routes[side], *reads}), made[side])
        numbers[side] = Numbers(list(_all_numbers(links, graph, routes[side], own[side])))
    a, b = (own[side].read(results[side]) for side in SIDES)
    wrong = _differing(a, b) if a.shape == b.shape else None
    sources = {}
    for side, graph in links.graphs.items():
        walk = _Walk(links, graph, own[side], numbers[other(side)])
        sources[side] = walk.back(routes[side], results[side], wrong)
    return Parting((a, b), wrong, sources, own)


def only_moves(op: Op) -> bool:
    return traits.functional_name(op.name) in replayable.REARRANGEMENTS


def _differing(a: Tensor, b: Tensor) -> Tensor:
    a, b = as_float64(a), as_float64(b)
    apart = (a - b).abs().masked_fill((a == b) | (a.isnan() & b.isnan()), 0).nan_to_num(math.inf)
    typical = float(a.abs().nan_to_num(0, 0).median()) if a.numel() else 0.0
    return apart > min(SAME_PROGRAM * typical, float(apart.max()) / 100 if a.numel() else 0)


def _is_plain(value: Value) -> bool:
    return value.dtype.is_floating_point and bool(value.numel) and not value.skipped


def _all_numbers(links: Links, graph: Graph, route: list[int], twin: Twin) -> Iterator[Tensor]:
    """Code that is written by hand spells out the steps inside the other side's fused ops."""
    for part in (part for index in route for part in graph.parts(index)):
        leaves = [v for v in part.inputs if v.writer is None and v.numel <= _SMALL_LEAF]
        is_new = not traits.is_exact(part.op)
        yield from map(twin.read, filter(_is_plain, leaves + part.output_values * is_new))
        if is_new and not links.linked[graph.side][part.op.index]:
            yield from steps_of(part, twin.read)


class _Walk:
    def __init__(self, links: Links, graph: Graph, twin: Twin, theirs: Numbers) -> None:
        self._graph, self._twin, self._theirs = graph, twin, theirs
        self._linked = links.linked[graph.side]
        self._marks: dict[tuple[Version, int], Tensor] = {}  # over each storage, by element size
        self._given: set[int] = set()  # ops that only move about what both sides were given

    def back(self, route: list[int], result: Value, wrong: Tensor | None) -> list[Source]:
        for op in map(self._graph.trace.__getitem__, route):
            inputs = (v for part in self._graph.parts(op.index) for v in part.dependencies)
            are_given = (v.writer is None or v.writer in self._given for v in inputs)
            if self._linked[op.index] or (traits.is_exact(op) and all(are_given)):
                self._given.add(op.index)
        self._mark(result, torch.ones(result.shape, dtype=torch.bool) if wrong is None else wrong)
        parts = (part for index in reversed(route) for part in self._graph.parts(index))
        return list(filter(None, map(self._step, parts)))[::-1]

    def _step(self, part: Part) -> Source | None:
        op, marked = part.op, {}
        earlier = {after: op.input_values[before] for before, after in op.written.items()}
        for at, value in zip(part.outputs, part.output_values, strict=True):
            if (marks := self._marks.get((value.version, value.dtype.itemsize))) is None:
                continue
            if (mask := marks.as_strided(value.shape, value.strides, value.offset)).any():
                marked[at] = mask.clone()
            is_partial = at in earlier and not value.fills_storage
            if is_partial and len(self._over(earlier[at])) == len(marks):  # what it left alone
                rest = marks.clone()
                _once(value, rest).fill_(False)
                self._over(earlier[at]).logical_or_(rest)
        if not marked:
            return None
        used = depended_on(part, self._twin.read, marked)
        inherited = [self._mark_if_new(value, mask) for value, mask in used.items()]
        return None if any(inherited) or op.index in self._given else Source(op, used)

    def _mark_if_new(self, value: Value, mask: Tensor) -> bool:
        if value.writer is None or value.writer in self._given or value.skipped or not value.numel:
            return False
        if not _is_plain(value):  # an index or a mask is new if the floats behind it are
            route = self._graph.upstream([value], lambda each: not _is_plain(each))
            parts = (part for index in route for part in self._graph.parts(index))
            floats = {each for part in parts for each in part.inputs if _is_plain(each)}
            wholes = ((each, torch.ones(each.shape, dtype=torch.bool)) for each in floats)
            return sum(self._mark_if_new(*each) for each in wholes) > 0
        mask = mask & self._theirs.lacks(self._twin.read(value))
        self._mark(value, mask)
        return bool(mask.any())

    def _mark(self, value: Value, mask: Tensor) -> None:
        marks = self._over(value)
        places = torch.arange(len(marks)).as_strided(value.shape, value.strides, value.offset)
        marks[places[mask]] = True

    def _over(self, value: Value) -> Tensor:
        size = value.dtype.itemsize
        if (value.version, size) not in self._marks:
            self._marks[value.version, size] = _unmarked(value.storage_bytes // size)
        return self._marks[value.version, size]


def _once(value: Value, marks: Tensor) -> Tensor:
    """An expanded dimension is one element in memory."""
    once = tuple(slice(None if stride else 1) for stride in value.strides)
    return marks.as_strided(value.shape, value.strides, value.offset)[once]


def _unmarked(count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.bool)
