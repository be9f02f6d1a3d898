"""The comparison with no tolerance given: each op answers for its own error, not what it inherits."""

from typing import NamedTuple

from opdiff._align import Row
from opdiff._findings import SIDES, Side
from opdiff._judge import explanations
from opdiff._judge.budget import working_unit
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.departures import Departures
from opdiff._judge.garbage import UNINITIALISED, Garbage
from opdiff._judge.kernels import Check, check_kernel, has_non_finite_input, kernel_finding
from opdiff._judge.ledger import UNPAIRED, Ledger
from opdiff._judge.metrics import Tolerance, value_gap
from opdiff._judge.pairs import Pair, coarsest_unit
from opdiff._judge.regions import collect, examine
from opdiff._judge.results import LooseEnds, ResultPair, gap_in_any_order, named_results
from opdiff._judge.wording import other
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Value

_AMPLIFICATION = 16  # how much an op that cannot be replayed may magnify its inputs' difference


class _Unpaired(NamedTuple):
    side: Side
    index: int
    replayed: bool
    is_settled: bool  # it is wrong, or only changes a dtype or device


class AutomaticJudge:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger) -> None:
        self.departures = Departures(flows, ledger)
        self.results: list[ResultPair] = []
        self._flows, self._ledger = flows, ledger
        self._garbage = Garbage()
        self._loose_ends = LooseEnds(flows)
        self._unpaired: list[_Unpaired] = []
        self._differing: list[tuple[int, int]] = []

    def judge_row(self, row: Row) -> None:
        ops = {
            s: self._flows[s].trace[i] for s, i in zip(SIDES, row, strict=False) if i is not None
        }
        roles = {traits.role(op) for op in ops.values()}
        if "allocation" in roles:
            self._ledger.skipped(UNINITIALISED)
        elif len(ops) == 1:
            if roles != {"read"}:
                self._judge_unpaired(*ops.popitem())
        else:
            judge = self._judge_read if "read" in roles else self._judge_pair
            judge(Pair(ops["reference"], ops["candidate"], row.same_code, Tolerance()))

    def finish(self) -> None:
        named = named_results(*(flow.trace for flow in self._flows.values()))
        usable = [result for result in named if not self._holds_garbage(result.values)]
        self.results = [r for r in usable if self.departures.judge_exit(r.values, r.name)]
        self._judge_loose_ends(named)
        self._add_paired_ends(named)
        for side, index, replayed, is_settled in self._unpaired:
            # An unpaired op counts as compared if what it led to was.
            if is_settled or (side, index) in self.departures.cleared:
                self._ledger.compared(self._flows[side].trace[index], replayed=replayed, side=side)
            else:
                self._ledger.skipped(UNPAIRED)

    def _holds_garbage(self, values: tuple[Value, Value]) -> bool:
        return any(self._garbage.holds(side, v) for side, v in zip(SIDES, values, strict=True))

    def _judge_read(self, pair: Pair) -> None:
        if not any(map(self._holds_garbage, pair.inputs)) and not self._flows["candidate"].is_dead(
            pair.candidate
        ):
            self.departures.note_read(pair)

    def _judge_unpaired(self, side: Side, op: Op) -> None:
        is_move = traits.role(op) == "move"
        if not is_move:
            self._ledger.unpaired(side, op)
        if self._garbage.is_read_by(side, op):
            self._garbage.spread(side, op)
            self._ledger.skipped(UNINITIALISED)
        else:
            check = check_kernel(side, op)
            if self._is_guilty(check):
                closing = f"The {other(side)} does not run this op."
                self.departures.report(kernel_finding(check, f"The {side}'s kernel", closing))
            replayed = check.judgement is not None
            self._unpaired.append(
                _Unpaired(side, op.index, replayed, (is_move and replayed) or check.is_wrong)
            )
            if not is_move:
                self._loose_ends.add(side, op)
        self.departures.pass_on(side, op)

    def _is_guilty(self, check: Check) -> bool:
        """Kernels disagree about NaNs, which is no news where an earlier fault made them."""
        inherits = check.is_wrong and self.departures.inherits(check.side, check.op)
        return check.is_wrong and not (inherits and has_non_finite_input(check.op))

    def _judge_pair(self, pair: Pair) -> None:
        if traits.role(pair.candidate) == "compute":
            self._loose_ends.next_stretch()
        if reason := pair.skipped or self._garbage_explains(pair):
            self._ledger.skipped(reason)
            self.departures.accept(pair)
            return
        if pair.is_identical:
            self._ledger.compared_pair(pair)
            self.departures.accept_identical(pair)
            return
        inherits = any(
            self.departures.inherits(s, op) for s, op in zip(SIDES, pair.ops, strict=True)
        )
        checks = [check_kernel(side, op) for side, op in zip(SIDES, pair.ops, strict=True)]
        is_wrong = self._blame_kernel(pair, checks)
        departed = self.departures.judge(pair)
        unknown = next((check for check in checks if check.judgement is None), None)
        if unknown and self._flows["candidate"].is_dead(pair.candidate):
            self._ledger.skipped("unused")
            return
        if unknown and not (is_wrong or departed):
            self._judge_by_sides(pair, unknown.obstacle, inherits)
        self._ledger.compared_pair(pair, replayed=unknown is None or unknown.obstacle == "random")
        self._ledger.inheriting += inherits
        self._differing.append((pair.reference.index, pair.candidate.index))

    def _garbage_explains(self, pair: Pair) -> str | None:
        reads = any(self._garbage.is_read_by(s, op) for s, op in zip(SIDES, pair.ops, strict=True))
        if not reads:
            partly = any(
                value.state != "initialised" for values in pair.outputs for value in values
            )
            return UNINITIALISED if partly and not pair.is_identical else None
        holders = [values for values in pair.inputs if self._holds_garbage(values)]
        rounding = 4 * (coarsest_unit(*pair.ops) + self.departures.drift)
        readable = holders and not any(value.skipped for values in holders for value in values)
        if readable and (pair.is_identical or all(value_gap(*v) <= rounding for v in holders)):
            return None
        for side, op in zip(SIDES, pair.ops, strict=True):
            self._garbage.spread(side, op)
        return UNINITIALISED

    def _blame_kernel(self, pair: Pair, checks: list[Check]) -> bool:
        guilty = [check for check in checks if self._is_guilty(check)]
        if not guilty:
            return False
        check = max(reversed(guilty), key=lambda check: check.score)
        rival = next(each for each in checks if each is not check)
        closing = f"The {rival.side} is right."
        if rival.is_wrong:
            closing = f"The {rival.side}'s is wrong too, in another way."
        elif rival.judgement is None:
            closing = f"The {rival.side}'s cannot be replayed."
        finding = kernel_finding(check, f"The {check.side}'s kernel", closing, metrics=pair.metrics)
        if rival.is_wrong and finding.error and pair.gap < finding.error.relative_l2 / 2:
            self._ledger.notes.append(
                f"{check.op.name} at {check.op.source} is inaccurate on both sides, in the same way."
            )
            return False
        self.departures.report(finding, pair)
        return True

    def _judge_by_sides(self, pair: Pair, obstacle: str, inherits: bool) -> None:
        reference, candidate = pair.ops
        registered = Tolerance(
            traits.registration(candidate).rtol, traits.registration(candidate).atol
        )
        visible = [values for values in pair.inputs if not any(value.skipped for value in values)]
        inherited = max((value_gap(*values) for values in visible), default=0.0)
        if candidate.kind != "op" or len(visible) < len(pair.inputs):
            inherited = max(inherited, self.departures.drift)
        drew = reference.rng is not None or candidate.rng is not None
        if registered.is_given and not drew:
            strict = Pair(reference, candidate, pair.same_code, registered)
            if strict.metrics and strict.metrics.share_off and not inherits:
                limits = registered.resolved(*(value.dtype for value in strict.outputs[0]))
                self.departures.report(
                    explanations.past_tolerance(candidate, "candidate", strict.metrics, limits),
                    pair,
                )
            return
        rounding = max(working_unit(value.dtype) for values in pair.all_outputs for value in values)
        allowed = _AMPLIFICATION * inherited + 4 * max(rounding, coarsest_unit(*pair.ops))
        if (
            drew
            and _draws_differ(pair)
            and (pair.chose_differently or pair.gap > min(allowed, 0.1))
        ):
            self.departures.report(
                explanations.random("candidate", candidate, reference, pair.metrics), pair
            )
        elif not inherits and (pair.gap > allowed or (pair.chose_differently and not inherited)):
            finding = explanations.unexplained(pair, obstacle, inherited)
            if drew:
                finding = explanations.random("candidate", candidate, reference, pair.metrics)
            self.departures.report(finding, pair)

    def _judge_loose_ends(self, named: list[ResultPair]) -> None:
        writers = {
            (s, v.writer or 0)
            for result in named
            for s, v in zip(SIDES, result.values, strict=True)
            if v.writer is not None
        }
        for ends in self._loose_ends.by_stretch(writers):
            lost = {side: [v for v in ends[side] if not self._has_twin(side, v)] for side in SIDES}
            if all(lost.values()):
                candidate = lost["candidate"][0]
                reference = max(
                    lost["reference"],
                    key=lambda v: (v.label == candidate.label, v.shape == candidate.shape),
                )
                self.departures.judge_exit((reference, candidate), "last tensor")

    def _has_twin(self, side: Side, value: Value) -> bool:
        anchors = self.departures.anchors
        for twin in self._loose_ends.likeliest_twins(side, value, other(side)):
            exits = (value, twin) if side == "reference" else (twin, value)
            rounding = max(unit(value.dtype), unit(twin.dtype))
            if value_gap(*exits) <= 2 * rounding:
                region = collect(anchors, [exits])
            elif (region := examine(anchors, [exits])).agrees is False:
                close = 8 * rounding + 4 * self.departures.drift
                if value_gap(*exits) < 0.5 or gap_in_any_order(*exits) > min(close, 0.02):
                    continue
            elif region.agrees is None and value_gap(*exits) > 0.3 and not region.is_too_long:
                continue
            self.departures.clear(region)
            if side == "candidate" and exits[0].shape == value.shape:
                self._add_end(self._flows[side].trace[value.writer or 0], exits)
            return True
        return False

    def _add_paired_ends(self, named: list[ResultPair]) -> None:
        known = {result.values[1].version for result in named}
        for indices in self._differing:
            ops = [
                flow.trace[index] for flow, index in zip(self._flows.values(), indices, strict=True)
            ]
            if not self.departures.anchors.holds("candidate", ops[1]):
                continue
            flow = self._flows["candidate"]
            firsts = {
                p.output_values[0].serial
                for p in flow.parts(indices[1])
                if p.outputs and flow.is_end(p)
            }
            for values in Pair(ops[0], ops[1], True, Tolerance()).outputs if firsts else ():
                if (
                    values[1].serial in firsts
                    and values[1].version not in known
                    and values[1].numel
                ):
                    self._add_end(ops[1], values)

    def _add_end(self, op: Op, values: tuple[Value, Value]) -> None:
        name = values[1].label or f"result of {op.name} at {op.source}"
        self.results.append(ResultPair(name, "end", op.step, values))


def _draws_differ(pair: Pair) -> bool:
    a, b = (op.output_values[0] for op in pair.ops)
    same_kind = (a.device, a.strides) == (b.device, b.strides)
    draws_floats = is_inexact(a.dtype) and a.dtype != b.dtype
    return pair.reference.rng != pair.candidate.rng or not same_kind or draws_floats
