"""Holds a compiled graph's outputs to the other side's, and to those of its own eager twin."""

import math
from collections.abc import Callable

from opdiff._findings import Finding, Side
from opdiff._judge.compiled.calls import Pass, pass_ending_at
from opdiff._judge.compiled.findings import other_draw, wrong_number
from opdiff._judge.compiled.judge import CompiledJudge
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.estimates import Distance, described, distance
from opdiff._judge.garbage import UNINITIALISED, reads_raw_garbage
from opdiff._judge.ledger import Ledger
from opdiff._judge.lineage import Taint, inputs_of
from opdiff._judge.metrics import Tolerance
from opdiff._judge.pairs import ValuePair
from opdiff._judge.sketched.bounds import margin
from opdiff._judge.sketched.errors import Errors
from opdiff._judge.sketched.pairs import SketchedPair
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Value

IsClose = Callable[[ValuePair, Distance], bool]


class _Catcher(Ledger):
    """Holds a finding back, since a graph that does just what the other side's does is no news."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.doubts, self.notes = ledger.doubts, ledger.notes
        self.caught: list[Finding] = []

    def add(self, finding: Finding) -> None:
        self.caught.append(finding)


class CompiledOutputs:
    """`is_close` is the tolerance, if one is given."""

    def __init__(
        self,
        flows: dict[Side, Dataflow],
        ledger: Ledger,
        tolerance: Tolerance,
        is_close: IsClose | None,
    ) -> None:
        self._flows, self._ledger, self._is_close = flows, ledger, is_close
        self._catcher = _Catcher(ledger)
        self._judges = {
            side: CompiledJudge(flow, self._catcher, tolerance)
            for side, flow in flows.items()
            if flow.trace.level == "full"
        }
        self._rounding = Errors(flows)  # what the twin's own rounding may come to
        self._garbage, self._drawn = Taint(), Taint()
        self._draws: dict[Side, Op] = {}

    def judge(
        self, ops: dict[Side, Op], pair: SketchedPair | None, inherited: Callable[[Value], float]
    ) -> list[Finding]:
        """`inherited` is how far one of the candidate's twin values is from the reference's."""
        calls = {side: pass_ending_at(self._flows[side].trace, op) for side, op in ops.items()}
        for side, call in calls.items():
            self._follow_twin(side, call)
        own = {side: self._against_twin(side, call) for side, call in calls.items()}
        found = [finding for finding in own.values() if finding]
        if pair is None or pair.skipped or len(pair.outputs) < len(pair.candidate.output_values):
            for side, call in calls.items():
                self._count_alone(side, call)
            return found
        self._ledger.compared_pair(pair)
        changed = self._changed(pair, inherited)
        if changed:
            return found or [self._change_finding(calls["candidate"], *changed)]
        largest = max((apart.relative for _, apart in pair.distances), default=0.0)
        news = [f for f in found if f.cause != "random" and largest > self._size(calls[f.side]) / 2]
        if found and not news:
            where = f"{found[0].op} at {found[0].source}"
            self._ledger.notes.append(f"Compiled, {where} differs from eager on both sides alike")
        return news

    def _follow_twin(self, side: Side, call: Pass) -> None:
        for op in (self._flows[side].trace[index] for index in call.twin):
            if traits.role(op) in ("compute", "move"):
                self._rounding.predict(side, op)
                sources = inputs_of((side, op))
                if reads_raw_garbage(op) or self._garbage.reaches(sources):
                    self._garbage.add_op(side, op)
                draws = op.rng is not None and not call.end.arguments.get("same_stream")
                if draws or self._drawn.reaches(sources):
                    self._draws.setdefault(side, op)
                    self._drawn.add_op(side, op)

    def _is_garbage(self, side: Side, twin: Value) -> bool:
        return twin.state != "initialised" or self._garbage.reaches([(side, twin)])

    def _against_twin(self, side: Side, call: Pass) -> Finding | None:
        flow = self._flows[side]
        if judge := self._judges.get(side):
            judge.judge(call.end)
            return self._catcher.caught.pop() if self._catcher.caught else None
        for twin, seen, _ in sorted(call.outputs, key=lambda output: output.twin.version[1]):
            apart = distance(twin, seen) if twin.shape == seen.shape else Distance(math.inf)
            if apart is None or self._is_garbage(side, twin):
                continue
            if self._is_off((twin, seen), apart, self._rounding.of(side, twin)):
                if self._drawn.reaches([(side, twin)]):
                    return other_draw(flow, self._draws[side])
                facts = f"Its output and eager's {described(twin, seen, apart)}."
                if twin.shape != seen.shape:
                    facts = f"Its output is {seen}, where eager's is {twin}."
                return self._finding(side, call, twin, apart, f"is wrong. {facts}")
        return wrong_number(flow, call)

    def _is_off(self, values: ValuePair, apart: Distance, expected: float) -> bool:
        if apart.is_identical or values[0].shape != values[1].shape:
            return not apart.is_identical
        if self._is_close:
            return not self._is_close(values, apart)
        if not is_inexact(values[1].dtype):
            return not expected or apart.relative > 0.25
        rounding = max(unit(value.dtype) for value in values)
        return apart.relative > margin(rounding) * max(expected, rounding) + apart.floor

    def _changed(
        self, pair: SketchedPair, inherited: Callable[[Value], float]
    ) -> tuple[ValuePair, Distance] | None:
        for values, apart in pair.distances:
            (twin,) = traits.sources_of(pair.candidate, values[1])
            expected = math.hypot(inherited(twin), self._rounding.of("candidate", twin))
            if self._drawn.reaches([("candidate", twin)]):  # the twin says nothing of these
                expected = min(expected, 64 * max(inherited(twin), unit(twin.dtype)))
            if not self._is_garbage("candidate", twin) and self._is_off(values, apart, expected):
                return values, apart
        return None

    def _change_finding(self, call: Pass, values: ValuePair, apart: Distance) -> Finding:
        (twin,) = traits.sources_of(call.end, values[1])
        facts = f"The two sides' outputs {described(*values, apart)}, which eager does not explain."
        return self._finding("candidate", call, twin, apart, f"has changed. {facts}")

    def _finding(self, side: Side, call: Pass, twin: Value, apart: Distance, what: str) -> Finding:
        op = self._flows[side].writer(twin) if twin.writer in call.twin else None
        message = (
            f"The {side}'s compiled graph ({call.begin.arguments.get('backend')}) {what} "
            "The fault is in this op, or in one before it in the graph."
        )
        details = {"estimate": apart.to_dict()}
        return Finding.at(op or call.end, side, "compiler", message, details=details)

    @staticmethod
    def _size(call: Pass) -> float:
        """How far the compiled outputs are from eager's."""
        found = (distance(twin, seen) for twin, seen, _ in call.outputs)
        return max((apart.relative for apart in found if apart), default=0.0)

    def _count_alone(self, side: Side, call: Pass) -> None:
        unread = [o for o in call.outputs if distance(o.twin, o.seen) is None]
        for twin, seen, _ in unread:
            reason = UNINITIALISED if self._is_garbage(side, twin) else seen.skipped or twin.skipped
            self._ledger.skipped(f"output of a compiled graph: {reason}")
            if reason != UNINITIALISED and side not in self._judges:
                self._ledger.doubts.append(
                    f"An output of the {side}'s compiled graph at {call.end.source} could not be "
                    f"compared ({reason})"
                )
        if len(unread) < len(call.outputs) and self._size(call):
            self._ledger.compared(call.end, side=side)
