"""Walks the aligned ops of two traces, of which one or both hold only sketches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opdiff._align import Row, Rows, align
from opdiff._findings import SIDES, Estimate, Outcome, Side
from opdiff._judge.compact import Estimates
from opdiff._judge.compiled.pairs import CompiledCalls, RevisingLedger
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.filtered import admit_filters
from opdiff._judge.lineage import inputs_of
from opdiff._judge.metrics import Tolerance
from opdiff._judge.pairs import ops_in
from opdiff._judge.replay import plain_torch
from opdiff._judge.results import ResultPair, loss_scales, named_results
from opdiff._judge.sketched.automatic import AutomaticJudge
from opdiff._judge.sketched.compiled import CompiledOutputs
from opdiff._judge.sketched.ends import Ends, result_distance
from opdiff._judge.sketched.explicit import ExplicitJudge
from opdiff._judge.sketched.pairs import SketchedPair
from opdiff._judge.sketched.results import Measured, drift_per_step, judge_results
from opdiff._judge.sketched.ruin import judge_ruin
from opdiff._judge.sketched.zooming import Zoom, plan_zoom
from opdiff._judge.verdicts import Progress, admit
from opdiff._ops import traits
from opdiff._trace import Op, Trace
from opdiff._trace.model import GRAPH_OUTPUTS, UNSEEN_GRAPH


@dataclass(frozen=True, slots=True)
class SketchedOutcome(Outcome):
    estimates: Sequence[Estimate] = ()
    zoom: Mapping[Side, Zoom] = field(default_factory=dict)


class _Walk:
    def __init__(self, reference: Trace, candidate: Trace, tolerance: Tolerance) -> None:
        self.ledger = RevisingLedger()
        self.flows: dict[Side, Dataflow] = {}
        for side, trace in zip(SIDES, (reference, candidate), strict=True):
            admit(trace, side, self.ledger)
            self.flows[side] = Dataflow(side, trace)
        admit_filters(self.ledger, reference, candidate)
        self.differing = Estimates()
        self._last_pairs: list[SketchedPair] = []  # differing, with an output that no op uses
        self._tolerance = tolerance
        self._named = named_results(reference, candidate)
        self._ends = Ends(self.flows, self._named)
        self._scales = loss_scales(reference), loss_scales(candidate)
        self._judge = (
            ExplicitJudge(self.flows, self.ledger, tolerance)
            if tolerance.is_given
            else AutomaticJudge(self.flows, self.ledger)
        )
        is_close = self._judge.is_close if isinstance(self._judge, ExplicitJudge) else None
        self._compiled = CompiledOutputs(self.flows, self.ledger, tolerance, is_close)
        self.ledger.revise = CompiledCalls(self.flows, self.ledger, tolerance).revise

    def judge_row(self, row: Row) -> None:
        self.ledger.advance(row.reference, row.candidate)
        ops = ops_in(row, *(flow.trace for flow in self.flows.values()))
        roles = {traits.role(op) for op in ops.values()}
        pair = None
        if len(ops) == 2:
            a, b = ops.values()
            pair = SketchedPair(a, b, row.same_code, self._tolerance, self._factors(a, b))
        if all(op.name == GRAPH_OUTPUTS for op in ops.values()):
            found = self._compiled.judge(ops, pair, self._judge.error_of)
            self._judge.pass_through(ops, pair, found)
            if pair and pair.distances:
                self._note_differing(pair)
        elif "allocation" in roles:
            self.ledger.allocation(ops.popitem()[1])
        elif pair:
            (self._note_read if "read" in roles else self._judge_pair)(pair)
        elif "read" not in roles:
            side, op = ops.popitem()
            self._judge.judge_unpaired(side, op)
            self._ends.add_unpaired(side, op)
            if op.name == UNSEEN_GRAPH:
                self.ledger.doubts.append(
                    f"The {side}'s compiled graph at {op.source} ({op.phase}) could not be looked "
                    f"into: {op.arguments.get('why')}"
                )

    def finish(self, *, is_golden: bool) -> Measured:
        judge = self._judge
        results = [(result, result_distance(self.flows, result)) for result in self._named]
        if isinstance(judge, ExplicitJudge):
            judge.judge_results(results, self._ends, is_golden=is_golden)
            return results
        judge_results(judge, results, self._ends, self.ledger, is_golden=is_golden)
        judge.finish()
        results = results or self._unnamed_results(judge)
        if not self.ledger.has_findings:
            judge_ruin(judge, results, self.differing, self._pair_behind, self.ledger)
        return results

    def zoom(self, rows: Rows) -> dict[Side, Zoom]:
        traces = {side: flow.trace for side, flow in self.flows.items()}
        if not self.differing or traces["reference"].golden is not None:
            return {}
        doubt = self._judge.doubt.rows() if isinstance(self._judge, AutomaticJudge) else []
        return plan_zoom(traces, rows, self.ledger.findings(), doubt)

    def _unnamed_results(self, judge: AutomaticJudge) -> Measured:
        """In a script without modules, they are the tensors that no later op uses."""
        return [
            (ResultPair(f"the result of {op.name} at {op.source}", "end", op.step, values), apart)
            for pair in self._last_pairs
            for values, apart in pair.distances
            if values[1] is (op := pair.candidate).output_values[0]
            and not judge.garbage.is_in([("candidate", values[1])])
        ]

    def _factors(self, reference: Op, candidate: Op) -> tuple[float, ...]:
        left, right = (
            scales.get(op.step) or 1.0
            for scales, op in zip(self._scales, (reference, candidate), strict=True)
        )
        return (1.0,) if left == right else (1.0, right / left)

    def _note_read(self, pair: SketchedPair) -> None:
        judge = self._judge
        if isinstance(judge, AutomaticJudge):
            is_moot = self.flows["candidate"].is_dead(pair.candidate)
            if not (is_moot or judge.garbage.is_in(inputs_of(*pair.sides))):
                judge.departures.steering.note_read(pair)

    def _judge_pair(self, pair: SketchedPair) -> None:
        self._judge.judge_pair(pair)
        self._ends.add_pair(pair.candidate, pair.all_outputs)
        if not pair.skipped and pair.distances:
            self._note_differing(pair)

    def _note_differing(self, pair: SketchedPair) -> None:
        self.differing.append(_estimate(pair))
        flow, op = self.flows["candidate"], pair.candidate
        may_be_a_result = op.phase == "forward" and not self._named
        if may_be_a_result and all(map(flow.is_end, flow.parts(op.index))):
            self._last_pairs.append(pair)

    def _pair_behind(self, estimate: Estimate) -> SketchedPair:
        row = Row(estimate.reference_index, estimate.candidate_index)
        a, b = ops_in(row, *(flow.trace for flow in self.flows.values())).values()
        return SketchedPair(a, b, row.same_code, self._tolerance, self._factors(a, b))


def judge_sketches(
    reference: Trace, candidate: Trace, tolerance: Tolerance, progress: Progress
) -> SketchedOutcome:
    with plain_torch():
        walk = _Walk(reference, candidate, tolerance)
        progress("Aligning", 0, 1)
        rows = align(reference, candidate)
        for done, row in enumerate(rows):
            progress("Judging ops", done, len(rows))
            walk.judge_row(row)
        progress("Judging results", 0, 1)
        drift = drift_per_step(walk.finish(is_golden=reference.golden is not None))
    if walk.differing:
        walk.ledger.notes.insert(0, _caveat(walk.flows, tolerance))
    reference.verify()
    candidate.verify()
    return SketchedOutcome(
        trace_lengths={side: len(flow.trace) for side, flow in walk.flows.items()},
        drift=drift,
        estimates=walk.differing,
        zoom=walk.zoom(rows),
        **walk.ledger.summary(),
    )


def _caveat(flows: dict[Side, Dataflow], tolerance: Tolerance) -> str:
    sketched = [side for side, flow in flows.items() if flow.trace.level == "sketch"]
    whose = f"The {sketched[0]} holds" if len(sketched) == 1 else "Both traces hold"
    if tolerance.is_given:
        return f"{whose} sketches, so the tolerance is held by estimate, for the typical element"
    return f"{whose} sketches, so distances between the sides are estimates"


def _estimate(pair: SketchedPair) -> Estimate:
    assert pair.worst is not None
    op, apart = pair.candidate, pair.worst[1]
    where = op.phase, op.step, op.module, op.source
    return Estimate(op.name, pair.reference.index, op.index, *where, apart.relative, *apart.bounds)
