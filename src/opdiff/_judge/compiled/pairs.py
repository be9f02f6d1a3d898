"""Fits the compiled calls of two traces into their comparison."""

import dataclasses
from collections.abc import Callable

from opdiff._align import Row
from opdiff._findings import SIDES, Finding, Side
from opdiff._judge.compiled.calls import pass_ending_at, twin_of
from opdiff._judge.compiled.judge import CompiledJudge
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.ledger import Ledger
from opdiff._judge.metrics import Tolerance
from opdiff._judge.wording import other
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


class RevisingLedger(Ledger):
    revise: Callable[[Finding], Finding | None]

    def add(self, finding: Finding) -> None:
        if revised := self.revise(finding):
            super().add(revised)


class CompiledCalls:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger, tolerance: Tolerance) -> None:
        self._flows, self._ledger = flows, ledger
        self._reached = dict.fromkeys(SIDES, 0)
        self._judges = {
            side: CompiledJudge(flow, ledger, tolerance)
            for side, flow in flows.items()
            if flow.trace.has_compiled_code
        }

    @property
    def exist(self) -> bool:
        return bool(self._judges)

    def judge_row(self, row: Row) -> list[tuple[Side, Op, bool]]:
        """If the row holds graphs' outputs: each side's record, and whether they are off."""
        found = []
        for side, index in zip(SIDES, row, strict=False):
            if side in self._judges and index is not None:
                self._reached[side] = index
                op = self._flows[side].trace[index]
                if op.name in (GRAPH_OUTPUTS, UNSEEN_GRAPH):
                    found.append((side, op, self._judges[side].judge(op)))
        return [entry for entry in found if entry[1].name == GRAPH_OUTPUTS]

    def finish(self) -> None:
        for judge in self._judges.values():
            judge.finish()

    def revise(self, finding: Finding) -> Finding | None:
        """For a finding that was made as if all code were eager."""
        if not self._judges:
            return finding
        trace = self._flows[finding.side].trace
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
        if (
            finding.cause == "precision"
            and op.parent is None
            and self._is_compiled_opposite(finding)
        ):
            self._ledger.notes.append(
                f"In the {finding.side}, the rounding of {op.name} at {op.source} does harm "
                f"({finding.details.get('how')}). The {other(finding.side)}'s compiled code keeps "
                "float32 there, which is closer to the truth"
            )
            return None
        return finding

    def _is_compiled_opposite(self, finding: Finding) -> bool:
        """Whether the other side has this very op, in this dtype, in a compiled graph."""

        def key(op: Op) -> object:
            return op.name, op.module, op.source and op.source.code, str(op.outputs)

        wanted = key(self._flows[finding.side].trace[finding.index])
        theirs = self._flows[other(finding.side)].trace
        return any(op.parent is not None and key(op) == wanted for op in theirs)
