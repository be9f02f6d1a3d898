"""Fits the compiled calls of two traces into their comparison."""

import dataclasses
from collections.abc import Mapping, Sequence

from opdiff._blame.compiled.judge import CompiledJudge
from opdiff._blame.compiled.sketched import SketchedGraphs, distance_from_eager
from opdiff._blame.ledger import Ledger
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Finding, Side
from opdiff._graph.calls import pass_ending_at, twin_of
from opdiff._graph.graph import Graph
from opdiff._match.pairs import Pair
from opdiff._ops import traits
from opdiff._trace import Op
from opdiff._trace.model import GRAPH_OUTPUTS, UNSEEN_GRAPH

_FILLED_IN = (
    "The {side}'s compiled backward pass gives `{name}` a gradient of zeros where eager "
    "gives None, so the optimizer no longer skips it. Set its .grad to None before the step."
)


def _moved(finding: Finding, op: Op) -> Finding:
    moved = Finding.at(op, finding.side, finding.cause, finding.message)
    return dataclasses.replace(moved, metrics=finding.metrics, details=finding.details)


class CompiledCalls:
    def __init__(self, graphs: Mapping[Side, Graph], ledger: Ledger, tolerance: Tolerance) -> None:
        self._graphs, self._ledger = graphs, ledger
        self._reached = dict.fromkeys(graphs, 0)
        compiled = {side: graph for side, graph in graphs.items() if graph.trace.has_compiled_code}
        self._judges = {side: CompiledJudge(g, ledger, tolerance) for side, g in compiled.items()}
        self._sketched = {
            side: SketchedGraphs(graph, ledger, tolerance)
            for side, graph in compiled.items()
            if graph.trace.level == "sketch"
        }

    @property
    def exist(self) -> bool:
        return bool(self._judges)

    def judge(self, ops: Mapping[Side, Op]) -> list[Finding]:
        """Given each row in turn. Those that hold a graph's outputs may have findings."""
        found: list[Sequence[Finding | None]] = []
        for side, op in ops.items():
            self._reached[side] = op.index
            if op.name in (GRAPH_OUTPUTS, UNSEEN_GRAPH) and side in self._judges:
                sketched = self._sketched.get(side) if op.name == GRAPH_OUTPUTS else None
                found.append([sketched.judge(op)] if sketched else self._judges[side].judge(op))
        findings = [finding for own in found for finding in own if finding]
        if findings and self._sketched and len(found) == 2:
            return self._what_is_new(ops, findings)
        return findings

    def _what_is_new(self, ops: Mapping[Side, Op], findings: list[Finding]) -> list[Finding]:
        """A graph that does just what its golden's did has not changed, right or wrong."""
        calls = {side: pass_ending_at(self._graphs[side].trace, op) for side, op in ops.items()}
        pair = Pair(ops["reference"], ops["candidate"], True, Tolerance())
        if pair.skipped or len(pair.outputs) < len(pair.candidate.output_values):
            return findings
        largest = pair.worst[1].relative if pair.worst else 0.0
        news = [f for f in findings if largest > distance_from_eager(calls[f.side]) / 2]
        if not news:
            where = f"{findings[0].op} at {findings[0].source}"
            self._ledger.notes.append(f"Compiled, {where} differs from eager on both sides alike")
        return news

    def finish(self) -> None:
        for judge in self._judges.values():
            judge.finish()

    def revise(self, finding: Finding) -> Finding:
        """For a finding that was made as if all code were eager."""
        if not self._judges:
            return finding
        trace = self._graphs[finding.side].trace
        op = trace[finding.index]
        if finding.cause in ("structure", "input", "tolerance"):
            for side, judge in self._judges.items():
                last = finding.index if side == finding.side else self._reached[side]
                if alias := judge.alias_before(last):
                    return alias
        if op.name == GRAPH_OUTPUTS and (names := finding.details.get("parameters")):
            message = _FILLED_IN.format(side=finding.side, name=names[0])
            finding = dataclasses.replace(finding, cause="compiler", message=message)
            twin = twin_of(trace, pass_ending_at(trace, op).forward)
            users = (each for each in twin if any(v.label == names[0] for v in each.input_values))
            return _moved(finding, next((u for u in users if traits.role(u) != "view"), op))
        if op.name == GRAPH_OUTPUTS:  # no op of the user's, so name the graph's last one
            ops = (trace[index] for index in reversed(pass_ending_at(trace, op).twin))
            return _moved(finding, next((o for o in ops if traits.role(o) == "compute"), op))
        return finding
