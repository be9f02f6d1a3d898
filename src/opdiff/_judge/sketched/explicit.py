"""The comparison of sketches with `rtol` or `atol` given: an estimate of `torch.isclose`.

A sketch shows the typical element, so a few elements outside the tolerance can go unseen.
"""

from opdiff._findings import Finding, Side
from opdiff._judge import explanations
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.estimates import Distance, described, distance
from opdiff._judge.garbage import UNINITIALISED, Garbage
from opdiff._judge.ledger import UNPAIRED, Ledger
from opdiff._judge.lineage import Taint, inputs_of, on_sides
from opdiff._judge.metrics import Tolerance, measure
from opdiff._judge.pairs import ValuePair
from opdiff._judge.regions import Anchors
from opdiff._judge.sketched.ends import Ends
from opdiff._judge.sketched.pairs import SketchedPair
from opdiff._judge.sketched.results import Measured
from opdiff._judge.wording import number
from opdiff._ops import traits
from opdiff._trace import Op, Value


class ExplicitJudge:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger, tolerance: Tolerance) -> None:
        self._flows, self._ledger, self._tolerance = flows, ledger, tolerance
        self._garbage = Garbage(flows)
        self._inherited = Taint()

    def judge_unpaired(self, side: Side, op: Op) -> None:
        if self._inherited.reaches(inputs_of((side, op))):
            self._inherited.add_op(side, op)
        self._garbage.explains_op(side, op)
        if computes := traits.role(op) == "compute":
            self._ledger.unpaired(side, op)
        self._ledger.skipped(UNPAIRED if computes else "cast or copy on one side")

    def error_of(self, value: Value) -> float:
        """A tolerance makes no allowance for what is inherited."""
        return 0.0

    def pass_through(
        self, ops: dict[Side, Op], pair: SketchedPair | None, findings: list[Finding]
    ) -> None:
        inherits = self._inherited.reaches(inputs_of(*ops.items()))
        for finding in () if inherits else findings:
            self._ledger.add(finding)
        for side, op in ops.items() if inherits or findings else ():
            self._inherited.add_op(side, op)

    def judge_pair(self, pair: SketchedPair) -> None:
        if inherits := self._inherited.reaches(inputs_of(*pair.sides)):
            self._inherited.add_pair(pair)
        if pair.skipped:
            self._ledger.skipped(pair.skipped)
            return
        off = next((entry for entry in pair.distances if not self.is_close(*entry)), None)
        if off and self._garbage.explains_either(pair):
            self._ledger.skipped(UNINITIALISED)
            return
        self._ledger.compared_pair(pair)
        if not (off or pair.other_shape):
            return
        self._inherited.add_pair(pair)
        if inherits:
            self._ledger.inheriting += 1
        elif pair.other_shape:
            self._ledger.add(explanations.other_shape(pair.candidate, pair.other_shape))
        elif off:
            self._ledger.add(self._finding(self._op_to_blame(pair), *off))

    def _op_to_blame(self, pair: SketchedPair) -> Op:
        """A cast only shows what an unpaired op brought to it."""
        if pair.is_cast and pair.inputs:
            apart = distance(*pair.inputs[0])
            if apart and not self.is_close(pair.inputs[0], apart):
                base = Anchors(self._flows).route("candidate", pair.inputs[0][1]).base
                return self._flows["candidate"].writer(base) or pair.candidate
        return pair.candidate

    def judge_results(self, results: Measured, ends: Ends, *, is_golden: bool) -> None:
        """A result that unpaired ops made is held to the tolerance too."""
        for result, apart in results:
            sources, op = on_sides(result.values), self._flows["candidate"].writer(result.values[1])
            if op is None or self._inherited.reaches(sources) or self._garbage.is_in(sources):
                continue
            if result.values[0].shape != result.values[1].shape:
                self._ledger.add(explanations.other_shape(op, result.values, f"The {result.name}"))
            elif apart and not self.is_close(result.values, apart):
                self._ledger.add(self._finding(op, result.values, apart))
        if is_golden and not self._ledger.has_findings:
            for finding in ends.omissions(ends.search(self.is_close)[1]):
                self._ledger.add(finding)

    def is_close(self, values: ValuePair, apart: Distance) -> bool:
        reference, candidate = values
        rtol, atol = self._tolerance.resolved(reference.dtype, candidate.dtype)
        if apart.is_identical:
            return True
        if not apart.floor:
            right = candidate.peek().reshape(reference.shape)
            return not measure(reference.peek(), right, self._tolerance).share_off
        a, b = (value.sketch() for value in values)
        hashes_decide = (
            a and b and a.hashed_by == b.hashed_by and reference.dtype == candidate.dtype
        )
        if (hashes_decide and not (rtol or atol)) or (a and b and a.specials != b.specials):
            return False
        return (apart.relative - apart.floor) * (apart.rms or 1) <= atol + rtol * apart.rms

    def _finding(self, op: Op, values: ValuePair, apart: Distance) -> Finding:
        reference, candidate = values
        rtol, atol = self._tolerance.resolved(reference.dtype, candidate.dtype)
        if not apart.floor:
            metrics = measure(reference.peek(), candidate.peek(), self._tolerance)
            return explanations.past_tolerance(op, metrics, (rtol, atol))
        message = (
            f"The outputs {described(*values, apart)}, so by estimate they are outside "
            f"rtol={number(rtol, 3)}, atol={number(atol, 3)}."
        )
        details = {"rtol": rtol, "atol": atol, "estimate": apart.to_dict()}
        return Finding.at(op, "candidate", "tolerance", message, details=details)
