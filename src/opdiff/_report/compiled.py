"""The sentences of a report that tell where in the compiler a finding arose."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdiff._findings import Finding
from opdiff._report.text import counted

_OUT_OF_TIME = "Time ran out (see --narrow-seconds)."
_STAGES = {
    "tracing": "tracing, by Dynamo or AOTAutograd",
    "decomposition": "a decomposition",
    "partitioner": "the partitioner, which chooses what backward recomputes",
    "code generation": "lowering or code generation",
    "backend": "the backend itself",
}


def facts(finding: Finding, source_hint: str = "--json has its source") -> list[str]:
    details = finding.details
    if "fused_ops" not in details:
        return []
    found = []
    if details.get("misreading"):
        found.append(f"Eager gives the compiled answer if this op {details['misreading']}.")
    if details["stage"]:
        found.append(f"Stage: {_STAGES.get(details['stage']) or 'the pass ' + details['pass']}.")
    if details["kernel"]:
        has_source = f" ({source_hint})" * bool(details["kernel_source"])
        found.append(f"Kernel: {details['kernel']}{has_source}.")
    return found


def ops_involved(finding: Finding) -> tuple[str, Sequence[Mapping[str, Any]]]:
    """A sentence, and the ops that it introduces."""
    details = finding.details
    minimal, fused = details.get("minimal_ops"), details.get("fused_ops", ())
    if minimal and len(minimal) == 1:
        return "It goes wrong when compiled on its own.", ()
    if minimal and details["is_minimal"]:
        return "The fewest ops that go wrong when compiled together:", minimal
    if minimal:
        return f"{_OUT_OF_TIME} These ops go wrong when compiled together:", minimal
    if len(fused) < 2:
        return "", ()
    why = "`opdiff run` narrows that down."
    if "compiles" in details:
        nothing = "No piece of the graph failed when recompiled."
        why = _OUT_OF_TIME if details["out_of_time"] else nothing
    return f"The fault is in one of {counted(len(fused), 'op')} that ran as one. {why}", fused
