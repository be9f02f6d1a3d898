"""Finds where the sides stopped doing the same thing: an argument, an input, or the structure.

A departure that might be a harmless rewrite, such as scaling the query instead of the scores, is
only a suspect. It becomes a finding unless the two sides come together again.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opdiff._findings import SIDES, Finding, Side
from opdiff._judge import explanations
from opdiff._judge.constants import ArgumentDifference, argument_differences, same_data
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.ledger import Ledger, Taint
from opdiff._judge.metrics import value_gap
from opdiff._judge.pairs import Pair, ValuePair, coarsest_unit
from opdiff._judge.regions import Anchors, Region, collect, examine
from opdiff._judge.replay import obstacle, parts_of
from opdiff._ops import traits
from opdiff._trace import Op, Value, Version

_CHANCES = 6  # reruns that may fail to clear a suspect before it is taken as real
_LONGEST_SUSPICION = 400  # pairs
_SAMPLER = "torch/utils/data/sampler.py"


@dataclass(slots=True, eq=False)
class _Suspect:
    finding: Finding
    apart: float
    level: float
    is_real: bool = False
    chances: int = _CHANCES
    age: int = 0


def _dependencies(op: Op) -> list[Value]:
    return [value for part in parts_of(op) for value in part.dependencies]


class Departures:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger) -> None:
        self.anchors = Anchors(flows)
        self.inherited = {side: Taint() for side in SIDES}
        self.cleared: set[tuple[Side, int]] = set()  # unpaired ops in regions that were checked
        self.outside_data: dict[Version, ValuePair] = {}  # by the candidate's; equal but for dtype
        self.drift = 0.0  # the largest healthy gap in a forward pass so far
        self.scalar_drift = 0.0
        self.branch: Pair | None = None  # the first number, read by Python, that is another
        self.derailed: Finding | None = None  # set once the runs part ways after that number
        self.first_flip: Pair | None = None
        self._flipped = {side: Taint() for side in SIDES}
        self._flows, self._ledger = flows, ledger
        self._suspects: dict[Side, dict[Version, _Suspect]] = {side: {} for side in SIDES}
        self._differing_data: set[Version] = set()
        self._order_is_random = False

    def inherits(self, side: Side, op: Op) -> bool:
        return self.value_inherits(side, _dependencies(op))

    def value_inherits(self, side: Side, values: Sequence[Value]) -> bool:
        suspects = self._suspects_of(side, values)
        return self.inherited[side].reaches(values) or any(s.is_real for s in suspects)

    def report(self, finding: Finding, pair: Pair | None = None) -> None:
        self._ledger.add(finding)
        op = self._flows[finding.side].trace[finding.index]
        self.inherited[finding.side].add(op)
        for side, paired in zip(SIDES, pair.ops, strict=True) if pair else ():
            self.inherited[side].add(paired)
        if finding.cause == "random" and any(frame.file == _SAMPLER for frame in op.stack):
            self._order_is_random = True

    def pass_on(self, side: Side, op: Op, suspect: _Suspect | None = None) -> None:
        """Let the op's outputs descend from whatever its inputs do."""
        for part in parts_of(op):
            inputs = part.dependencies
            open_suspects = [s for s in self._suspects_of(side, inputs) if not s.is_real]
            inherits, flipped = (
                self.value_inherits(side, inputs),
                self._flipped[side].reaches(inputs),
            )
            for value in part.output_values:
                if inherits:
                    self.inherited[side].add_value(value)
                if flipped:
                    self._flipped[side].add_value(value)
                if not self.anchors.holds(side, op) and (suspect or open_suspects):
                    self._suspects[side][value.version] = suspect or open_suspects[0]

    def accept(self, pair: Pair, suspect: _Suspect | None = None) -> None:
        """Anchor the pair, unless it is under suspicion or is a cast that routes look through."""
        op = pair.candidate
        if suspect is None and (traits.role(op) == "compute" or op.written):
            self.anchors.add(*pair.ops, pair.outputs)
        if pair.is_identical and not any(_keeps_old_elements(op) for op in pair.ops):
            return
        for side, paired in zip(SIDES, pair.ops, strict=True):
            self.pass_on(side, paired, suspect)

    def accept_identical(self, pair: Pair) -> None:
        if links := self._indirect_inputs(pair):
            self.clear(collect(self.anchors, links))
        self.accept(pair)

    def clear(self, region: Region) -> None:
        self.cleared.update((side, op.index) for side in SIDES for op in region.ops(side))

    def judge(self, pair: Pair) -> bool:
        """Look for a departure at a pair that differs. Returns whether one explains it."""
        arguments = argument_differences(*pair.ops, 16 * self.scalar_drift)
        is_dead = self._flows["candidate"].is_dead(pair.candidate)
        if is_dead or (traits.role(pair.candidate) == "move" and not pair.candidate.written):
            self.accept(pair)
            return is_dead
        inherits = any(self.inherits(side, op) for side, op in zip(SIDES, pair.ops, strict=True))
        if pair.same_code and self._report_plain_departure(pair, arguments, inherits):
            self.accept(pair)
            return True
        inputs = [(side, _dependencies(op)) for side, op in zip(SIDES, pair.ops, strict=True)]
        suspects = [s for side, values in inputs for s in self._suspects_of(side, values)]
        if suspect := next((s for s in suspects if not s.is_real), None):
            is_cleared = self._has_come_together(pair, suspect)
            self.accept(pair, None if is_cleared or suspect.is_real else suspect)
            return not is_cleared
        suspect = None if suspects else self._suspect_at(pair, arguments, inherits)
        self.accept(pair, None if suspect is None or suspect.is_real else suspect)
        if suspect and not suspect.is_real and self._is_end(pair):
            self._convict(suspect, pair)
        if suspect is None and not inherits:
            self._note_healthy(pair)
        return suspect is not None

    def judge_exit(self, exits: ValuePair, what: str) -> bool:
        """Check values that the runs end with. Returns whether they stand for the same thing."""
        if self.anchors.is_plain(*exits):
            return True
        suspects = [
            s for side, v in zip(SIDES, exits, strict=True) for s in self._suspects_of(side, [v])
        ]
        if any(suspect.is_real for suspect in suspects):
            return False
        if not suspects and self._are_close([exits], 0.0):
            self.clear(collect(self.anchors, [exits]))
            return True
        region = examine(self.anchors, [exits])
        if suspects:
            if not self._clears(region, suspects[0]):
                self._convict(suspects[0], None)
            return not suspects[0].is_real
        inherits = any(self.value_inherits(s, [v]) for s, v in zip(SIDES, exits, strict=True))
        finding = self._verdict_on(region, [exits], None, [], inherits, what)
        if finding:
            self._convict(_Suspect(finding, 0, 0), None)
        return finding is None

    def note_read(self, pair: Pair) -> None:
        """A number that Python took out of a tensor may steer it, or come back as an argument."""
        a, b = pair.reference.returned, pair.candidate.returned
        if a == b or not all(isinstance(number, int | float) for number in (a, b)):
            return
        if math.isfinite(a) and math.isfinite(b):
            self.scalar_drift = max(self.scalar_drift, abs(a - b) / max(abs(a), abs(b)))
        if all(not math.isfinite(number) or float(number).is_integer() for number in (a, b)):
            self.branch = self.branch or pair

    def _suspects_of(self, side: Side, values: Iterable[Value]) -> list[_Suspect]:
        known = self._suspects[side]
        return [known[value.version] for value in values if value.version in known] if known else []

    def _report_plain_departure(
        self, pair: Pair, arguments: list[ArgumentDifference], inherits: bool
    ) -> bool:
        plain = next((argument for argument in arguments if argument.is_plain), None)
        if plain and not (self.branch or (inherits and self._has_other_shapes(pair))):
            self.report(explanations.argument(pair.candidate, plain, pair.metrics), pair)
            return True
        for values in pair.inputs:
            if (data := self.anchors.outside_data(*values)) and not self._is_same_data(data):
                if data[1].version not in self._differing_data and not self._order_is_random:
                    self.report(explanations.outside_data(pair.candidate, data, pair.metrics), pair)
                self._differing_data.add(data[1].version)
                for side, op in zip(SIDES, pair.ops, strict=True):
                    self.inherited[side].add(op)
                return True
        return False

    def _is_same_data(self, data: ValuePair) -> bool:
        version = data[1].version
        known = self.outside_data.get(version)
        if (known and known[1].serial == data[1].serial) or any(value.skipped for value in data):
            return True
        # Weights were there from the start; other data may be what an earlier op computed.
        drift = 0.0 if data[1].label else 4 * self.drift
        if version in self._differing_data or not same_data(*data, min(drift, 0.2)):
            return False
        self.outside_data[version] = data
        return True

    def _indirect_inputs(self, pair: Pair) -> list[ValuePair]:
        return [
            values
            for values in pair.inputs
            if not (self.anchors.is_plain(*values) or any(value.skipped for value in values))
            and not (pair.same_code and self.anchors.outside_data(*values))
            and not any(self._is_scratch(side, v) for side, v in zip(SIDES, values, strict=True))
        ]

    def _is_scratch(self, side: Side, value: Value) -> bool:
        writer = self._flows[side].writer(value)
        if writer is None or traits.role(writer) == "allocation":
            return writer is not None
        results = (writer.output_values[position] for position in traits.result_outputs(writer))
        return all(result.version != value.version for result in results)

    @staticmethod
    def _has_other_shapes(pair: Pair) -> bool:
        return bool(pair.other_shape) or any(a.shape != b.shape for a, b in pair.inputs)

    @staticmethod
    def _are_close(links: list[ValuePair], rounding: float) -> bool:
        return all(value_gap(a, b) <= 2 * rounding for a, b in links)

    def _suspect_at(
        self, pair: Pair, arguments: list[ArgumentDifference], inherits: bool
    ) -> _Suspect | None:
        links = self._indirect_inputs(pair)
        is_other_call = bool(arguments or pair.other_shape or pair.has_unmatched_inputs)
        if inherits and self._has_other_shapes(pair):
            return None
        if not is_other_call and self._are_close(links, coarsest_unit(*pair.ops)):
            if links:
                self.clear(collect(self.anchors, links))
            return None
        exits = self._exits(pair, links)
        region = examine(self.anchors, exits) if exits else Region(agrees=not arguments)
        only_the_call = self._are_close(links, coarsest_unit(*pair.ops) + 2 * self.drift)
        finding = self._verdict_on(
            region, exits, pair, arguments if only_the_call else [], inherits, ""
        )
        if finding is None:
            return None
        suspect = _Suspect(finding, region.apart, pair.gap)
        is_own_argument = finding.cause == "argument" and finding.index == pair.candidate.index
        if finding.cause in ("random", "precision") or (
            pair.same_code and is_own_argument and not pair.other_shape
        ):
            self._convict(suspect, pair)
        return suspect

    def _exits(self, pair: Pair, links: list[ValuePair]) -> list[ValuePair]:
        """Outputs, which show whether a difference matters, unless the op cannot be rerun."""
        if pair.other_shape:
            return [pair.other_shape]
        if any(obstacle(op) for op in pair.ops):
            return [values for values in links if values[0].numel == values[1].numel]
        return [values for values, _ in pair.differing]

    def _verdict_on(
        self,
        region: Region,
        exits: list[ValuePair],
        pair: Pair | None,
        arguments: list[ArgumentDifference],
        inherits: bool,
        what: str,
    ) -> Finding | None:
        if region.agrees is None and not region.is_too_long:
            allowed = 16 * self.drift + 64 * coarsest_unit(*(op for _, op in region.as_recorded))
            region.agrees = max(value_gap(*values) for values in exits) <= min(allowed, 0.3)
        if region.agrees or region.is_too_long:
            if region.agrees:
                self.clear(region)
            return None
        if self._order_is_random or (inherits and (region.as_recorded or region.apart == math.inf)):
            return None
        sides = zip(SIDES, zip(*exits, strict=True), strict=True) if exits else ()
        values = (
            [(s, _dependencies(op)) for s, op in zip(SIDES, pair.ops, strict=True)]
            if pair
            else sides
        )
        reshaped = region.apart == math.inf and any(self._flipped[s].reaches(v) for s, v in values)
        if reshaped:  # as when a near tie sends a token to another expert; the results will tell
            return None
        if self.branch:
            return explanations.branch(self.branch)
        return explanations.region(self.anchors, region, exits, pair, arguments, self.cleared, what)

    def _has_come_together(self, pair: Pair, suspect: _Suspect) -> bool:
        suspect.age += 1
        is_end = self._is_end(pair)
        is_near = pair.gap <= 32 * coarsest_unit(*pair.ops) + 4 * self.drift
        if not pair.other_shape and (is_end or is_near or pair.gap < suspect.level / 4):
            exits = self._exits(pair, self._indirect_inputs(pair))
            if exits and self._clears(examine(self.anchors, exits), suspect):
                return True
            suspect.chances -= 1
        suspect.level = pair.gap
        if is_end or not suspect.chances or suspect.age > _LONGEST_SUSPICION:
            self._convict(suspect, pair)
        return False

    def _clears(self, region: Region, suspect: _Suspect) -> bool:
        """A difference that is merely diluted, as in a residual stream, shrinks only slowly."""
        if is_cleared := bool(region.agrees) and region.apart < suspect.apart / 20:
            self.clear(region)
        return is_cleared

    def _is_end(self, pair: Pair) -> bool:
        return all(
            all(map(self._flows[side].is_end, parts_of(op)))
            for side, op in zip(SIDES, pair.ops, strict=True)
        )

    def _convict(self, suspect: _Suspect, pair: Pair | None) -> None:
        suspect.is_real = True
        if suspect.finding.cause != "precision":  # a flipped branch is blamed with the results
            self.report(suspect.finding, pair)
            return
        self.derailed = suspect.finding
        for side, op in zip(SIDES, pair.ops, strict=True) if pair else ():
            self.inherited[side].add(op)

    def _note_healthy(self, pair: Pair) -> None:
        if pair.chose_differently or pair.other_shape:
            self.first_flip = self.first_flip or pair
            for side, op in zip(SIDES, pair.ops, strict=True):
                self._flipped[side].add(op)
        is_scaled = any(traits.is_loss_scaling(op) for op in pair.ops)
        if pair.candidate.phase == "forward" and pair.gap < 0.3 and not is_scaled:
            self.drift = max(self.drift, pair.gap)


def _keeps_old_elements(op: Op) -> bool:
    return any(not op.output_values[after].fills_storage for after in op.written.values())
