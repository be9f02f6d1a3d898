"""What the judges of full traces and of sketches do alike: check a kernel, and report a finding."""

from opdiff._findings import Finding, Side
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.kernels import Check, check_kernel, has_non_finite_input, kernel_finding
from opdiff._judge.ledger import Ledger
from opdiff._judge.lineage import Lineage, inputs_of
from opdiff._judge.pairs import Pair
from opdiff._judge.regions import Anchors
from opdiff._judge.steering import Steering
from opdiff._judge.wording import other
from opdiff._trace import Op


class Blaming:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger) -> None:
        self.flows, self._ledger = flows, ledger
        self.anchors = Anchors(flows)
        self.lineage = Lineage()
        self.steering = Steering(*(flow.trace for flow in flows.values()))
        self.cleared: set[tuple[Side, int]] = set()  # unpaired ops in regions that were checked
        self.drift = 0.0  # the largest healthy gap in a forward pass so far
        self._environments = {side: flow.trace.environment for side, flow in flows.items()}

    def check(self, side: Side, op: Op) -> Check:
        check = check_kernel(side, op, self._environments[side])
        self._ledger.notes += check.notes
        return check

    def is_guilty(self, check: Check) -> bool:
        """Kernels disagree about NaNs, which is no news where an earlier fault made them."""
        inherits = check.is_wrong and self.lineage.inherits(inputs_of((check.side, check.op)))
        return check.is_wrong and not (inherits and has_non_finite_input(check.op))

    def blame_unpaired(self, check: Check) -> bool:
        """Returns whether there was something to report."""
        if is_guilty := self.is_guilty(check):
            closing = f"The {other(check.side)} does not run this op."
            self.report(kernel_finding(check, f"The {check.side}'s kernel", closing))
        return is_guilty

    def report(self, finding: Finding, pair: Pair | None = None) -> None:
        self._ledger.add(finding)
        op = self.flows[finding.side].trace[finding.index]
        self.lineage.inherited.add_op(finding.side, op)
        if pair:
            self.lineage.inherited.add_pair(pair)
        if finding.cause == "random":
            self.steering.note_random(op)
