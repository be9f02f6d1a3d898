"""Judges two traces against each other, or one against float64."""

from collections.abc import Callable

from opdiff._align import align
from opdiff._findings import SIDES, Contribution, Outcome, Side
from opdiff._judge.automatic import AutomaticJudge
from opdiff._judge.compiled.judge import CompiledJudge
from opdiff._judge.compiled.pairs import CompiledCalls, RevisingLedger
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.drift import contributions, drift_per_step
from opdiff._judge.explicit import ExplicitJudge
from opdiff._judge.filtered import admit_filters
from opdiff._judge.garbage import UNINITIALISED, reads_raw_garbage
from opdiff._judge.identical import COMPUTES, stretches
from opdiff._judge.kernels import Check, kernel_finding
from opdiff._judge.ledger import Ledger
from opdiff._judge.metrics import Tolerance
from opdiff._judge.precision import PrecisionJudge
from opdiff._judge.replay import plain_torch
from opdiff._judge.results import ResultPair
from opdiff._ops import traits
from opdiff._trace import Op, Trace

Progress = Callable[[str, int, int], None]  # the stage, then how much of it is done, of how much


def admit(trace: Trace, name: str, ledger: Ledger) -> None:
    trace.require_ops()
    if trace.ended_early:
        ledger.doubts.append(
            f"The {name} ended early, in step {trace.steps - 1}: {trace.ended_early}"
        )
    ledger.notes += trace.remarks
    ledger.doubts += (f"In the {name}: {doubt}" for doubt in trace.doubts)
    if threads := trace.unrecorded_threads:
        names = ", ".join(threads)
        ledger.notes.append(f"The {name} omits threads that were already running: {names}")


def judge_pair(
    reference: Trace, candidate: Trace, tolerance: Tolerance, progress: Progress
) -> Outcome:
    ledger = RevisingLedger()
    flows: dict[Side, Dataflow] = {}
    for side, trace in zip(SIDES, (reference, candidate), strict=True):
        admit(trace, side, ledger)
        flows[side] = Dataflow(side, trace)
    admit_filters(ledger, reference, candidate)
    compiled = CompiledCalls(flows, ledger, tolerance)
    ledger.revise = compiled.revise
    with plain_torch():
        progress("Aligning", 0, 1)
        rows = align(reference, candidate)
        judge = (
            ExplicitJudge(flows, ledger, tolerance)
            if tolerance.is_given
            else AutomaticJudge(flows, ledger)
        )
        for stretch, kinds in stretches(reference, candidate, rows):
            if kinds is not None and not compiled.exist and judge.take_identical(stretch, kinds):
                ledger.identical(stretch, int((kinds == COMPUTES).sum()))
                continue
            for row in stretch:
                progress("Judging ops", len(ledger.alignment), len(rows))
                ledger.advance(row.reference, row.candidate)
                if not (graphs := compiled.judge_row(row)):
                    judge.judge_row(row)
                elif isinstance(judge, AutomaticJudge):
                    for graph in graphs:
                        judge.pass_through(*graph)
        progress("Judging results", 0, 1)
        judge.finish()
        zeros: set[ResultPair] = set()
        shares: tuple[Contribution, ...] = ()
        if isinstance(judge, AutomaticJudge):
            precision = PrecisionJudge(flows, judge.departures, ledger)
            precision.judge(judge.results)
            zeros = precision.zeros
            # A twin's rounding is not that of the compiled code which it stands for.
            if not (ledger.has_findings or compiled.exist):
                shares = contributions(flows, judge.results, zeros)
        drift = drift_per_step(judge.results, zeros)
        compiled.finish()
    reference.verify()
    candidate.verify()
    lengths = {side: len(flow.trace) for side, flow in flows.items()}
    return Outcome(trace_lengths=lengths, drift=drift, contributions=shares, **ledger.summary())


def judge_one(
    trace: Trace, check: Callable[[Op], Check], subject: str, progress: Progress
) -> Outcome:
    """`check` replays an op, and `subject` names whose kernel it tests."""
    ledger = Ledger()
    admit(trace, "trace", ledger)
    admit_filters(ledger, trace)
    compiled = CompiledJudge(Dataflow("candidate", trace), ledger, Tolerance())
    with plain_torch():
        for op in trace:
            progress("Judging ops", op.index, len(trace))
            if (role := traits.role(op)) in ("view", "read"):
                continue
            ledger.advance(None, op.index)
            if op.kind == "compiled":
                compiled.judge(op)
            elif role == "allocation":
                ledger.allocation(op)
            elif reads_raw_garbage(op):
                ledger.skipped(UNINITIALISED)
            elif (checked := check(op)).judgement is None:
                reason, has_raised, _ = checked.obstacle.partition(":")
                ledger.skipped(f"{reason} in {op.name}" if has_raised else reason)
            else:
                ledger.compared(op)
                ledger.alignment.rated(checked.judgement.error, checked.judgement.budget)
                ledger.notes += checked.notes
                if checked.is_wrong:
                    ledger.add(kernel_finding(checked, subject))
    compiled.finish()
    trace.verify()
    return Outcome(trace_lengths={"candidate": len(trace)}, **ledger.summary())
