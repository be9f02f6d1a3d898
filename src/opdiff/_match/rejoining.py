"""Runs twins only where the sides differ, if that is enough to show that they are one program.

Both twins start from one side's recorded values where the programs part. If they agree where the
same calls resume, those calls are linked after all. This can only show sameness: anything more
than float64's own noise is left to the whole twins, which also say where the programs differ.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from opdiff._check.twin import Twin
from opdiff._evidence.constants import argument_differences
from opdiff._evidence.metrics import gap, norm, same_bytes
from opdiff._findings import SIDES, Side
from opdiff._graph.graph import Graph
from opdiff._graph.versions import on_sides
from opdiff._match.links import Links
from opdiff._match.pairs import Pair, ValuePair, is_same_op
from opdiff._ops.numbers import as_bits, as_float64, is_inexact, unit
from opdiff._thresholds import SAME_CALL
from opdiff._trace import Op, Value
from opdiff._trace.schema import Table

# Shares of all the work, past which whole twins are the better bet.
_MOST_REWRITTEN, _MOST_UNLINKED = 0.5, 0.1


def _sizes(graph: Graph) -> Table:
    def size(form: int) -> float:
        op = graph.trace[form]
        return sum(value.numel for value in (*op.input_values, *op.output_values))

    found: Table = graph.trace.columns.by_form(size, float) * graph.have_role("compute", "move")
    return found


class Rejoining:
    """`links` is a copy, in which those calls are linked whose inputs are shown to be the same."""

    def __init__(self, links: Links, kept: Mapping[Side, Sequence[Value]]) -> None:
        self.links, self._walked, self._kept = copy.copy(links), links, kept
        # Equal bits linked some ops, and rounding may have hidden a difference there.
        self.links.linked = {
            side: own & links.graphs[side].have_role("allocation")
            for side, own in links.linked.items()
        }
        self._acts = {side: g.have_role("compute", "move") for side, g in links.graphs.items()}
        self._done = dict.fromkeys(SIDES, 0)
        self._shared: set[tuple[Side, int]] = set()

    def run(self) -> bool:
        """Whether it got to the end."""
        links, walked = self.links, self._walked
        if any(t.has_compiled_code for t in links.traces) or any(
            m.any() for m in links.marks.values()
        ):
            return False
        sizes = {side: _sizes(graph) for side, graph in links.graphs.items()}
        calls = np.flatnonzero(
            (walked.same_call | walked.linked["candidate"]) & ~links.linked["candidate"]
        )
        whole = sum(own.sum() for own in sizes.values())
        aligned = sizes["candidate"][calls] + sizes["reference"][links.partners["candidate"][calls]]
        if whole - aligned.sum() > _MOST_REWRITTEN * whole:
            return False
        self._starts = links.leaves.starts()
        self._twins = {side: Twin(links.graphs[side], self._starts[side]) for side in SIDES}
        room = _MOST_UNLINKED * whole
        for index, size in zip(calls.tolist(), aligned.tolist(), strict=True):
            pair = links.pair("candidate", index)
            if not (pair and self._rejoins(pair)) and (room := room - size) < 0:
                return False
        for side, graph in links.graphs.items():
            self._advance(side, len(graph.trace))
        return not any(twin.as_recorded or twin.has_chosen for twin in self._twins.values())

    def agree(self, values: ValuePair) -> bool:
        """Zeros and what is not finite may agree by chance, unless the runs have them too."""
        if values[0].shape != values[1].shape or any(value.skipped for value in values):
            return False
        for side, value in on_sides(values):
            self._share(side, [value])
        left, right = (self._twins[side].read(value) for side, value in on_sides(values))
        if not is_inexact(left.dtype) or not is_inexact(right.dtype):
            return left.dtype == right.dtype and as_bits(left).equal(as_bits(right))
        is_telling = 0 < norm(as_float64(left)) < np.inf or same_bytes(*values)
        return is_telling and gap(left, right) <= SAME_CALL

    def _rejoins(self, pair: Pair) -> bool:
        if any(op.index < self._done[side] for side, op in pair.sides):
            return False
        is_identical = self.links.identical[pair.candidate.index]
        if is_identical and (argument_differences(*pair.ops) or not is_same_op(pair, False)):
            return False
        for side, op in pair.sides:
            self._advance(side, op.index)
        if not all(self._are_same(v, pair.candidate) for v in pair.inputs + pair.overwritten):
            return False
        for side, op in pair.sides:
            self.links.linked[side][op.index] = True
        return True

    def _are_same(self, values: ValuePair, reader: Op) -> bool:
        links = self.links
        if links.are_linked(*values):
            return True
        if any(links.graphs[side].is_scratch(value) for side, value in on_sides(values)):
            return True
        if (data := links.outside_data(*values)) and links.leaves.are_same(data, reader, 0.0):
            return True
        return self.agree(values)

    def _advance(self, side: Side, stop: int) -> None:
        graph, start = self.links.graphs[side], self._done[side]
        if stop <= start:
            return
        self._done[side] = stop
        pending = np.flatnonzero(~self.links.linked[side][start:stop]) + start
        indices = pending[self._acts[side][pending]].tolist()
        for index in indices:
            self._share(side, graph.trace[index].input_values)
        for _ in self._twins[side].play(indices, self._kept[side] if indices else ()):
            pass

    def _share(self, side: Side, values: Iterable[Value]) -> None:
        """Of what linked ops wrote, both twins read the more precise side's numbers."""
        for writer in {value.writer for value in values if value.writer is not None}:
            if (side, writer) in self._shared or not self.links.linked[side][writer]:
                continue
            self._shared.add((side, writer))
            pair = self.links.pair(side, writer)
            for both in pair.outputs if pair else ():
                taker = int(unit(both[1].dtype) >= unit(both[0].dtype))
                if not same_bytes(*both):
                    borrowed = self._starts[SIDES[taker]].borrowed
                    borrowed[both[taker].version] = both[taker], both[1 - taker]
