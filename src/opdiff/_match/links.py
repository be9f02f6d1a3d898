"""Which values of two runs are one quantity, as shown by the same ops on the same leaves."""

import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from opdiff._evidence.distances import is_measurable, sketched_source
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Side
from opdiff._findings.alignment import Alignment
from opdiff._findings.packed import Differences, Estimates
from opdiff._graph.graph import Graph, Route
from opdiff._graph.versions import on_sides
from opdiff._match.align.rows import Rows
from opdiff._match.leaves import Leaves
from opdiff._match.pairs import Pair, ValuePair
from opdiff._trace import Op, Value
from opdiff._trace.schema import FROM_FILTERED_OPS, NONE


class Mark(enum.IntFlag):
    """What sets a pair of ops apart. It is for blame to say whether that matters."""

    ARGUMENT = enum.auto()
    DATA = enum.auto()
    DRAW = enum.auto()
    GARBAGE = enum.auto()  # it reads uninitialised memory
    JUMP = enum.auto()  # its outputs are further apart than its inputs explain
    OUTSIDE = enum.auto()  # of the given tolerance
    FLIP = enum.auto()  # rounding made the sides choose differently


class Links:
    """All columns are by op index.

    Attributes:
        can_be_rerun: whether both traces hold all that twins need.
        partners: the op of the other side that each is aligned with, or `NONE`.
        linked: whether it computes the same quantity as its partner.
        same_call: for the candidate's ops that are not linked, whether only inputs may differ.
        identical: for the candidate's ops, whether their outputs have their partners' elements.
        marks: what sets each op apart.
        facts: for the candidate's marked ops, what differs.
        blind: the candidate's ops that cannot be replayed, and do as their partners do.
        pinned: the candidate's ops whose scalars differ from their partners', yet mean the same.
        branches: the candidate's ops that hand Python another whole number or truth value.
        rerouted: the candidate's ops that follow a choice which the sides made differently.
        first_rerouting: the first of those whose indices or shape differ.
        is_rewritten: whether the sides differ in more than arguments, data and random numbers.
    """

    def __init__(self, graphs: Mapping[Side, Graph], rows: Rows) -> None:
        self.graphs, self.rows = graphs, rows
        self.traces = graphs["reference"].trace, graphs["candidate"].trace
        self.can_be_rerun = all(t.level == "full" and not t.is_imported for t in self.traces)
        counts = {side: len(graph.trace) for side, graph in graphs.items()}
        self.partners = {side: np.full(count, NONE, np.int32) for side, count in counts.items()}
        paired = rows[(rows.reference != NONE) & (rows.candidate != NONE)]
        self.partners["reference"][paired.reference] = paired.candidate
        self.partners["candidate"][paired.candidate] = paired.reference
        self.same_code = np.zeros(counts["candidate"], bool)
        self.same_code[paired.candidate] = paired.same_code
        self.linked = {side: np.zeros(count, bool) for side, count in counts.items()}
        self.same_call = np.zeros(counts["candidate"], bool)
        self.identical = np.zeros(counts["candidate"], bool)
        self.marks = {side: np.zeros(count, np.uint16) for side, count in counts.items()}
        self.facts: dict[tuple[int, Mark], Any] = {}
        self.blind: list[int] = []
        self.pinned: list[int] = []
        self.branches: list[int] = []
        self.rerouted = np.zeros(counts["candidate"], bool)
        self.first_rerouting = counts["candidate"]
        self.is_rewritten = False
        self.have_the_same_steps = len({trace.steps for trace in self.traces}) == 1
        self.leaves = Leaves(graphs)
        self.alignment = Alignment.of(rows.reference, rows.candidate)
        self.differences, self.estimates = Differences(), Estimates()
        self.not_replayed: Counter[str] = Counter()
        self.by_statistics = 0  # pairs
        self.notes: list[str] = []

    def pair(self, side: Side, index: int, tolerance: Tolerance | None = None) -> Pair | None:
        if (partner := int(self.partners[side][index])) == NONE:
            return None
        a, b = (index, partner) if side == "reference" else (partner, index)
        ops = self.graphs["reference"].trace[a], self.graphs["candidate"].trace[b]
        return Pair(*ops, bool(self.same_code[b]), tolerance or Tolerance())

    def are_linked(self, reference: Value, candidate: Value, *, anywhere: bool = False) -> bool:
        """Whether both are the same view of what linked ops wrote, or `anywhere` in it."""
        if reference.shape != candidate.shape and not anywhere:
            return False
        if self._are_written_alike(reference, candidate, anywhere):
            return True
        left, right = self.routes(reference, candidate)
        is_alike = anywhere or left.spelling == right.spelling
        return is_alike and self._are_written_alike(left.base, right.base, anywhere)

    def routes(self, reference: Value, candidate: Value) -> tuple[Route, Route]:
        return self.graphs["reference"].route(reference), self.graphs["candidate"].route(candidate)

    def outside_data(self, reference: Value, candidate: Value) -> ValuePair | None:
        """The tensors from outside the recording that both are the same view of, if they are."""
        left, right = self.routes(reference, candidate)
        bases = left.base, right.base
        # Ops that were filtered out may have left a weight as it was on one side.
        is_after_a_gap = any(base.label.endswith(FROM_FILTERED_OPS) for base in bases)
        if not is_after_a_gap and any(base.writer is not None for base in bases):
            return None
        if left.spelling != right.spelling or left.base.shape != right.base.shape:
            return None
        is_slice = left.base.numel > 4 * reference.numel and reference.shape == candidate.shape
        options = [(reference, candidate)] * is_slice + [(left.base, right.base)]
        sources = (sketched_source(self.graphs[s].trace, v) for s, v in on_sides(options[-1]))
        options.append((next(sources), next(sources)))
        known = (v for v in options if v[0].shape == v[1].shape and all(map(is_measurable, v)))
        return next(known, options[0])

    def _are_written_alike(self, reference: Value, candidate: Value, anywhere: bool) -> bool:
        index = candidate.writer
        if index is None or reference.writer is None or not self.linked["candidate"][index]:
            return False
        if self.partners["candidate"][index] != reference.writer:
            return False
        ops = (
            self.graphs["reference"].trace[reference.writer],
            self.graphs["candidate"].trace[index],
        )
        return any(
            (a.storage, b.storage) == (reference.storage, candidate.storage)
            and (anywhere or _same_place(reference, a, candidate, b))
            for a, b in _outputs_of(*ops).get(candidate.storage, ())
        )


@functools.lru_cache(256)
def _outputs_of(reference: Op, candidate: Op) -> dict[int, list[ValuePair]]:
    """By the candidate's storage."""
    found = defaultdict(list)
    for values in Pair(reference, candidate, True, Tolerance()).all_outputs:
        found[values[1].storage].append(values)
    return found


def _same_place(left: Value, left_output: Value, right: Value, right_output: Value) -> bool:
    if (left.serial, right.serial) == (left_output.serial, right_output.serial) and (
        left.shape == left_output.shape
    ):
        return True
    return all(
        (a.shape, a.strides, a.offset) == (b.shape, b.strides, b.offset)
        for a, b in ((left, right), (left_output, right_output))
    )
