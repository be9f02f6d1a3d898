"""The comparison of sketches with no tolerance given: it tells a jump from inherited drift."""

import dataclasses
import math

from opdiff._findings import Finding, Metrics, Side
from opdiff._judge import explanations
from opdiff._judge.constants import ArgumentDifference, argument_differences
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.estimates import Distance, distance
from opdiff._judge.garbage import UNINITIALISED, Garbage
from opdiff._judge.kernels import Check, kernel_finding
from opdiff._judge.ledger import UNPAIRED, Ledger, OpKey
from opdiff._judge.lineage import Inputs as Sources
from opdiff._judge.lineage import Suspect, inputs_of
from opdiff._judge.metrics import Tolerance
from opdiff._judge.pairs import ValuePair
from opdiff._judge.precision import RUINED
from opdiff._judge.replay import parts_of
from opdiff._judge.sketched.bounds import kind_of
from opdiff._judge.sketched.departures import FALL, Departures, Inputs
from opdiff._judge.sketched.jumps import Excess, excesses, is_amplified, jump_finding
from opdiff._judge.sketched.pairs import SketchedPair
from opdiff._judge.sketched.zooming import Doubt
from opdiff._ops import sensitivity, traits
from opdiff._ops.choices import CHOICES, POOLS
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Value

UNBOUNDED = "its inputs could explain any difference"
_FALL_IN_A_SUM = 1000  # a residual stream dilutes a difference at once
_UNPAIRED_DOUBT = 0.2  # as a share of a bound
_LONGEST_SUSPICION = 400  # pairs


def _is_shared(error: Metrics, values: ValuePair, apart: Distance) -> bool:
    """Whether the sides are so much closer to each other than to the truth that both are off."""
    if apart.relative == math.inf:
        return False
    if apart.relative * apart.rms * math.sqrt(error.elements) < error.max_abs_error / 2:
        return True
    # Otherwise one wrong element would hide behind the honest rounding of all the others.
    is_past_rounding = error.relative_l2 > 2 * max(unit(value.dtype) for value in values)
    return is_past_rounding and apart.relative < error.relative_l2 / 2


class AutomaticJudge:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger) -> None:
        self.departures = Departures(flows, ledger)
        self.garbage = Garbage(flows)
        self.first_flip: SketchedPair | None = None
        self.doubt = Doubt()
        self._flows, self._ledger = flows, ledger
        self._lineage = self.departures.lineage
        self._awaiting: list[OpKey] = []

    def judge_unpaired(self, side: Side, op: Op) -> None:
        is_move = traits.role(op) == "move"
        self._lineage.pass_on(side, op)
        self.departures.errors.predict(side, op)
        if not is_move:
            self._ledger.unpaired(side, op)
        if self.garbage.explains_op(side, op):
            self._ledger.skipped(UNINITIALISED)
        elif self.departures.blame_unpaired(check := self.departures.check(side, op)):
            self._ledger.compared(op, side=side)
        else:
            self.departures.unchecked.add((side, op.index))
            self._awaiting.append((side, op.index))
            if check.judgement is None and not is_move:
                self.doubt.note({side: op}, _UNPAIRED_DOUBT)

    def error_of(self, value: Value) -> float:
        return self.departures.errors.of("candidate", value)

    def pass_through(
        self, ops: dict[Side, Op], pair: SketchedPair | None, findings: list[Finding]
    ) -> None:
        """A compiled graph's outputs descend from their eager twins."""
        errors, sources = self.departures.errors, inputs_of(*ops.items())
        if not (self._lineage.inherits(sources) or self._lineage.suspects(sources)):
            for finding in findings:
                self._ledger.add(finding)
        for side, op in ops.items():
            self._lineage.pass_on(side, op)
            self.departures.unchecked.add((side, op.index))
            if findings:
                self._lineage.inherited.add_op(side, op)
            if self.garbage.is_in(inputs_of((side, op))):
                self.garbage.explains_op(side, op)
            for twin, value in zip(op.input_values, op.output_values, strict=False):
                if value.writer == op.index:
                    apart = distance(twin, value)
                    error = math.hypot(errors.of(side, twin), apart.relative if apart else 0.0)
                    errors.measured(side, op, value, error)
        if pair and not (findings or pair.skipped):
            self.departures.note_drift(pair)

    def finish(self) -> None:
        """An unpaired op counts as compared if what it led to was."""
        for side, index in self._awaiting:
            if (side, index) in self.departures.cleared:
                self._ledger.compared(self._flows[side].trace[index], side=side)
            else:
                self._ledger.skipped(UNPAIRED)

    def judge_pair(self, pair: SketchedPair) -> None:
        if reason := pair.skipped or self._garbage_in(pair):
            self._ledger.skipped(reason)
            self.departures.anchors.add(*pair.ops, pair.outputs)
            self.departures.hold(pair, None)
        elif pair.is_identical:
            self._ledger.compared_pair(pair)
            self.departures.accept(pair)
        elif self._flows["candidate"].is_dead(pair.candidate):
            self._ledger.skipped("unused")
            self.departures.accept(pair, agrees=False)
        elif self._judge_differing(pair):
            self._ledger.compared_pair(pair)
        else:
            self._ledger.skipped(UNBOUNDED)

    def _garbage_in(self, pair: SketchedPair) -> str | None:
        """Garbage ends where outputs agree, as once it is sliced away."""
        noise = max(4 * self.departures.drift, 1e-5)
        agrees = not pair.other_shape and all(d.relative <= noise for _, d in pair.distances)
        return UNINITIALISED if not agrees and self.garbage.explains_either(pair) else None

    def _judge_differing(self, pair: SketchedPair) -> bool:
        """Returns whether any difference could have been noticed."""
        departures, op = self.departures, pair.candidate
        sources = inputs_of(*pair.sides)
        inherits = self._lineage.inherits(sources)
        self._ledger.inheriting += inherits
        checks = [self.departures.check(*each) for each in pair.sides]
        if self._blame_kernel(pair, checks):
            departures.accept(pair)
            return True
        if traits.is_grad_scalers(op) or departures.steering.has_parted(op):
            departures.accept(pair, agrees=False)
            return any(check.judgement for check in checks)
        if pair.has_other_shapes and self._follows_other_shapes(pair, sources):
            return inherits
        inputs = departures.inputs(pair)
        arguments = argument_differences(*pair.ops, 16 * departures.steering.scalar_drift(op))
        if (pair.same_code and self._report_plain(pair, arguments, inputs)) or inherits:
            departures.accept(pair)
            return True
        if op.kind == "collective" and not (inputs.links or self._lineage.suspects(sources)):
            self._note_healthy(pair)  # `ranks` judges it, by what the other ranks sent
            return True
        found = excesses(self._flows, pair, inputs.errors)
        if suspect := next(iter(self._lineage.suspects(sources)), None):
            self._follow(pair, suspect, found)
            return True
        right = next((c for c in reversed(checks) if c.judgement and not c.is_wrong), None)
        if not (pair.other_shape or all(check.judgement for check in checks)):
            self.doubt.note(dict(pair.sides), found[0].score)
        if pair.other_shape or found[0].score > 1:
            self._judge_excess(pair, found, inputs, arguments, right)
            return True
        is_bounded = len(found) < len(pair.outputs) or any(excess.allowed < 1 for excess in found)
        self._note_healthy(pair, agrees=not inputs.is_blind and (is_bounded or not inputs.links))
        return right is not None or is_bounded

    def _follows_other_shapes(self, pair: SketchedPair, sources: Sources) -> bool:
        """A gradient may be a constant, and still have its shape from a forward op that differs."""
        backward = [(side, op.forward) for side, op in pair.sides if op.forward is not None]
        context = sources + inputs_of(*((s, self._flows[s].trace[at]) for s, at in backward))
        if self._lineage.inherits(context):
            self._lineage.inherited.add_pair(pair)
        elif self._lineage.rerouted.reaches(context):
            self._lineage.rerouted.add_pair(pair)
        else:
            return False
        self.departures.accept(pair, agrees=False)
        return True

    def _blame_kernel(self, pair: SketchedPair, checks: list[Check]) -> bool:
        guilty = [check for check in checks if self.departures.is_guilty(check)]
        if not guilty:
            return False
        check = max(reversed(guilty), key=lambda check: check.score)
        finding = kernel_finding(check, f"The {check.side}'s kernel")
        if worst := pair.worst:
            if finding.error and _is_shared(finding.error, *worst):
                where = f"{check.op.name} at {check.op.source}"
                self._ledger.notes.append(f"{where} is inaccurate on both sides, in the same way.")
                return False
            closing = f" The two sides' outputs are {worst[1]}." * (worst[1].relative < math.inf)
            details = {**finding.details, "estimate": worst[1].to_dict()}
            finding = dataclasses.replace(
                finding, message=finding.message + closing, details=details
            )
        self.departures.report(finding, pair)
        return True

    def _report_plain(
        self, pair: SketchedPair, arguments: list[ArgumentDifference], inputs: Inputs
    ) -> bool:
        if plain := next((argument for argument in arguments if argument.is_plain), None):
            self.departures.report(explanations.argument(pair.candidate, plain, None), pair)
        elif inputs.other_data:
            self.departures.report_data(pair, inputs.other_data[0])
        return bool(plain or inputs.other_data)

    def _judge_excess(
        self,
        pair: SketchedPair,
        found: list[Excess],
        inputs: Inputs,
        arguments: list[ArgumentDifference],
        right: Check | None,
    ) -> None:
        departures = self.departures
        if not (inputs.links or arguments or pair.other_shape or pair.has_unmatched_inputs):
            past = (
                e for e in found if e.score > 1 and not self._is_excused(pair, e, inputs, right)
            )
            if excess := next(past, None):
                inherited = max(inputs.errors.values(), default=0.0)
                self._report_jump(pair, jump_finding(self._flows, pair, excess, inherited, right))
            else:
                self._note_healthy(pair)
            return
        own = [] if inputs.links else arguments
        exits = [pair.other_shape] if pair.other_shape else [values for values, _ in pair.distances]
        suspect = departures.suspect(exits, pair, own)
        if inputs.other_data and suspect.finding.cause == "structure":
            suspect.finding = explanations.outside_data(pair.candidate, inputs.other_data[0], None)
        departures.hold(pair, suspect)
        is_certain = own and pair.same_code and not pair.other_shape
        if is_certain or suspect.finding.cause == "random" or self._is_end(pair):
            departures.convict(suspect, pair)

    def _report_jump(self, pair: SketchedPair, finding: Finding) -> None:
        """An overflow is harmless if a later op, such as `tanh`, takes it back."""
        if finding.cause == "precision" and not self._is_end(pair):
            self.departures.hold(pair, Suspect(finding, level=math.inf))
        else:
            self.departures.report(finding, pair)
            self.departures.accept(pair)

    def _is_excused(
        self, pair: SketchedPair, excess: Excess, inputs: Inputs, right: Check | None
    ) -> bool:
        registered = traits.registration(pair.candidate)
        if (tolerance := Tolerance(registered.rtol, registered.atol)).is_given:
            rtol, atol = tolerance.resolved(*(value.dtype for value in excess.values))
            if excess.apart.relative * excess.apart.rms <= atol + rtol * excess.apart.rms:
                return True
        if right is None:
            return False
        is_choice = not is_inexact(excess.values[0].dtype)
        if is_choice and (kind_of(right.op) in CHOICES or any(inputs.errors.values())):
            return True
        return is_amplified(self._flows[right.side].trace, right, excess, inputs.errors)

    def _follow(self, pair: SketchedPair, suspect: Suspect, found: list[Excess]) -> None:
        """Either the sides have come together again, or the suspicion passes on."""
        gap = math.inf if pair.other_shape else max(excess.apart.relative for excess in found)
        fall = _FALL_IN_A_SUM if kind_of(pair.candidate) in sensitivity.ADDITIVE else FALL
        if gap < min(suspect.level / fall, RUINED) and found[0].score <= 1:
            self._note_healthy(pair)
            return
        suspect.level = gap
        suspect.age += 1
        self.departures.hold(pair, suspect)
        if self._is_end(pair) or suspect.age > _LONGEST_SUSPICION:
            self.departures.convict(suspect, pair)

    def _note_healthy(self, pair: SketchedPair, *, agrees: bool = True) -> None:
        self.departures.accept(pair, agrees=agrees)
        self.departures.note_drift(pair)
        if any(not is_inexact(values[0].dtype) for values, _ in pair.distances):
            self._lineage.flipped.add_pair(pair)
            if pair.candidate.name not in POOLS:
                self.first_flip = self.first_flip or pair
                self._lineage.rerouted.add_pair(pair)

    def _is_end(self, pair: SketchedPair) -> bool:
        return all(
            self._flows[side].is_end(part) for side, op in pair.sides for part in parts_of(op)
        )
