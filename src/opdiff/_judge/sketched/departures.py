"""Finds, from sketches, where the sides stopped doing the same thing.

Other ops on the two sides cannot be rerun, so they are judged by what leaves them. A difference
there is only a suspect, since a rewrite may come together again further on.
"""

import dataclasses
import math

from opdiff._findings import SIDES, Side
from opdiff._judge import explanations
from opdiff._judge.blaming import Blaming
from opdiff._judge.constants import ArgumentDifference, allowed_drift, same_data
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.estimates import Distance, described, distance, is_measurable, sketched_source
from opdiff._judge.ledger import Ledger, OpKey
from opdiff._judge.lineage import Suspect, on_sides
from opdiff._judge.pairs import ValuePair
from opdiff._judge.regions import collect
from opdiff._judge.replay import parts_of
from opdiff._judge.sketched.bounds import margin
from opdiff._judge.sketched.errors import Errors
from opdiff._judge.sketched.pairs import SketchedPair
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Value, Version

_LARGEST_HEALTHY_GAP = 0.3
# A difference that is merely diluted shrinks slowly; one that a rewrite undoes falls at once.
FALL = 8


@dataclasses.dataclass(slots=True)
class Inputs:
    """What a pair was given. `links` came by other ways on the two sides, and may differ."""

    errors: dict[tuple[Side, int], float] = dataclasses.field(default_factory=dict)
    links: list[ValuePair] = dataclasses.field(default_factory=list)
    other_data: list[ValuePair] = dataclasses.field(default_factory=list)
    is_blind: bool = False  # an input is far off, and what led to it could explain that


class Departures(Blaming):
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger) -> None:
        super().__init__(flows, ledger)
        self.errors = Errors(flows)
        self.unchecked: set[OpKey] = set()  # ops whose outputs have yet to lead to a comparison
        self._reported_data: set[Version] = set()

    def report_data(self, pair: SketchedPair, data: ValuePair) -> None:
        if data[1].version not in self._reported_data:
            self._reported_data.add(data[1].version)
            self.report(explanations.outside_data(pair.candidate, data, None))
        self.lineage.inherited.add_pair(pair)

    def convict(self, suspect: Suspect, pair: SketchedPair | None = None) -> None:
        suspect.is_real = True
        self._ledger.inheriting += suspect.age
        op = self.flows[suspect.finding.side].trace[suspect.finding.index]
        if not (self.steering.has_parted(op) or self.steering.explains(suspect.finding)):
            self.report(suspect.finding, pair)
        elif pair:
            self.lineage.inherited.add_pair(pair)

    def accept(self, pair: SketchedPair, *, agrees: bool = True) -> None:
        """Its outputs stand for the same thing, so later ops are judged from their distance."""
        is_anchor = not (pair.is_cast or pair.writes_elsewhere)
        if is_anchor:
            self.anchors.add(*pair.ops, pair.outputs)
        if agrees:
            for side, op in pair.sides:
                self.clear(side, [v for part in parts_of(op) for v in part.dependencies])
        apart = {values[1].serial: found.relative for values, found in pair.distances}
        for values in pair.all_outputs:
            error = apart.get(values[1].serial, 0.0 if values in pair.outputs else math.inf)
            if values[1].serial in apart and not is_inexact(values[1].dtype):
                error = 1.0
            for (side, op), value in zip(pair.sides, values, strict=True):
                self.errors.measured(side, op, value, error)
        writes_part = any(not v.fills_storage for values in pair.all_outputs for v in values)
        if writes_part or not pair.is_identical:
            for side, op in pair.sides:
                self.lineage.pass_on(side, op, is_anchor=True)

    def hold(self, pair: SketchedPair, suspect: Suspect | None) -> None:
        """Leave the pair unanchored: what it gave may differ by design, or could not be read."""
        for side, op in pair.sides:
            self.lineage.pass_on(side, op, suspect)
            self.errors.predict(side, op, grows=suspect is None)
            self.unchecked.add((side, op.index))

    def clear(self, side: Side, values: list[Value]) -> None:
        """What led to these values has been compared through them."""
        if self.unchecked:
            flow = self.flows[side]
            for part in flow.ancestors(values, lambda p: (side, p.op.index) in self.unchecked):
                self.cleared.add((side, part.op.index))
                if part.member is None:
                    self.unchecked.discard((side, part.op.index))

    def note_drift(self, pair: SketchedPair) -> None:
        gaps = (apart.relative for values, apart in pair.distances if is_inexact(values[0].dtype))
        if pair.candidate.phase == "forward":
            self.drift = max(self.drift, 0.0, *(gap for gap in gaps if gap < _LARGEST_HEALTHY_GAP))

    def inputs(self, pair: SketchedPair) -> Inputs:
        found = Inputs()
        for side, op in pair.sides:
            for value in traits.read_inputs(op).values():
                found.errors[side, value.serial] = self.errors.of(side, value)
        for values in pair.inputs:
            if not any(self.flows[side].is_scratch(value) for side, value in on_sides(values)):
                error = self._input_error(pair, values, found)
                found.errors |= {(side, value.serial): error for side, value in on_sides(values)}
        return found

    def _input_error(self, pair: SketchedPair, values: ValuePair, found: Inputs) -> float:
        expected = max(self.errors.of(side, value) for side, value in on_sides(values))
        apart = distance(*values, pair.factors)
        if apart and apart.is_identical:
            return 0.0
        is_float = is_inexact(values[1].dtype)
        if self.anchors.is_plain(*values):
            return max(apart.relative, 1e-300) if apart and is_float else expected
        if data := self._outside_data(values):
            if not same_data(*data, allowed_drift(data[1], pair.candidate.phase, self.drift)):
                found.other_data.append(data)
                found.links.append(values)
                return expected
            apart = distance(*data)
            return apart.relative if apart else expected
        if apart is None or not self.explains(values, apart):
            found.links.append(values)
            return expected
        found.is_blind |= apart.relative > _LARGEST_HEALTHY_GAP
        return max(apart.relative, 1e-300)

    def _outside_data(self, values: ValuePair) -> ValuePair | None:
        if (data := self.anchors.outside_data(*values)) is None:
            return None
        if all(map(is_measurable, data)):
            return data
        a, b = (self.anchors.route(side, value).base for side, value in on_sides(values))
        a, b = (sketched_source(self.flows[side].trace, v) for side, v in on_sides((a, b)))
        return (a, b) if a.shape == b.shape and is_measurable(a) and is_measurable(b) else None

    def allowed(self, values: ValuePair) -> float:
        """How far apart two values may be that came by other ops on each side."""
        rounding = max(unit(value.dtype) for value in values)
        expected = max(self.errors.of(side, value) for side, value in on_sides(values))
        return margin(rounding) * max(expected, rounding)

    def explains(self, values: ValuePair, apart: Distance) -> bool:
        floor = apart.floor if is_inexact(values[0].dtype) else 0.0
        allowed = self.allowed(values) + floor
        return apart.is_identical or bool(allowed and apart.relative <= allowed)

    def are_twins(self, values: ValuePair, apart: Distance) -> bool:
        return apart.relative <= _LARGEST_HEALTHY_GAP and self.explains(values, apart)

    def suspect(
        self,
        exits: list[ValuePair],
        pair: SketchedPair | None,
        arguments: list[ArgumentDifference],
        what: str = "",
    ) -> Suspect:
        """Blames what led to the exits, which differ."""
        region = collect(self.anchors, exits)
        region.as_recorded = [
            (side, op)
            for side in SIDES
            for op in region.ops(side)
            if op.rng is not None and (side, op.index) not in self.cleared
        ]
        finding = explanations.region(
            self.anchors, region, exits, pair, arguments, self.cleared, what
        )
        measured = ((values, distance(*values)) for values in exits)
        worst = (pair and pair.worst) or next(((v, d) for v, d in measured if d), None)
        if worst is None or finding.cause == "input":
            return Suspect(finding, level=worst[1].relative if worst else math.inf)
        where = f"The outputs of {pair.candidate.name}" if pair else f"The two sides' {what}s"
        message = f"{finding.message} {where} {described(*worst[0], worst[1])}."
        if finding.cause == "structure" and worst[1].relative < math.inf:
            is_replayed = self.flows[finding.side].trace.level == "full"
            message += (
                f" The {finding.side}'s kernels are right, so it computes something else."
                if is_replayed
                else " In sketches, a wrong kernel among these ops would look the same."
            )
        details = {**finding.details, "estimate": worst[1].to_dict()}
        finding = dataclasses.replace(finding, message=message, details=details)
        return Suspect(finding, level=worst[1].relative)
