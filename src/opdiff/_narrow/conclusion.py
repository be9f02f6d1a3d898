"""Runs the whole search within a time budget, and rewrites a finding with what it showed."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opdiff._blame.compiled.findings import listed
from opdiff._findings import Finding
from opdiff._graph.calls import twin_of
from opdiff._narrow.misreading import misreadings
from opdiff._narrow.search import OutOfTime, Search
from opdiff._narrow.staging import find_stage
from opdiff._narrow.trials import Symptom, kind_of
from opdiff._ops import traits
from opdiff._ops.graphs import OpKey, keys_of, node_of
from opdiff._trace import Trace

SECONDS = 120.0
_FOR_SHRINKING = 0.75  # of the time


@dataclass(frozen=True, slots=True)
class Lead:
    """What the traces show of a wrong graph call."""

    graph: int
    call: int
    suspects: tuple[str, ...]
    likeliest: str | None
    symptom: Symptom


@dataclass(slots=True)
class Conclusion:
    """Plain data, since it leaves the process that searches."""

    nodes: list[str] = dataclasses.field(default_factory=list)
    culprit: Any = None  # an `OpKey`
    is_minimal: bool = False
    is_out_of_time: bool = False
    misreading: str | None = None
    stage: str | None = None
    pass_name: str | None = None
    kernel_source: str | None = None
    compiles: int = 0


def lead_from(finding: Finding, trace: Trace) -> Lead:
    details = finding.details
    nodes = tuple(op["node"] for op in details["fused_ops"] if op["node"])
    symptom = Symptom(finding.phase == "backward", kind_of(finding))
    return Lead(details["graph"], details["call"], nodes, node_of(trace[finding.index]), symptom)


def conclude(
    search: Search, lead: Lead, seconds: float, keep: Callable[[Conclusion], None]
) -> Conclusion:
    """`keep` is given what is known so far, in case a wrong kernel crashes the process."""
    found, start = Conclusion(), time.monotonic()
    search.deadline = start + _FOR_SHRINKING * seconds
    try:
        search.find(lead.suspects, [lead.likeliest] if lead.likeliest else [])
        search.shrink()
        found.is_minimal = True
    except OutOfTime:
        found.is_out_of_time = True
    found.compiles = search.compiles
    if (failure := search.best) is None:
        return found
    found.nodes, found.culprit = search.nodes, failure.culprit
    found.kernel_source = failure.finding.details["kernel_source"]
    keep(found)
    search.deadline = start + seconds
    with contextlib.suppress(OutOfTime):
        found.stage, found.pass_name = find_stage(search, failure) or (None, None)
    found.compiles = search.compiles
    keep(found)
    is_forward_value = failure.culprit.phase != "backward" and lead.symptom.kind == "value"
    if len(found.nodes) > 1 and is_forward_value:
        match misreadings(failure, max(search.deadline, time.monotonic() + seconds / 20)):
            case [only]:
                found.misreading = only.how
                if only.node != failure.culprit.node:
                    found.culprit = OpKey(only.node, failure.culprit.phase, "", 0)
    return found


def sharpened(finding: Finding, found: Conclusion, trace: Trace) -> Finding:
    """At the op that the search blames, in the trace of the whole program."""
    facts = {"compiles": found.compiles, "out_of_time": found.is_out_of_time}
    if found.culprit is None:
        return dataclasses.replace(finding, details={**finding.details, **facts})
    key = OpKey(*found.culprit)
    twin = twin_of(trace, finding.details["graph_record"])
    members = [op for op in twin if node_of(op) in found.nodes]
    keys = keys_of(members)
    own = [op for op in members if keys[op.index][:2] == key[:2]]
    computing = [op for op in own if traits.role(op) == "compute"] or own
    named = [op for op in own if keys[op.index] == key] or [o for o in own if o.name == key.name]
    op = (named or computing or [trace[finding.index]])[-1]
    shown = []
    for node in found.nodes:
        ops = [o for o in members if node_of(o) == node and o.phase != "backward"]
        shown += [o for o in ops if traits.role(o) == "compute"] or ops[-1:]
    details = {
        **finding.details,
        **facts,
        "stage": found.stage,
        "pass": found.pass_name,
        "minimal_ops": listed(shown),
        "minimal_kernel_source": found.kernel_source,
        "is_minimal": found.is_minimal,
        "misreading": found.misreading,
    }
    moved = Finding.at(op, finding.side, finding.cause, finding.message, metrics=finding.metrics)
    return dataclasses.replace(moved, details=details, count=finding.count, modules=(op.module,))
