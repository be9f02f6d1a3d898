"""On an accelerator, a write from outside the dispatcher may be noticed only after it was read."""

import dataclasses
from collections.abc import Mapping

from opdiff._findings import SIDES, Finding, Outcome, Side
from opdiff._findings.alignment import Alignment
from opdiff._trace import Trace
from opdiff._trace.schema import CHANGED_OUTSIDE, OPAQUE_WRITE


def blame_late_writes(outcome: Outcome, traces: Mapping[Side, Trace]) -> Outcome:
    """The op that read such a tensor is where the sides part, but it is innocent."""
    findings = tuple(_revised(finding, outcome.alignment, traces) for finding in outcome.findings)
    return dataclasses.replace(outcome, findings=findings)


def _revised(finding: Finding, rows: Alignment, traces: Mapping[Side, Trace]) -> Finding:
    columns = dict(zip(SIDES, (rows.reference, rows.candidate), strict=True))
    is_unexplained = finding.cause in ("structure", "tolerance") and "rtol" not in finding.details
    if not (is_unexplained and finding.index in columns[finding.side]):
        return finding
    row = columns[finding.side].index(finding.index)
    for side, column in columns.items():
        inputs = traces[side][column[row]].input_values if column[row] >= 0 else ()
        if any(value.skipped == CHANGED_OUTSIDE for value in inputs):
            message = (
                f"On the {side}, code outside the dispatcher, such as a Triton kernel, changed a "
                f"tensor before {finding.op} read it here, and the results differ from then on."
            )
            extras = {"metrics": finding.metrics, "details": {"read_by": finding.op}}
            write = Finding.at(traces[side][column[row]], side, "tolerance", message, **extras)
            return dataclasses.replace(write, op=OPAQUE_WRITE, overload="default")
    return finding
