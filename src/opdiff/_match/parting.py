"""Where two programs part, element by element.

From the wrong elements of a result, each side is walked back to the numbers that the other side has
too, in whatever op, layout or batch row. An op that makes new numbers from those alone is a source,
unless its line is fair: somewhere, the numbers that it makes lead on to shared ones.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._check.inside import depended_on, steps_of
from opdiff._check.replay import CannotReplay, Reader, bind, obstacle
from opdiff._check.twin import Twin
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part
from opdiff._match.links import Links
from opdiff._match.numbers import Numbers, Sample, sample_of
from opdiff._match.pairs import ValuePair
from opdiff._match.twins import Twins
from opdiff._ops import layers, replayable, traits
from opdiff._ops.numbers import as_float64, is_raw
from opdiff._ops.tables import names
from opdiff._thresholds import SAME_PROGRAM
from opdiff._trace import Op, Value, Version

_MOST_NUMBERS = 1 << 21  # of one side's twin. Past that, they are sampled
_MOST_ELEMENTS, _MOST_OPS = 1 << 30, 50_000  # the walk holds a byte for each element
MASKED = 1e4
_RESHAPES = names("view _unsafe_view reshape flatten squeeze unsqueeze alias detach")
_SMALL_LEAF = 1 << 16  # such as a table, which the other side may compute


class Source(NamedTuple):
    """`used` has the elements of each input that its wrong outputs depend on.

    Of those inputs, the other side lacks the `new` ones.
    """

    op: Op
    used: dict[Value, Tensor]
    new: list[Value]


class Way(NamedTuple):
    """One side's way to the result.

    Attributes:
        route: all the ops that lead to it, and those that hand numbers to Python.
        size: how many elements they write.
        own: the ops whose numbers the other side lacks, in order.
        sources: those of them that start from shared numbers.
    """

    value: Value
    exact: Tensor
    route: list[int]
    size: int
    own: list[Source]
    sources: list[Source]
    walk: "Walk"


class Parting(NamedTuple):
    """`wrong` has the result's elements that differ, if both sides' have one shape."""

    ways: dict[Side, Way]
    wrong: Tensor | None
    twins: Twins


def route_to(graph: Graph, values: Iterable[Value]) -> list[int]:
    route = graph.upstream(values)
    reads = np.flatnonzero(graph.have_role("read")[: max(route, default=0)]).tolist()
    return sorted({*route, *reads})


def parting_behind(
    links: Links, twins: Twins, values: ValuePair, right: Sequence[ValuePair] = ()
) -> Parting | None:
    """None where the way to the result is too long to hold in memory.

    The results that are `right` show more lines to be fair, and are followed where that is cheap.
    """
    results, graphs = dict(zip(SIDES, values, strict=True)), links.graphs
    routes = {side: route_to(graphs[side], [results[side]]) for side in SIDES}
    are_known = all(v.numel and not (v.skipped or is_raw(v.dtype)) for v in values)
    if not are_known or max(map(len, routes.values())) > _MOST_OPS:
        return None
    sizes = {side: _size(graphs[side], routes[side]) for side in SIDES}
    if max(sizes.values()) > _MOST_ELEMENTS:
        return None
    thinning = max(sizes.values()) // _MOST_NUMBERS + 1
    wider = {
        side: route_to(graphs[side], [results[side], *(each[at] for each in right)])
        for at, side in enumerate(SIDES)
    }
    if max(map(len, wider.values())) > _MOST_OPS or any(
        _size(graphs[side], wider[side]) > min(thinning * _MOST_NUMBERS, _MOST_ELEMENTS)
        for side in SIDES
    ):
        wider = routes
    played = {
        side: _play(links, side, twin, wider[side], results[side], thinning)
        for side, twin in twins.fresh().items()
    }
    a, b = (played[side].exact for side in SIDES)
    wrong, ways = _differing(a, b) if a.shape == b.shape else None, {}
    for side, (exact, samples, _) in played.items():
        walk = Walk(links, side, wider[side], samples, played[other(side)].numbers)
        route, result = routes[side], results[side]
        own = walk.back(result, _everything(result) if wrong is None else wrong)
        sources = _sources(own, walk.fair_ops()) or _sources(own, set())
        ways[side] = Way(result, exact, route, sizes[side], own, sources, walk)
    return Parting(ways, wrong, twins)


def only_moves(op: Op) -> bool:
    return traits.functional_name(op.name) in replayable.REARRANGEMENTS


def only_reshapes(op: Op) -> bool:
    return op.name in _RESHAPES or traits.role(op) == "move"


def is_plain(value: Value) -> bool:
    return value.dtype.is_floating_point and bool(value.numel) and not value.skipped


def has_numbers(value: Value) -> bool:
    return is_plain(value) or (value.dtype.is_complex and bool(value.numel) and not value.skipped)


def _size(graph: Graph, route: list[int]) -> int:
    """An expanded input costs what it seems to hold."""
    ops = [graph.trace[index] for index in route]
    expanded = (v.numel for op in ops for v in op.input_values if v.numel > _elements(v))
    return sum(_elements(value) for op in ops for value in op.output_values) + sum(expanded)


def _elements(value: Value) -> int:
    return value.storage_bytes // value.dtype.itemsize


def _differing(a: Tensor, b: Tensor) -> Tensor:
    a, b = as_float64(a), as_float64(b)
    apart = (a - b).abs().masked_fill_((a == b) | (a.isnan() & b.isnan()), 0).nan_to_num_(math.inf)
    typical = float(a.flatten()[:: a.numel() // 9973 + 1].abs().nan_to_num(0, 0).median())
    return apart > min(SAME_PROGRAM * typical, float(apart.max()) / 100)


def in_one_row(parting: Parting, side: Side) -> list[Source]:
    """The way to the first wrong row alone, which says best what operand differs."""
    way, wrong = parting.ways[side], parting.wrong
    if wrong is None or wrong.dim() < 2:
        return way.own
    rows = wrong.any(-1, keepdim=True)
    return way.walk.back(way.value, wrong & (rows.flatten().cumsum(0) == 1).view(rows.shape))


class _Played(NamedTuple):
    exact: Tensor
    samples: dict[Value, Sample]  # of what unlinked ops wrote
    numbers: Numbers


def _play(
    links: Links, side: Side, twin: Twin, route: list[int], result: Value, thinning: int
) -> _Played:
    """Code that is written by hand spells out the steps inside the other side's fused ops."""
    graph, samples, every, met = links.graphs[side], {}, list[Sample](), set[Value]()
    for op in twin.play(route, keeping=[result]):
        is_new, is_open = not traits.is_exact(op), not links.linked[side][op.index]
        for part in graph.parts(op.index) if op.output_values else ():
            leaves = {v for v in part.inputs if v.writer is None and v.numel <= _SMALL_LEAF} - met
            every += (sample_of(twin.read(v), thinning) for v in filter(has_numbers, leaves))
            met |= leaves
            for value in filter(has_numbers, part.output_values * (is_new or is_open)):
                samples[value] = sample_of(twin.read(value), thinning)
                every += [samples[value]] * is_new
            is_costly = thinning > 1 and traits.functional_name(op.name) in replayable.MATMULS
            if is_new and is_open and not is_costly:
                every += (sample_of(step, thinning) for step in inner_steps(part, twin.read))
    return _Played(twin.read(result), samples, Numbers(every, thinning))


def inner_steps(part: Part, read: Reader) -> list[Tensor]:
    if part.op.name in layers.STEPS and not obstacle(part.op):
        with contextlib.suppress(CannotReplay, RuntimeError, TypeError, ValueError, LookupError):
            return layers.STEPS[part.op.name](**bind(part, read, wide=True))
    return steps_of(part, read)


class _Marks:
    """Truth values over the elements of each storage. A complex one has two, as its views do."""

    def __init__(self) -> None:
        self.held: dict[tuple[Version, int], Tensor] = {}

    def of(self, value: Value) -> Tensor | None:
        """None where none is set."""
        if (whole := self.held.get(_place(value))) is None:
            return None
        mask = _window(value, whole)
        mask = mask.any(-1) if value.dtype.is_complex else mask[..., 0]
        return mask if mask.any() else None

    def add(self, value: Value, mask: Tensor) -> None:
        for dim, stride in enumerate(value.strides):
            mask = mask if stride else mask.any(dim, keepdim=True)
        _once(value, self._made(value)).logical_or_(mask[..., None])

    def carry(self, start: Value, end: Value, written: Value) -> None:
        """From one version of a storage to another, but for the part that lies between them."""
        marks = self.held.get(_place(start))
        if marks is not None and len(marks) == end.storage_bytes // _place(end)[1]:
            rest = marks.clone()
            _once(written, rest).fill_(False)
            self._made(end).logical_or_(rest)

    def _made(self, value: Value) -> Tensor:
        if (place := _place(value)) not in self.held:
            self.held[place] = torch.zeros(value.storage_bytes // place[1], dtype=torch.bool)
        return self.held[place]


def _place(value: Value) -> tuple[Version, int]:
    """Its storage, and how many bytes each mark stands for."""
    return value.version, value.dtype.itemsize >> value.dtype.is_complex


def _window(value: Value, marks: Tensor) -> Tensor:
    width = 1 + value.dtype.is_complex
    strides = [width * stride for stride in value.strides]
    return marks.as_strided((*value.shape, width), (*strides, 1), width * value.offset)


def _once(value: Value, marks: Tensor) -> Tensor:
    """An expanded dimension is one element in memory."""
    return _window(value, marks)[tuple(slice(None if stride else 1) for stride in value.strides)]


def _partly_written(part: Part) -> Iterator[tuple[Value, Value]]:
    for before, after in part.op.written.items():
        value = part.op.output_values[after]
        if after in part.outputs and value.numel and not value.fills_storage:
            yield part.op.input_values[before], value


class Walk:
    def __init__(
        self,
        links: Links,
        side: Side,
        route: list[int],
        samples: dict[Value, Sample],
        theirs: Numbers,
    ) -> None:
        self.graph, self._linked, self._route = links.graphs[side], links.linked[side], route
        self.theirs, self._lacking = theirs, _Marks()
        self._shared: dict[Value, Tensor] = {}
        self._given: set[int] = set()  # ops that only move about what both sides were given
        for op in map(self.graph.trace.__getitem__, route):
            self._note_lacking(op, samples)

    def back(self, result: Value, wrong: Tensor) -> list[Source]:
        """The ops whose numbers the other side lacks and that lead to these elements, in order."""
        own, marks = [], _Marks()
        if not self._mark(marks, result, wrong) and self.graph.side == "candidate":
            marks.add(result, wrong)  # the reference has these numbers, but goes on from them
        for part, marked in self._backwards(marks):
            if used := self._used(part, marked):
                new = [v for value in used for v in self._mark(marks, value, used[value])]
                own.append(Source(part.op, used, new))
        return own[::-1]

    def is_shared(self, index: int) -> bool:
        """Whether the other side has all that the op made."""
        values = self.graph.trace[index].output_values
        return bool(self._linked[index]) or (
            any(value in self._shared for value in values)
            and all(self._lacking.of(value) is None for value in values)
        )

    def fair_ops(self) -> set[int]:
        """All runs of an expression whose lacking numbers lead, in any run, to shared ones."""
        fair, marks, expressions = set(), _Marks(), self._expressions()
        for part, marked in self._backwards(marks):
            if marked:
                fair.add(expressions[part.op.index])
            if any(self._lacking.of(value) is not None for value in part.inputs):
                for at, value in zip(part.outputs, part.output_values, strict=True):
                    if value in self._shared:
                        sizes = value.peek().abs()  # a masked element says nothing of its inputs
                        shared = self._shared[value] & (sizes > 0) & (sizes < MASKED)
                        marked[at] = marked.get(at, False) | shared
                for value, mask in self._used(part, marked, is_certain=True).items():
                    # A NaN in one row gives every row a derivative, but leads to no number.
                    is_nan = value.peek().isnan() if is_plain(value) else torch.tensor(False)
                    self._mark(marks, value, mask & ~is_nan)
        return {index for index, expression in expressions.items() if expression in fair}

    def _expressions(self) -> dict[int, Hashable]:
        """Several ops of one name on a line are told apart by their order."""
        found: dict[int, Hashable] = {}
        ops = map(self.graph.trace.__getitem__, self._route)
        for _, run in itertools.groupby(ops, lambda op: (op.site, op.stack)):
            counts = Counter[Hashable]()
            for op in run:
                counts[line := line_of(op)] += 1
                found[op.index] = line, op.stack[-1:], counts[line]
        return found

    def _backwards(self, marks: _Marks) -> Iterator[tuple[Part, dict[int, Tensor]]]:
        """Each part, with what is marked of its outputs by then."""
        for index in (each for each in reversed(self._route) if each not in self._given):
            for part in self.graph.parts(index):
                masks = zip(part.outputs, map(marks.of, part.output_values), strict=True)
                yield part, {at: mask for at, mask in masks if mask is not None}
                for before, after in _partly_written(part):
                    marks.carry(after, before, after)
            for value in self.graph.trace[index].output_values:
                if value.writer == index:
                    marks.held.pop(_place(value), None)

    def _note_lacking(self, op: Op, samples: dict[Value, Sample]) -> None:
        parts = self.graph.parts(op.index)
        inputs = (value for part in parts for value in part.dependencies)
        if self._linked[op.index] or (traits.is_exact(op) and all(map(self._is_given, inputs))):
            self._given.add(op.index)
            return
        for part in parts:
            for before, after in _partly_written(part):
                self._lacking.carry(before, after, after)
            for value in filter(samples.__contains__, part.output_values):
                lacking, shared = self.theirs.look_up(samples.pop(value))
                if value.dtype.is_complex:
                    lacking, shared = lacking.any(-1), shared.all(-1)
                if lacking.any():
                    self._lacking.add(value, lacking)
                if shared.any() and not traits.is_exact(op):
                    self._shared[value] = shared

    def _is_given(self, value: Value) -> bool:
        return value.writer is None or value.writer in self._given

    def _used(
        self, part: Part, marked: dict[int, Tensor], *, is_certain: bool = False
    ) -> dict[Value, Tensor]:
        """Without a derivative, all elements may be used, and none is certain to be."""
        if not marked:
            return {}
        everything = {value: _everything(value) for value in part.inputs}
        is_whole = len(marked) == len(part.outputs) and all(m.all() for m in marked.values())
        is_simple = sum(not self._is_given(value) for value in part.inputs) < 2
        masks = (self._lacking.of(value) for value in part.inputs)
        is_simple = is_simple or all(mask is not None and mask.all() for mask in masks)
        if is_whole and is_simple and not _may_ignore_some(part):
            return everything
        found = depended_on(part, marked)
        return found if is_certain else everything | found

    def _mark(self, marks: _Marks, value: Value, mask: Tensor) -> list[Value]:
        """Only elements that the other side lacks. Returns the values that had any."""
        if self._is_given(value) or value.skipped or not value.numel:
            return []
        if not has_numbers(value):  # an index or a mask is new if the floats behind it are
            route = self.graph.upstream([value], lambda each: not has_numbers(each))
            parts = (part for index in route for part in self.graph.parts(index))
            floats = {each for part in parts for each in part.inputs if has_numbers(each)}
            return [v for each in floats for v in self._mark(marks, each, _everything(each))]
        if (lacking := self._lacking.of(value)) is None or not (mask := mask & lacking).any():
            return []
        marks.add(value, mask)
        return [value]


def _may_ignore_some(part: Part) -> bool:
    """As a loss does padding's, by its labels or by a mask."""
    if traits.is_exact(part.op) or not all(map(has_numbers, part.inputs)):
        return True
    is_product = traits.functional_name(part.op.name) == "aten.mul"
    return is_product and not all(value.peek().all() for value in part.inputs)


def line_of(op: Op) -> Hashable:
    """The same for every run of one expression."""
    return op.source, op.name, repr(traits.scalar_arguments(op))


def _sources(own: list[Source], fair: set[int]) -> list[Source]:
    """An op that only moves numbers about makes none."""
    found, tainted = list[Source](), set[int]()
    for each in own:
        inherits = any(value.storage in tainted for value in each.new)
        if not (inherits or only_moves(each.op) or each.op.index in fair):
            found.append(each)
        if inherits or (found and found[-1] is each):
            tainted.update(value.storage for value in each.op.output_values)
    return found


def _everything(value: Value) -> Tensor:
    return torch.ones((), dtype=torch.bool).expand(value.shape)
