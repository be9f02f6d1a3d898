"""Judges imported traces. With ops missing, no error can be followed along the dataflow.

An op is replayed where it can be. Otherwise it may differ by what the noise so far explains.
"""

import math

from opdiff._align import align
from opdiff._errors import OpdiffError
from opdiff._findings import SIDES, Finding, Outcome, Side
from opdiff._import import explanations
from opdiff._import.allowances import allowance, joint_gap, kink_allowance, sensitivity
from opdiff._import.gaps import Gap, measure_gap
from opdiff._import.writing import FIRST_STEP, STATISTICS, is_imported
from opdiff._judge import Progress
from opdiff._judge import explanations as of_recorded
from opdiff._judge.constants import argument_differences, same_data
from opdiff._judge.kernels import Check, check_kernel, has_non_finite_input, kernel_finding
from opdiff._judge.ledger import UNPAIRED, Ledger
from opdiff._judge.metrics import Tolerance
from opdiff._judge.pairs import Pair, ValuePair, ops_in
from opdiff._judge.replay import plain_torch
from opdiff._judge.wording import number, other
from opdiff._trace import Op, Trace, Version

_TOO_FAR = 0.25
_HIDDEN_DRIFT = 1e-4
_TOO_NOISY = "too far apart to tell a fault from drift"


def judge_imported(
    reference: Trace, candidate: Trace, tolerance: Tolerance, progress: Progress
) -> Outcome:
    traces: dict[Side, Trace] = {"reference": reference, "candidate": candidate}
    ledger = Ledger()
    for trace in traces.values():
        _admit(trace, ledger)
    judge = _Judge(traces, ledger)
    with plain_torch():
        progress("Aligning", 0, 1)
        rows = align(reference, candidate)
        for done, row in enumerate(rows):
            progress("Judging ops", done, len(rows))
            ledger.advance(row.reference, row.candidate)
            if len(ops := ops_in(row, reference, candidate)) == 2:
                judge.judge_pair(Pair(ops["reference"], ops["candidate"], row.same_code, tolerance))
            else:
                judge.judge_unpaired(*ops.popitem(), replays=not tolerance.is_given)
    ledger.doubts += _mismatches(reference, candidate, sum(None not in row for row in rows))
    for trace in traces.values():
        trace.verify()
    lengths = {side: len(trace) for side, trace in traces.items()}
    return Outcome(trace_lengths=lengths, basis=judge.basis, **ledger.summary())


def _admit(trace: Trace, ledger: Ledger) -> None:
    if not is_imported(trace):
        raise OpdiffError(
            f"{trace.path} was recorded and the other trace imported, so they hold different "
            "kinds of op. Record both sides, or dump both."
        )
    trace.require_ops()
    ledger.notes += trace.remarks


def _mismatches(reference: Trace, candidate: Trace, pairs: int) -> list[str]:
    doubts = []
    a, b = ((t.steps, t.environment.get(FIRST_STEP)) for t in (reference, candidate))
    if a != b:
        doubts.append(
            f"The dumps hold different steps: {a[0]} from step {a[1]} in the reference, and "
            f"{b[0]} from step {b[1]} in the candidate."
        )
    elif 2 * pairs < max(len(reference), len(candidate)):
        doubts.append("Most ops have no partner. Dump both sides at the same level and scope.")
    elif len({any(op.phase == "backward" for op in t) for t in (reference, candidate)}) > 1:
        doubts.append("Only one of the dumps holds a backward pass.")
    return doubts


class _Judge:
    def __init__(self, traces: dict[Side, Trace], ledger: Ledger) -> None:
        self._traces, self._ledger = traces, ledger
        self._step = 0
        self._drift = self._forward_drift = 0.0  # the largest healthy gaps of this step
        self._has_flipped = self._has_doubted = False
        self._has_differed = traces["candidate"].environment.get(FIRST_STEP) != 0
        self._weights_drifted = self._has_differed
        self._judged: set[tuple[Version, Version]] = set()
        self._unpaired: set[tuple[Side, int | None]] = set()
        self._by_elements = self._by_statistics = 0

    @property
    def basis(self) -> str:
        if not self._by_statistics:
            return ""
        some = f"{self._by_statistics:,} of them " if self._by_elements else ""
        return f"{some}compared by statistics alone"

    def judge_unpaired(self, side: Side, op: Op, replays: bool) -> None:
        self._unpaired.add((side, op.index))
        self._ledger.unpaired(side, op)
        if replays and self._is_guilty(check := check_kernel(side, op)):
            closing = f"The {other(side)} does not run this op."
            self._ledger.add(kernel_finding(check, f"The {side}'s kernel", closing))
            self._ledger.compared(op, side=side)
        else:
            self._ledger.skipped(UNPAIRED)

    def judge_pair(self, pair: Pair) -> None:
        op = pair.candidate
        if op.step != self._step:
            self._begin_step(op.step)
        outputs = _gaps(pair, pair.all_outputs)
        if pair.other_shape:
            self._judge_shapes(pair, pair.other_shape)
        elif not outputs:
            self._ledger.skipped("no elements or statistics")
        elif pair.tolerance.is_given:
            self._judge_by_tolerance(pair, outputs)
        elif any(gap.relative for gap in outputs):
            self._has_differed = True
            self._judge_differing(pair, outputs)
        else:
            self._count(pair, outputs, replayed=not any(gap.statistics for gap in outputs))
        self._judged.update((a.version, b.version) for a, b in pair.all_outputs)

    def _begin_step(self, step: int) -> None:
        self._step, self._has_flipped, self._weights_drifted = step, False, self._has_differed
        # Tensors show how far the weights have come apart. Statistics hide most of that.
        is_hidden = self._by_statistics and self._weights_drifted
        self._drift = max(self._drift, _HIDDEN_DRIFT) if is_hidden else 0.0
        self._forward_drift = self._drift

    def _count(self, pair: Pair, outputs: list[Gap], replayed: bool) -> None:
        if any(gap.statistics for gap in outputs):
            self._by_statistics += 1
            self._ledger.compared(pair.candidate, replayed=replayed)
        else:
            self._by_elements += 1
            self._ledger.compared_pair(pair, replayed=replayed)

    def _judge_shapes(self, pair: Pair, values: ValuePair) -> None:
        if self._ledger.has_findings:
            self._ledger.inheriting += 1
        elif self._has_flipped:  # a near tie sent a token to another expert
            self._ledger.skipped("another shape, after a choice made differently")
            return
        else:
            self._ledger.add(of_recorded.other_shape(pair.candidate, values))
        self._ledger.compared(pair.candidate)

    def _judge_by_tolerance(self, pair: Pair, outputs: list[Gap]) -> None:
        self._count(pair, outputs, replayed=True)
        if (off := next((gap for gap in outputs if gap.is_outside(pair.tolerance)), None)) is None:
            return
        limits = pair.tolerance.resolved(*(value.dtype for value in off.values))
        if self._ledger.has_findings:
            self._ledger.inheriting += 1
        elif off.statistics or pair.metrics is None:
            self._ledger.add(explanations.past_tolerance(pair.candidate, off, limits))
        else:
            self._ledger.add(of_recorded.past_tolerance(pair.candidate, pair.metrics, limits))

    def _judge_differing(self, pair: Pair, outputs: list[Gap]) -> None:
        op, gap = pair.candidate, joint_gap(pair.candidate, outputs)
        checks = [check_kernel(side, each) for side, each in pair.sides]
        is_right = all(check.judgement and not check.is_wrong for check in checks)
        finding = self._wrong_kernel(pair, checks)
        replayed = is_right or finding is not None
        if finding is None and self._ledger.has_findings:
            self._ledger.inheriting += 1
        elif finding := finding or self._departure(pair, outputs, is_right):
            if self._has_flipped and finding.cause not in ("kernel", "argument"):
                self._too_noisy(op, gap)
                return
            self._ledger.add(finding)
        elif gap > _TOO_FAR and not is_right:
            self._too_noisy(op, gap)
            self._note_healthy(op, outputs, gap)
            return
        else:
            self._note_healthy(op, outputs, gap)
        self._count(pair, outputs, replayed)

    def _note_healthy(self, op: Op, outputs: list[Gap], gap: float) -> None:
        self._has_flipped |= any(each.is_choice and each.relative for each in outputs)
        if op.phase != "optimizer" and any(each.values[1].numel > 1 for each in outputs):
            self._drift = max(self._drift, gap)
            if op.phase == "forward":
                self._forward_drift = self._drift
                self._doubt_if_far(op, gap)

    def _too_noisy(self, op: Op, gap: float) -> None:
        self._ledger.skipped(_TOO_NOISY)
        self._doubt_if_far(op, gap)

    def _doubt_if_far(self, op: Op, gap: float) -> None:
        """Gradients are noisy in healthy low-precision training, but activations are not."""
        if op.phase == "forward" and gap > _TOO_FAR and not self._has_doubted:
            self._has_doubted = True
            self._ledger.doubts.append(
                f"The sides are {number(gap)} apart at {op.name} (op {op.index}, step {op.step}), "
                "and the dumps hold too little to tell a fault from drift or a near tie."
            )

    def _is_guilty(self, check: Check) -> bool:
        """Kernels disagree about NaNs, which is no news where an earlier fault made them."""
        return check.is_wrong and not (self._ledger.has_findings and has_non_finite_input(check.op))

    def _wrong_kernel(self, pair: Pair, checks: list[Check]) -> Finding | None:
        if not (guilty := [check for check in checks if self._is_guilty(check)]):
            return None
        check = max(reversed(guilty), key=lambda each: each.score)
        rival = next(each for each in checks if each is not check)
        closing = "is wrong too" if rival.is_wrong else "is right"
        closing = f"The {rival.side} {closing}." if rival.judgement else ""
        finding = kernel_finding(check, f"The {check.side}'s kernel", closing, metrics=pair.metrics)
        # Where both are wrong alike, the aten op does not mean what the call did.
        is_alike = rival.is_wrong and (
            not finding.error or pair.gap < finding.error.relative_l2 / 2
        )
        return None if is_alike else finding

    def _departure(self, pair: Pair, outputs: list[Gap], is_right: bool) -> Finding | None:
        """Why the outputs differ, if noise does not explain it."""
        op, inputs = pair.candidate, _gaps(pair, pair.inputs)
        gap, chose = joint_gap(op, outputs), any(g.is_choice and g.relative for g in outputs)
        is_far = chose or gap > allowance(pair, self._drift)
        for difference in argument_differences(*pair.ops, allowance(pair, self._drift)):
            if difference.name != STATISTICS and pair.same_code and (difference.is_plain or is_far):
                return of_recorded.argument(op, difference, pair.metrics)
        for each in inputs:
            if finding := self._differing_input(pair, each, is_far):
                return finding
        if is_right:
            is_new = gap == math.inf and all(each.relative < math.inf for each in inputs)
            return explanations.overflow(pair, outputs) if is_new else None
        noise = max((each.relative for each in inputs), default=0.0)
        if _hides_inputs(op, inputs):
            noise = max(noise, self._drift)
        allowed = allowance(pair, noise) * sensitivity(op, inputs, outputs)
        allowed += kink_allowance(op, self._forward_drift)
        if gap > allowed or (chose and (op.rng is not None or not noise)):
            return explanations.jump(pair, outputs, allowed)
        return None

    def _differing_input(self, pair: Pair, gap: Gap, matters: bool) -> Finding | None:
        """`matters` where the op's output differs by more than the noise so far."""
        op, (left, right) = pair.candidate, gap.values
        if not gap.relative or (left.version, right.version) in self._judged:
            return None
        is_outside = left.writer is None and right.writer is None
        may_be_weight = is_outside and not gap.is_choice and op.phase != "backward"
        # An optimizer such as Adam turns the noise in a gradient into a whole step.
        if op.phase == "optimizer" or (may_be_weight and self._weights_drifted):
            return None
        is_weight = bool(right.label) and op.step == 0
        if is_weight and not gap.statistics:
            is_same = same_data(left, right, 0.0)
        elif gap.is_choice:
            is_same = not matters
        else:
            allowed = allowance(pair, 0.0 if is_weight else self._drift)
            is_same = not (matters or is_weight) or gap.relative <= allowed
        if is_same:
            return None
        for side, value in reversed(list(zip(SIDES, gap.values, strict=True))):
            if value.writer is not None and (side, value.writer) in self._unpaired:
                return explanations.other_ops(side, self._traces[side][value.writer], gap)
        return explanations.differing_input(op, gap, is_weight or (is_outside and op.index == 0))


def _gaps(pair: Pair, values: list[ValuePair]) -> list[Gap]:
    return [gap for each in values if (gap := measure_gap(pair.ops, each))]


def _hides_inputs(op: Op, inputs: list[Gap]) -> bool:
    """Whether more noise can enter the op than its dumped inputs show."""
    is_whole = op.kind == "op" and op.phase == "forward" and not op.name.startswith("Module.")
    is_seen = len(inputs) == len(op.input_values) and not any(gap.statistics for gap in inputs)
    return not (is_whole and is_seen and inputs)
