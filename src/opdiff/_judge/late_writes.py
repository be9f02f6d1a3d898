"""Writes from outside the dispatcher that one side noticed too late, or not at all.

On an accelerator, one may be noticed only after it was read. And one leaves no sign if `empty`
returned a freed block that held those very bytes, as it may after a warm-up.
"""

import dataclasses
from collections.abc import Mapping

from opdiff._findings import SIDES, Finding, Outcome, Side
from opdiff._findings.alignment import Alignment
from opdiff._judge.metrics import Tolerance
from opdiff._judge.pairs import Pair, ValuePair
from opdiff._trace import Op, Trace
from opdiff._trace.schema import CHANGED_OUTSIDE, OPAQUE_WRITE


def lone_write(values: ValuePair, traces: Mapping[Side, Trace]) -> tuple[Side, Op] | None:
    """The outside write that filled one side's tensor, while the other's looks untouched."""
    for side, own, other in zip(SIDES, values, reversed(values), strict=True):
        if other.state != "uninitialised" or own.writer is None:
            continue
        if (write := traces[side][own.writer]).kind == "opaque":
            return side, write
    return None


def blame_late_writes(outcome: Outcome, traces: Mapping[Side, Trace]) -> Outcome:
    """The op that read such a tensor is where the sides part, but it is innocent."""
    findings = tuple(_revised(finding, outcome.alignment, traces) for finding in outcome.findings)
    return dataclasses.replace(outcome, findings=findings)


def _revised(finding: Finding, rows: Alignment, traces: Mapping[Side, Trace]) -> Finding:
    columns = dict(zip(SIDES, (rows.reference, rows.candidate), strict=True))
    if not (finding.cause in ("structure", "tolerance") and finding.index in columns[finding.side]):
        return finding
    row = columns[finding.side].index(finding.index)
    ops = {side: traces[side][column[row]] for side, column in columns.items() if column[row] >= 0}
    extras = {"metrics": finding.metrics, "details": {**finding.details, "read_by": finding.op}}
    pair = Pair(ops["reference"], ops["candidate"], True, Tolerance()) if len(ops) == 2 else None
    for values in pair.inputs if pair else ():
        if lone := lone_write(values, traces):
            message = (
                f"On the {lone[0]}, code outside the dispatcher filled this tensor, and results "
                f"differ once {finding.op} reads it. On the other side its bytes did not change: "
                "they were not written, or were the same before."
            )
            return Finding.at(lone[1], lone[0], "tolerance", message, **extras)
    if "rtol" in finding.details:
        return finding
    for side, op in ops.items():
        if any(value.skipped == CHANGED_OUTSIDE for value in op.input_values):
            message = (
                f"On the {side}, code outside the dispatcher, such as a Triton kernel, changed a "
                f"tensor before {finding.op} read it here, and the results differ from then on."
            )
            extras["details"] = {"read_by": finding.op}
            write = Finding.at(op, side, "tolerance", message, **extras)
            return dataclasses.replace(write, op=OPAQUE_WRITE, overload="default")
    return finding
