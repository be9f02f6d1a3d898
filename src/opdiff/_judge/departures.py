"""Finds where the sides stopped doing the same thing: an argument, an input, or the structure.

A departure that might be a harmless rewrite, such as scaling the query instead of the scores, is
only a suspect. It becomes a finding unless the two sides come together again.
"""

import math

import torch

from opdiff._align import Rows
from opdiff._findings import SIDES, Finding, Side
from opdiff._judge import explanations, guards
from opdiff._judge.blaming import Blaming
from opdiff._judge.constants import ArgumentDifference, allowed_drift, same_data
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.gradients import lone_gradient
from opdiff._judge.ledger import Ledger
from opdiff._judge.lineage import Inputs, Suspect, inputs_of, on_sides
from opdiff._judge.metrics import value_gap
from opdiff._judge.pairs import Pair, ValuePair, coarsest_unit
from opdiff._judge.ranks.arrivals import arrived_alike
from opdiff._judge.regions import Region, collect, examine
from opdiff._judge.replay import obstacle, parts_of
from opdiff._judge.twins import blame_twins, differing_arguments, has_other_options
from opdiff._ops import traits
from opdiff._ops.choices import POOLS
from opdiff._trace import Op, Version

_MOST_FAILED_RERUNS = 6
_LONGEST_SUSPICION = 400  # pairs
_LARGEST_HEALTHY_GAP = 0.3
_OPAQUE_GROWTH = 4


def _are_close(links: list[ValuePair], rounding: float) -> bool:
    return all(value_gap(a, b) <= 2 * rounding for a, b in links)


class Departures(Blaming):
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger) -> None:
        super().__init__(flows, ledger)
        self.outside_data: dict[Version, ValuePair] = {}  # by the candidate's; equal but for dtype
        self.first_flip: Pair | None = None
        self._differing_data: set[Version] = set()
        self._lone_gradient = lone_gradient(*(flow.trace for flow in flows.values()))
        self._has_rerouted = False
        self._inherited_gap = 0.0

    def note_op(self, side: Side, op: Op) -> None:
        """A missing gradient is reported in its turn, unless something before it explains it."""
        if traits.is_narrowed(op):
            where = f"{op.output_values[0].device} has no float64, and gives float32"
            self._ledger.notes.append(f"The {side}'s {where} at {op.source}.")
        lone = self._lone_gradient
        if lone and (lone.side, lone.index) == (side, op.index):
            is_explained = self._has_rerouted or self.steering.has_parted(op)
            if not (is_explained or self.steering.explains(lone)):
                self.report(lone)
            self.steering.part_after(op.step)

    def has_note_in(self, rows: Rows) -> bool:
        lone = self._lone_gradient
        return lone is not None and lone.index in getattr(rows, lone.side)

    def accept(self, pair: Pair, suspect: Suspect | None = None) -> None:
        """Anchor the pair, unless it is under suspicion or later ops may get other data from it."""
        suspect = None if suspect is None or suspect.is_real else suspect
        is_anchor = suspect is None and not (pair.is_cast or pair.writes_elsewhere)
        if is_anchor:
            self.anchors.add(*pair.ops, pair.outputs)
        keeps_old_elements = any(
            not op.output_values[after].fills_storage
            for op in pair.ops
            for after in op.written.values()
        )
        if keeps_old_elements or pair.skipped or not pair.is_identical:
            for side, op in pair.sides:
                self.lineage.pass_on(side, op, suspect, is_anchor=is_anchor)

    def accept_identical(self, pair: Pair) -> None:
        if links := self._indirect_inputs(pair):
            self.clear(collect(self.anchors, links))
        self.accept(pair)

    def clear(self, region: Region) -> None:
        self.cleared.update((side, op.index) for side in SIDES for op in region.ops(side))

    def note_healthy(self, pair: Pair) -> None:
        """The pair differs, and only rounding is the reason."""
        if pair.chose_differently or pair.other_shape:
            self.first_flip = self.first_flip or pair
            self.lineage.flipped.add_pair(pair)
            indices = any(values[0].dtype == torch.int64 for values, _ in pair.differing)
            if (indices or pair.other_shape) and pair.candidate.name not in POOLS:
                self.lineage.rerouted.add_pair(pair)
                self._has_rerouted = True
        if pair.candidate.phase == "forward" and pair.gap < _LARGEST_HEALTHY_GAP:
            self.drift = max(self.drift, pair.gap)

    def judge(self, pair: Pair) -> bool:
        """Look for a departure at a pair that differs. Returns whether one explains it."""
        op = pair.candidate
        is_moot = self.flows["candidate"].is_dead(op) or traits.is_grad_scalers(op)
        if is_moot or pair.is_cast or self.steering.has_parted(op):
            self.accept(pair)
            return is_moot or not pair.is_cast
        inputs = inputs_of(*pair.sides)
        arguments = differing_arguments(pair, 16 * self.steering.scalar_drift(op))
        context = inputs + self._forward_inputs(pair)
        if self._inherits_unseen(pair, context) or (
            pair.has_other_shapes and self.lineage.inherits(context)
        ):
            self.accept(pair)
            self.lineage.inherited.add_pair(pair)
            return True
        if self.lineage.rerouted.reaches(context) and pair.has_other_shapes:
            self.accept(pair)
            self.lineage.rerouted.add_pair(pair)
            return True
        if pair.same_code and self._report_plain_departure(pair, arguments):
            self.accept(pair)
            return True
        suspects = self.lineage.suspects(inputs)
        if suspect := next((s for s in suspects if not s.is_real), None):
            is_cleared = self._has_come_together(pair, suspect)
            self.accept(pair, None if is_cleared else suspect)
            return not is_cleared
        suspect = None if suspects else self._suspect_at(pair, arguments, context)
        self.accept(pair, suspect)
        return suspect is not None

    def judge_exit(self, exits: ValuePair, what: str) -> bool:
        """Check values that the runs end with. Returns whether they stand for the same thing."""
        if self.anchors.is_plain(*exits):
            return True
        suspects = self.lineage.suspects(on_sides(exits))
        if any(suspect.is_real for suspect in suspects):
            return False
        if not suspects and _are_close([exits], 0.0):
            self.clear(collect(self.anchors, [exits]))
            return True
        region = examine(self.anchors, [exits])
        if suspects and self._clears(region, suspects[0]):
            return True
        if not suspects and not self._disagrees(region, [exits], on_sides(exits)):
            return True
        computes = any(traits.role(op) == "compute" for side in SIDES for op in region.ops(side))
        if not (suspects or computes) and self.lineage.inherits(on_sides(exits)):
            return False  # after a fault, values no longer tell which unnamed result is which
        if not suspects:
            found = explanations.region(self.anchors, region, [exits], None, [], self.cleared, what)
            suspects = [Suspect(self._sharpened(found, region, [exits]))]
        self._convict(suspects[0], None)
        return False

    def _inherits_unseen(self, pair: Pair, inputs: Inputs) -> bool:
        """What an opaque op read is not recorded, and may be anything that a fault has reached."""
        if self.lineage.inherits(inputs) and pair.gap < math.inf:
            self._inherited_gap = max(self._inherited_gap, pair.gap)
        is_opaque = pair.candidate.kind == "opaque"
        return is_opaque and 0 < pair.gap <= _OPAQUE_GROWTH * self._inherited_gap

    def _forward_inputs(self, pair: Pair) -> Inputs:
        """A gradient may be a constant, and still have its shape from a forward op that differs."""
        backward = ((side, op.forward) for side, op in pair.sides if op.forward is not None)
        return inputs_of(*((side, self.flows[side].trace[index]) for side, index in backward))

    def _report_plain_departure(self, pair: Pair, arguments: list[ArgumentDifference]) -> bool:
        if plain := next((argument for argument in arguments if argument.is_plain), None):
            self.report(explanations.argument(pair.candidate, plain, pair.metrics), pair)
            return True
        for values in pair.inputs:
            data = self.anchors.outside_data(*values)
            if data and not self._is_same_data(data, pair.candidate.phase):
                if data[1].version not in self._differing_data:
                    self.report(explanations.outside_data(pair.candidate, data, pair.metrics))
                self._differing_data.add(data[1].version)
                self.lineage.inherited.add_pair(pair)
                return True
        return False

    def _is_same_data(self, data: ValuePair, phase: str) -> bool:
        version = data[1].version
        known = self.outside_data.get(version)
        if (known and known[1].serial == data[1].serial) or any(value.skipped for value in data):
            return True
        drift = allowed_drift(data[1], phase, self.drift)
        if version in self._differing_data or not same_data(*data, drift):
            return False
        self.outside_data[version] = data
        return True

    def _indirect_inputs(self, pair: Pair) -> list[ValuePair]:
        """The inputs that did not come the same way on both sides."""
        return [
            values
            for values in pair.inputs
            if not (self.anchors.is_plain(*values) or any(value.skipped for value in values))
            and not (pair.same_code and self.anchors.outside_data(*values))
            and not any(self.flows[side].is_scratch(value) for side, value in on_sides(values))
            and not arrived_alike(self.flows, values, self.drift)
        ]

    def _suspect_at(
        self, pair: Pair, arguments: list[ArgumentDifference], inputs: Inputs
    ) -> Suspect | None:
        links, rounding = self._indirect_inputs(pair), coarsest_unit(*pair.ops)
        is_other_call = bool(arguments or pair.other_shape or pair.has_unmatched_inputs)
        if not (is_other_call or has_other_options(pair)) and _are_close(links, rounding):
            if links:
                self.clear(collect(self.anchors, links))
            return None
        exits = self._exits(pair, links)
        region = examine(self.anchors, exits) if exits else Region(agrees=not arguments)
        if not self._disagrees(region, exits, inputs):
            return None
        own = arguments if _are_close(links, rounding + 2 * self.drift) else []
        finding = explanations.region(self.anchors, region, exits, pair, own, self.cleared, "")
        suspect = Suspect(self._sharpened(finding, region, exits), region.apart, pair.gap)
        is_certain = finding.cause == "random" or (own and pair.same_code and not pair.other_shape)
        if is_certain or self._is_end(pair):
            self._convict(suspect, pair)
        return suspect

    def _sharpened(self, finding: Finding, region: Region, exits: list[ValuePair]) -> Finding:
        if finding.cause != "structure" or region.as_recorded:
            return finding
        too_large = guards.out_of_range(self.anchors, region, exits)
        op = self.flows[finding.side].trace[finding.index]
        overflow = guards.overflow_behind(self.anchors, too_large, op)
        return overflow or blame_twins(region, self.drift, self.lineage.inherited) or finding

    @staticmethod
    def _exits(pair: Pair, links: list[ValuePair]) -> list[ValuePair]:
        """Outputs, which show whether a difference matters, unless the op cannot be rerun."""
        if pair.other_shape:
            return [pair.other_shape]
        if any(obstacle(op) for op in pair.ops):
            return [values for values in links if values[0].numel == values[1].numel]
        return [values for values, _ in pair.differing]

    def _disagrees(self, region: Region, exits: list[ValuePair], inputs: Inputs) -> bool:
        if region.is_too_long:
            return False
        if region.agrees is None:
            allowed = 16 * self.drift + 64 * coarsest_unit(*(op for _, op in region.as_recorded))
            gap = max(value_gap(*values) for values in exits)
            region.agrees = gap <= min(allowed, _LARGEST_HEALTHY_GAP)
        if region.agrees:
            self.clear(region)
            return False
        if self._reads_unshared_error(region):
            return False
        is_blind = region.apart == math.inf
        if (is_blind or region.as_recorded) and self.lineage.inherits(inputs):
            return False
        if self.lineage.inherits(inputs) and guards.out_of_range(self.anchors, region, exits):
            return False  # the narrower side has lost these values already
        # A near tie may send a token to another expert. The results will tell if that matters.
        is_flipped = is_blind and self.lineage.flipped.reaches(inputs)
        return not (is_flipped or self.lineage.rerouted.reaches(inputs))

    def _reads_unshared_error(self, region: Region) -> bool:
        """A paired op's output may have no twin to start from, as a packed dropout mask has not."""
        flow = self.flows["candidate"]
        entering = (value for part in region.parts["candidate"] for value in part.dependencies)
        return self.lineage.inherited.reaches(
            ("candidate", value)
            for value in entering
            if (writer := flow.writer(value))
            and writer.rng is not None
            and self.anchors.holds("candidate", writer)
            and not (self.anchors.twins(value) or flow.is_scratch(value))
        )

    def _has_come_together(self, pair: Pair, suspect: Suspect) -> bool:
        suspect.age += 1
        is_end = self._is_end(pair)
        is_near = pair.gap <= 32 * coarsest_unit(*pair.ops) + 4 * self.drift
        if not pair.other_shape and (is_end or is_near or pair.gap < suspect.level / 4):
            exits = self._exits(pair, self._indirect_inputs(pair))
            if exits and self._clears(examine(self.anchors, exits), suspect):
                return True
            suspect.failed_reruns += 1
        suspect.level = pair.gap
        is_hopeless = suspect.failed_reruns >= _MOST_FAILED_RERUNS
        if is_end or is_hopeless or suspect.age > _LONGEST_SUSPICION:
            self._convict(suspect, pair)
        return False

    def _clears(self, region: Region, suspect: Suspect) -> bool:
        """A difference that is merely diluted, as in a residual stream, shrinks only slowly."""
        if is_cleared := bool(region.agrees) and region.apart < suspect.apart / 20:
            self.clear(region)
        return is_cleared

    def _is_end(self, pair: Pair) -> bool:
        return all(
            self.flows[side].is_end(part) for side, op in pair.sides for part in parts_of(op)
        )

    def _convict(self, suspect: Suspect, pair: Pair | None) -> None:
        suspect.is_real = True
        op = self.flows[suspect.finding.side].trace[suspect.finding.index]
        if not (self.steering.has_parted(op) or self.steering.explains(suspect.finding)):
            self.report(suspect.finding, pair)
        elif pair:
            self.lineage.inherited.add_pair(pair)
