"""Holds a compiled graph's outputs to those of its eager twin, where both are only sketches."""

import math

from opdiff._blame.compiled.findings import other_draw, wrong_number
from opdiff._blame.ledger import Ledger
from opdiff._evidence.bounds import margin
from opdiff._evidence.distances import Distance, described, distance, is_close
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Finding
from opdiff._graph.calls import Pass, pass_ending_at
from opdiff._graph.graph import UNINITIALISED, Graph, garbage_read_by
from opdiff._graph.versions import Taint, inputs_of
from opdiff._match.errors import Errors
from opdiff._match.pairs import ValuePair
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Value


class SketchedGraphs:
    def __init__(self, graph: Graph, ledger: Ledger, tolerance: Tolerance) -> None:
        self._graph, self._side, self._ledger, self._tolerance = (
            graph,
            graph.side,
            ledger,
            tolerance,
        )
        self._rounding = Errors({graph.side: graph})  # what the twin's own rounding may come to
        self._garbage, self._drawn = Taint(), Taint()
        self._first_draw: Op | None = None

    def judge(self, end: Op) -> Finding | None:
        call = pass_ending_at(self._graph.trace, end)
        self._follow_twin(call)
        self._ledger.compared += bool(distance_from_eager(call))
        for twin, seen, _ in sorted(call.outputs, key=lambda output: output.twin.version[1]):
            apart = distance(twin, seen) if twin.shape == seen.shape else Distance(math.inf)
            if self._is_garbage(twin):
                self._ledger.skipped[f"output of a compiled graph: {UNINITIALISED}"] += 1
            elif apart is None:
                self._note_unread(call, twin, seen)
            elif self._is_off((twin, seen), apart, self._rounding.of(self._side, twin)):
                if self._first_draw and self._drawn.reaches([(self._side, twin)]):
                    return other_draw(self._graph, self._first_draw)
                facts = f"Its output and eager's {described(twin, seen, apart)}."
                if twin.shape != seen.shape:
                    facts = f"Its output is {seen}, where eager's is {twin}."
                return estimated_fault(self._graph, call, twin, apart, f"is wrong. {facts}")
        return wrong_number(self._graph, call)

    def _note_unread(self, call: Pass, twin: Value, seen: Value) -> None:
        reason = seen.skipped or twin.skipped
        self._ledger.skipped[f"output of a compiled graph: {reason}"] += 1
        if not (seen.is_sketched or twin.is_sketched):  # a view of what another output holds
            self._ledger.doubts.append(
                f"An output of the {self._side}'s compiled graph at {call.end.source} could not "
                f"be compared ({reason})"
            )

    def _follow_twin(self, call: Pass) -> None:
        side = self._side
        for op in (self._graph.trace[index] for index in call.twin):
            if traits.role(op) in ("compute", "move"):
                self._rounding.predict(side, op)
                sources = inputs_of((side, op))
                if garbage_read_by(op) or self._garbage.reaches(sources):
                    self._garbage.add_op(side, op)
                draws = op.rng is not None and not call.end.arguments.get("same_stream")
                if draws or self._drawn.reaches(sources):
                    self._first_draw = self._first_draw or op
                    self._drawn.add_op(side, op)

    def _is_garbage(self, twin: Value) -> bool:
        return twin.state != "initialised" or self._garbage.reaches([(self._side, twin)])

    def _is_off(self, values: ValuePair, apart: Distance, expected: float) -> bool:
        if apart.is_identical or values[0].shape != values[1].shape:
            return not apart.is_identical
        if self._tolerance.is_given:
            return not is_close(values, apart, self._tolerance)
        if not is_inexact(values[1].dtype):
            return not expected or apart.relative > 0.25
        rounding = max(unit(value.dtype) for value in values)
        return apart.relative > margin(rounding) * max(expected, rounding) + apart.floor


def estimated_fault(graph: Graph, call: Pass, twin: Value, apart: Distance, what: str) -> Finding:
    op = graph.writer(twin) if twin.writer in call.twin else None
    message = (
        f"The {graph.side}'s compiled graph ({call.begin.arguments.get('backend')}) {what} "
        "The fault is in this op, or in one before it in the graph."
    )
    details = {"estimate": apart.to_dict()}
    return Finding.at(op or call.end, graph.side, "compiler", message, details=details)


def distance_from_eager(call: Pass) -> float:
    found = (distance(twin, seen) for twin, seen, _ in call.outputs)
    return max((apart.relative for apart in found if apart), default=0.0)
