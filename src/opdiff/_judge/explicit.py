"""The comparison with `rtol` or `atol` given: the first aligned op outside `torch.isclose`."""

from opdiff._align import Row, Rows
from opdiff._findings import Finding, Side
from opdiff._judge import explanations
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.garbage import UNINITIALISED, Garbage
from opdiff._judge.ledger import UNPAIRED, Ledger
from opdiff._judge.lineage import Taint, inputs_of, on_sides
from opdiff._judge.metrics import Tolerance, measure, outside, same_bytes
from opdiff._judge.pairs import Pair, ValuePair, ops_in
from opdiff._judge.regions import Anchors
from opdiff._judge.results import ResultPair, named_results
from opdiff._ops import traits
from opdiff._trace import Op
from opdiff._trace.schema import Table


class ExplicitJudge:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger, tolerance: Tolerance) -> None:
        self.results: list[ResultPair] = []
        self._flows, self._ledger, self._tolerance = flows, ledger, tolerance
        self._garbage = Garbage(flows)
        self._inherited = Taint()
        self._anchors = Anchors(flows)
        self._first_cast: Finding | None = None

    def judge_row(self, row: Row) -> None:
        ops = ops_in(row, *(flow.trace for flow in self._flows.values()))
        roles = {traits.role(op) for op in ops.values()}
        if "read" in roles:
            return
        if inherits := self._inherited.reaches(inputs_of(*ops.items())):
            for side, op in ops.items():
                self._inherited.add_op(side, op)
        if "allocation" in roles:
            self._ledger.allocation(ops.popitem()[1])
        elif len(ops) == 2:
            pair = Pair(ops["reference"], ops["candidate"], row.same_code, self._tolerance)
            self._judge_pair(pair, inherits)
        else:
            side, op = ops.popitem()
            self._garbage.explains_op(side, op)
            if roles == {"compute"}:
                self._ledger.unpaired(side, op)
            self._ledger.skipped(UNPAIRED if roles == {"compute"} else "cast or copy on one side")

    def take_identical(self, rows: Rows, kinds: Table) -> bool:
        """They need no look, unless they may have to pass on garbage or an error."""
        return not (self._garbage.has_spread or self._inherited.exists)

    def finish(self) -> None:
        """A result that unpaired ops made is held to the tolerance too."""
        self.results = named_results(*(flow.trace for flow in self._flows.values()))
        for result in self.results:
            sides, op = on_sides(result.values), self._flows["candidate"].writer(result.values[1])
            is_scaled = result.loss_scales[0] != result.loss_scales[1]
            if (
                op is None
                or is_scaled
                or self._inherited.reaches(sides)
                or self._garbage.is_in(sides)
            ):
                continue
            reference, candidate = result.values
            if reference.shape != candidate.shape:
                self._ledger.add(explanations.other_shape(op, result.values, f"The {result.name}"))
            elif not self._is_close(result.values):
                metrics = measure(reference.peek(), candidate.peek(), self._tolerance)
                limits = self._tolerance.resolved(reference.dtype, candidate.dtype)
                self._ledger.add(explanations.past_tolerance(op, metrics, limits))
        if self._first_cast and not self._ledger.has_findings:
            self._ledger.add(self._first_cast)

    def _is_close(self, values: ValuePair) -> bool:
        reference, candidate = values
        if reference.skipped or candidate.skipped:
            return False
        if reference.shape != candidate.shape or same_bytes(*values):
            return reference.shape == candidate.shape
        limits = self._tolerance.resolved(reference.dtype, candidate.dtype)
        return not outside(reference.peek(), candidate.peek(), *limits).any()

    def _judge_pair(self, pair: Pair, inherits: bool) -> None:
        if pair.skipped:
            self._ledger.skipped(pair.skipped)
            return
        off = any(metrics.share_off for _, metrics in pair.differing)
        if self._garbage.explains_pair(pair, off, self._is_close):
            self._ledger.skipped(UNINITIALISED)
            return
        self._ledger.compared_pair(pair)
        if not (off or pair.other_shape):
            return
        op = pair.candidate
        if pair.is_cast and not inherits and not all(map(self._is_close, pair.inputs)):
            # The cast only shows what unpaired ops, or the data, brought to it.
            route = self._anchors.route("candidate", pair.inputs[0][1])
            if (op := self._flows["candidate"].writer(route.base) or op) is pair.candidate:
                self._first_cast = self._first_cast or self._finding(pair, op)
                return
        self._inherited.add_pair(pair)
        if inherits:
            self._ledger.inheriting += 1
        else:
            self._ledger.add(self._finding(pair, op))

    def _finding(self, pair: Pair, op: Op) -> Finding:
        if pair.other_shape:
            return explanations.other_shape(op, pair.other_shape)
        values, metrics = next(entry for entry in pair.differing if entry[1].share_off)
        limits = self._tolerance.resolved(*(value.dtype for value in values))
        return explanations.past_tolerance(op, metrics, limits)
