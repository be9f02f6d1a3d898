"""The lines of a report that tell where in the compiler a finding arose."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdiff._findings import Finding
from opdiff._report.text import counted, paragraph, table

_SHOWN_OPS = 8
_STAGES = {
    "tracing": "tracing, by Dynamo or AOTAutograd",
    "decomposition": "a decomposition",
    "partitioner": "the partitioner, which chooses what backward recomputes",
    "code generation": "lowering or code generation",
    "backend": "the backend itself",
}


def compiled_facts(finding: Finding) -> list[str]:
    details = finding.details
    if "fused_ops" not in details:
        return []
    lines = []
    if details.get("misreading"):
        lines += paragraph(f"Eager gives the compiled answer if this op {details['misreading']}.")
    if details["stage"]:
        lines += paragraph(
            f"Stage: {_STAGES.get(details['stage']) or 'the pass ' + details['pass']}."
        )
    if details["kernel"]:
        has_source = " (--json has its source)" * bool(details["kernel_source"])
        lines += paragraph(f"Kernel: {details['kernel']}{has_source}.")
    return lines + _ops_involved(details)


def _ops_involved(details: Mapping[str, Any]) -> list[str]:
    minimal, fused = details["minimal_ops"], details["fused_ops"]
    if minimal and len(minimal) == 1:
        return paragraph("It goes wrong when compiled on its own.")
    if minimal and details["is_minimal"]:
        return [*paragraph("The fewest ops that go wrong when compiled together:"), *_rows(minimal)]
    if minimal:
        opening = "Time ran out (see --narrow-seconds). These ops go wrong when compiled together:"
        return [*paragraph(opening), *_rows(minimal)]
    why = "`opdiff run` narrows that down. "
    if "compiles" in details:
        why = "No piece of the graph failed when recompiled. "
        why = "Time ran out (see --narrow-seconds). " if details["out_of_time"] else why
    if len(fused) < 2:
        return []
    opening = f"The fault is in one of {counted(len(fused), 'op')} that ran as one. {why}"
    return [*paragraph(opening.rstrip()), *_rows(fused)]


def _rows(ops: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [
        [
            op["op"],
            str(op["source"] or op["module"]),
            op["source"].code[:50] if op["source"] else "",
        ]
        for op in ops[-_SHOWN_OPS:]
    ]
    rest = len(ops) - len(rows)
    return [f"    {rest:,} before these, which --json lists"] * (rest > 0) + table(rows, "    ")
