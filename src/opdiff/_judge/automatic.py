"""The comparison with no tolerance given: an op answers for its own error, not what it inherits."""

from opdiff._align import Row, Rows
from opdiff._findings import Side
from opdiff._judge import identical
from opdiff._judge.by_sides import judge_by_sides
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.departures import Departures
from opdiff._judge.ends import Ends
from opdiff._judge.errors import ErrorTracker
from opdiff._judge.garbage import UNINITIALISED, Garbage
from opdiff._judge.kernels import Check, kernel_finding
from opdiff._judge.ledger import UNPAIRED, Ledger
from opdiff._judge.lineage import inputs_of, on_sides
from opdiff._judge.metrics import Tolerance, value_gap
from opdiff._judge.pairs import Pair, ValuePair, coarsest_unit, ops_in
from opdiff._judge.results import ResultPair, named_results
from opdiff._ops import traits
from opdiff._trace import Op
from opdiff._trace.schema import Table


class AutomaticJudge:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger) -> None:
        self.departures = Departures(flows, ledger)
        self.results: list[ResultPair] = []
        self._flows, self._ledger = flows, ledger
        self._lineage = self.departures.lineage
        self._garbage = Garbage(flows)
        self._errors = ErrorTracker(flows["candidate"].trace)
        self._ends = Ends(flows, self.departures)
        self._awaiting: dict[tuple[Side, int], bool] = {}  # unpaired ops, and if they were replayed

    def judge_row(self, row: Row) -> None:
        ops = ops_in(row, *(flow.trace for flow in self._flows.values()))
        roles = {traits.role(op) for op in ops.values()}
        for side, op in ops.items():
            self.departures.note_op(side, op)
        if "allocation" in roles:
            self._ledger.allocation(ops.popitem()[1])
        elif len(ops) == 2:
            judge = self._judge_read if "read" in roles else self._judge_pair
            judge(Pair(ops["reference"], ops["candidate"], row.same_code, Tolerance()))
        elif "read" not in roles:
            self._judge_unpaired(*ops.popitem())

    def take_identical(self, rows: Rows, kinds: Table) -> bool:
        """Settle them all at once, unless something before them makes each worth a look."""
        if self._awaiting or self._garbage.has_spread or self.departures.has_note_in(rows):
            return False
        self.departures.anchors.add_rows(rows[kinds != identical.CASTS])
        if (kinds == identical.COMPUTES).any():
            self._ends.next_stretch()
        return True

    def pass_through(self, side: Side, outputs: Op, are_off: bool) -> None:
        """A compiled graph's outputs descend from their eager twins."""
        self.departures.note_op(side, outputs)
        self._lineage.pass_on(side, outputs)
        if are_off:
            self._lineage.inherited.add_op(side, outputs)
        if self._garbage.is_in(inputs_of((side, outputs))):
            self._garbage.explains_op(side, outputs)

    def finish(self) -> None:
        named = named_results(*(flow.trace for flow in self._flows.values()))
        clean = [result for result in named if not self._garbage.is_in(on_sides(result.values))]
        self.results = [r for r in clean if self.departures.judge_exit(r.values, r.name)]
        self.results += self._ends.judge(named)
        for (side, index), replayed in self._awaiting.items():
            # An unpaired op counts as compared if what it led to was.
            if (side, index) in self.departures.cleared:
                self._ledger.compared(self._flows[side].trace[index], replayed=replayed, side=side)
            else:
                self._ledger.skipped(UNPAIRED)

    def _judge_read(self, pair: Pair) -> None:
        if pair.reference.returned == pair.candidate.returned:
            return
        is_moot = self._flows["candidate"].is_dead(pair.candidate)
        if not (is_moot or self._garbage.is_in(inputs_of(*pair.sides))):
            self.departures.steering.note_read(pair)

    def _judge_unpaired(self, side: Side, op: Op) -> None:
        self._lineage.pass_on(side, op)
        is_move = traits.role(op) == "move"
        if not is_move:
            self._ledger.unpaired(side, op)
        if self._garbage.explains_op(side, op):
            self._ledger.skipped(UNINITIALISED)
            return
        check = self.departures.check(side, op)
        if check.judgement:
            self._ledger.alignment.rated(check.judgement.error, check.judgement.budget)
        is_guilty = self.departures.blame_unpaired(check)
        if is_guilty or (is_move and check.judgement):
            self._ledger.compared(op, side=side)
        else:
            self._awaiting[side, op.index] = check.judgement is not None
        if not is_move:
            self._ends.add_unpaired(side, op)

    def _judge_pair(self, pair: Pair) -> None:
        if traits.role(pair.candidate) == "compute":
            self._ends.next_stretch()
        if reason := pair.skipped or self._garbage_in(pair):
            self._ledger.skipped(reason)
            self.departures.accept(pair)
        elif pair.is_identical:
            self._ledger.compared_pair(pair)
            self.departures.accept_identical(pair)
        else:
            self._judge_differing(pair)

    def _garbage_in(self, pair: Pair) -> str | None:
        def agree(values: ValuePair) -> bool:
            return value_gap(*values) <= 4 * (coarsest_unit(*pair.ops) + self.departures.drift)

        is_garbage = self._garbage.explains_pair(pair, not pair.is_identical, agree)
        return UNINITIALISED if is_garbage else None

    def _judge_differing(self, pair: Pair) -> None:
        inherits = self._lineage.inherits(inputs_of(*pair.sides))
        checks = [self.departures.check(side, op) for side, op in pair.sides]
        is_explained = self._blame_kernel(pair, checks)
        # Where both sides are wrong alike, the reference that they were held to is in doubt.
        doubt = "both sides are far from its float64 reference" * (
            not is_explained and all(check.is_wrong for check in checks)
        )
        is_explained |= self.departures.judge(pair)
        unknown = next((check for check in checks if check.judgement is None), None)
        if unknown and self._flows["candidate"].is_dead(pair.candidate):
            self._ledger.skipped("unused")
            return
        finding = None
        # What a collective inherits is in the other ranks' traces, and `ranks` judges it.
        if (unknown or doubt) and not is_explained and pair.candidate.kind != "collective":
            obstacle = unknown.obstacle if unknown else doubt
            finding = judge_by_sides(pair, obstacle, inherits, self.departures.drift)
        if finding:
            self.departures.report(finding, pair)
        elif not (is_explained or inherits):
            self.departures.note_healthy(pair)
        replayed = unknown is None or unknown.obstacle == "random"
        self._ledger.compared_pair(pair, replayed=replayed, errors=self._errors.of(pair, checks))
        self._ledger.inheriting += inherits
        self._ends.add_pair(pair)

    def _blame_kernel(self, pair: Pair, checks: list[Check]) -> bool:
        guilty = [check for check in checks if self.departures.is_guilty(check)]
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
            where = f"{check.op.name} at {check.op.source}"
            self._ledger.notes.append(f"{where} is inaccurate on both sides, in the same way.")
            return False
        self.departures.report(finding, pair)
        return True
