"""Chooses the ops whose tensors a second recording should store, so that they can be replayed."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence

from opdiff._findings import Finding, Side, Zoom
from opdiff._match.align import Row, Rows
from opdiff._match.pairs import ops_in
from opdiff._ops import traits
from opdiff._trace import Op, Trace, Value, Version
from opdiff._trace.filters import Numbers
from opdiff._trace.model import GRAPH_BUFFER
from opdiff._trace.sketches import LARGEST_WHOLE

_SHARE_OF_A_FULL_TRACE = 0.03
_SMALLEST_BUDGET = 8 << 20
_MOST_KEPT = 8  # budgets
_FINDINGS, _NEIGHBOURS, _MOST_OPS = 3, 24, 96


def _size(value: Value) -> int:
    elements = (size for size, stride in zip(value.shape, value.strides, strict=False) if stride)
    size = value.dtype.itemsize
    for count in elements:
        size *= count
    return size


class _Side:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.size = trace, 0
        self.chosen: set[int] = set()
        self._counted: set[Version] = set()
        self._buffers: list[int] = []
        sizes: dict[int, int] = {}  # by storage, for data from outside
        written = 0
        for op in trace:
            if op.name == GRAPH_BUFFER:
                self._buffers.append(op.index)
            written += sum(_size(v) for v in op.output_values if v.writer == op.index)
            sizes |= {v.storage: _size(v) for v in op.input_values if v.writer is None}
        self.budget = max(
            _SHARE_OF_A_FULL_TRACE * (written + sum(sizes.values())), _SMALLEST_BUDGET
        )

    def cost(self, op: Op) -> int:
        sizes = {v.version: _size(v) for v in _values(op) if v.version not in self._counted}
        return sum(size for size in sizes.values() if size > LARGEST_WHOLE)

    def add(self, op: Op) -> None:
        self.size += self.cost(op)
        self._counted |= {value.version for value in _values(op)}
        self.chosen.add(op.index)

    def keep_the_last_zoom(self) -> None:
        """Or what it cleared would be suspect again. A trace that began in full holds far more."""
        ops = [op for op in self.trace if not any(value.is_sketched for value in _values(op))]
        ops = [op for op in ops if traits.role(op) == "compute" and self.cost(op)]
        if sum(map(self.cost, ops)) <= _MOST_KEPT * self.budget:
            for op in ops:
                self.add(op)

    def zoom(self) -> Zoom:
        """The recorder does not count a graph's buffers, since not every level has them."""
        numbers = (index - bisect.bisect(self._buffers, index) for index in self.chosen)
        windows = Numbers.joined(range(number, number + 1) for number in numbers)
        words = next((note.get("words") for note in self.trace.notes("command")), None)
        command = tuple(map(str, words)) if isinstance(words, list) else None
        return Zoom(str(windows), self.size, command)


def _values(op: Op) -> Iterator[Value]:
    return itertools.chain(op.input_values, op.output_values)


def plan_zoom(
    traces: Mapping[Side, Trace],
    rows: Rows,
    findings: Sequence[Finding],
    doubtful: Sequence[Row],
) -> dict[Side, Zoom]:
    """The suspects, their neighbours, and then one op of each line that came near its bound."""
    sides = {side: _Side(trace) for side, trace in traces.items()}
    suspects = [_around(rows, finding) for finding in findings[:_FINDINGS] if finding.is_unsettled]
    wanted = [near[0] for near in suspects if near]
    needed = wanted[:1]
    wanted += itertools.chain.from_iterable(near[1:] for near in suspects)
    # There are always more doubtful ops, so once a finding has had its zoom they ask for no other.
    has_zoomed = any(t.level == "sketch" and t.holds_large_tensors for t in traces.values())
    worth_a_pass = set(wanted if findings and has_zoomed else [*wanted, *doubtful])
    is_news = False
    for row in (*wanted, *doubtful):
        in_row = ops_in(row, *traces.values())
        ops = {side: op for side, op in in_row.items() if traits.role(op) != "read"}
        fits = all(sides[s].size + sides[s].cost(op) <= sides[s].budget for s, op in ops.items())
        has_room = len(sides["candidate"].chosen) < _MOST_OPS
        if row in needed or (fits and has_room):
            for side, op in ops.items():
                sides[side].add(op)
                is_news |= row in worth_a_pass and any(value.is_sketched for value in _values(op))
    for own in sides.values() if has_zoomed and is_news else ():
        own.keep_the_last_zoom()
    found = {name: side.zoom() for name, side in sides.items() if side.trace.level == "sketch"}
    return {name: zoom for name, zoom in found.items() if zoom.ops} if is_news else {}


def _around(rows: Rows, finding: Finding) -> list[Row]:
    """Its own row first. Where the sides ran other ops, any of those near it may be the one."""
    column = rows.reference if finding.side == "reference" else rows.candidate
    if not len(found := (column == finding.index).nonzero()[0]):
        return []
    at, reach = int(found[0]), _NEIGHBOURS if finding.cause == "structure" else 2
    first = max(at - reach, 0)
    near = list(rows[first : at + reach + 1])
    order = sorted(range(len(near)), key=lambda i: (i != at - first, _is_paired(near[i])))
    return [near[i] for i in order]


def _is_paired(row: Row) -> bool:
    return row.reference is not None and row.candidate is not None
