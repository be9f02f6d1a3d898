"""`opdiff.verify_pass`."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import fx
from torch._subclasses import FakeTensor

from opdiff._blame.compiled.findings import lost_cast, op_behind
from opdiff._blame.ledger import Ledger
from opdiff._capture.compiled.rewrites import NodePair, Rewrite, copy_of, rewritten, spelled
from opdiff._capture.compiled.scopes import tensors_in
from opdiff._capture.quiet import is_tracing
from opdiff._check.compiled.casts import removed_cast
from opdiff._check.compiled.distances import against_eager
from opdiff._check.compiled.inspection import Inspection
from opdiff._check.compiled.rewrites import wrong_among
from opdiff._check.replay import plain_torch
from opdiff._compare.summary import outcome_of
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance, same_bytes
from opdiff._findings import SIDES, Finding, Outcome
from opdiff._findings.alignment import COMPARED, IDENTICAL, Alignment
from opdiff._graph.calls import Pass, Sighting, ops_of, pass_ending_at
from opdiff._graph.graph import Graph
from opdiff._ops import traits
from opdiff._ops.graphs import node_of
from opdiff._ops.registry import check_tolerances
from opdiff._report import Report
from opdiff._report.report import keep_figures
from opdiff._run.both_graphs import Recorded, record_both
from opdiff._run.loading import describe_error
from opdiff._trace import Op, Trace
from opdiff._trace.schema import NONE

_SHOWN_NODES = 4


def verify_pass(
    graph_module: fx.GraphModule,
    fx_pass: Callable[[Any], Any],
    args: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run a graph before and after an FX pass, and name the rewrite that changed its result.

    The graph, the arguments and the random generators are left as they were.

    Args:
        graph_module: the graph before the pass.
        fx_pass: takes a `Graph` or a `GraphModule`, and changes it in place or returns another.
        args: the graph's arguments.
        rtol: with `atol`, the `torch.isclose` tolerance. Without either, results may differ by
            what rounding explains.

    Example:
        report = opdiff.verify_pass(fx.symbolic_trace(model), fuse_attention, (x,))
        assert report.verdict == "match", report
    """
    check_tolerances(rtol, atol)
    if not isinstance(graph_module, fx.GraphModule):
        raise OpdiffError(
            f"verify_pass needs a torch.fx.GraphModule, not a {type(graph_module).__name__}. "
            "Make one with torch.fx.symbolic_trace, make_fx or torch.export."
        )
    if not callable(fx_pass):
        raise OpdiffError(f"fx_pass must be a function, but is {fx_pass!r}.")
    name = getattr(fx_pass, "__name__", type(fx_pass).__name__)
    arguments = tuple(args) if isinstance(args, tuple | list) else (args,)
    if (
        any(isinstance(tensor, FakeTensor) or tensor.is_meta for tensor in tensors_in(arguments))
        or is_tracing()
    ):
        raise OpdiffError(
            "verify_pass needs tensors with real values. In a backend, keep the graph, and verify "
            "the pass after compiling."
        )
    before = copy_of(graph_module)
    try:
        after = rewritten(graph_module, fx_pass)
    except Exception as error:
        raise OpdiffError(f"The pass {name} raised {describe_error(error)}") from error
    rewrite, tolerance = Rewrite(before, after), Tolerance(rtol, atol)
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        recorded = record_both(rewrite, arguments, name, Path(folder, "pass.h5"))
        with Trace(Path(folder, "pass.h5")) as trace, plain_torch():
            outcome = _Verification(trace, rewrite, recorded, tolerance).outcome()
            report = Report(outcome, dict.fromkeys(SIDES, trace), tolerance)
        keep_figures(report)
    report.traces.clear()
    return report


class _Verification:
    def __init__(
        self, trace: Trace, rewrite: Rewrite, recorded: Recorded, tolerance: Tolerance
    ) -> None:
        self._rewrite, self._recorded, self._tolerance = rewrite, recorded, tolerance
        self._graph = Graph("candidate", trace)
        self._call: Pass = pass_ending_at(trace, trace[-1])
        self._inspection = Inspection(self._graph)
        self._inspection.index(self._call)
        self._ops = [trace[index] for index in self._call.twin if node_of(trace[index])]
        sightings, count = self._call.outputs, len(recorded.results)
        self._results = dict(zip(recorded.results, sightings[:count], strict=True))
        self._nodes = dict(zip(recorded.nodes, sightings[count:], strict=True))

    def outcome(self) -> Outcome:
        ledger = Ledger()
        ledger.notes += self._recorded.notes
        if self._rewrite.changes_nothing:
            ledger.notes.append("The pass left every node of this graph as it was")
        for reason in self._recorded.skipped:
            ledger.skipped[reason] += 1
        alignment = self._count(ledger)
        verdicts = wrong_among(self._inspection, list(self._results.values()), self._tolerance)
        wrong = [name for name, is_wrong in zip(self._results, verdicts, strict=True) if is_wrong]
        if wrong:
            ledger.findings.append(self._wrong_result(wrong[0]))
        elif removed := self._removed_cast():
            ledger.findings.append(removed)
        elif mismatches := self._recorded.mismatches:
            last = self._ops[-1] if self._ops else self._call.end
            message = f"The pass changes what the graph gives: {'; '.join(mismatches[:3])}."
            ledger.findings.append(Finding.at(last, "candidate", "structure", message))
        return outcome_of(alignment, ledger, dict.fromkeys(SIDES, len(self._graph.trace)))

    def _count(self, ledger: Ledger) -> Alignment:
        """An op counts as compared if a result that it leads to is."""
        compared = []
        for name, sighting in self._results.items():
            if reason := sighting.seen.skipped or self._inspection.why_not_judged(sighting.twin):
                ledger.skipped[f"result: {reason}"] += 1
                ledger.doubts.append(f"The graph's {name} could not be compared ({reason})")
            else:
                compared.append(sighting)
        if not any(sighting.twin.numel for sighting in compared):
            ledger.doubts.append("No computing op could be compared.")
        ops = ops_of(self._inspection.parts_behind(*(sighting.twin for sighting in compared)))
        alignment = Alignment.of(np.full(len(ops), NONE), np.array([op.index for op in ops], int))
        is_identical = all(same_bytes(twin, seen) for twin, seen, _ in compared)
        alignment.settle(slice(None), IDENTICAL if is_identical else COMPARED)
        return alignment

    def _removed_cast(self) -> Finding | None:
        if self._tolerance.is_given:
            return None
        removed = removed_cast(self._inspection, self._call, list(self._results.values()))
        if removed is None:
            return None
        found = lost_cast(self._graph, self._call, removed)
        name = self._call.begin.arguments["backend"]
        details = {"stage": "pass", "pass": name, "node": node_of(removed.cast), "replaced_by": []}
        return dataclasses.replace(found, details=details)

    def _wrong_result(self, name: str) -> Finding:
        verdicts = wrong_among(self._inspection, list(self._nodes.values()), self._tolerance)
        wrong = {pair for pair, is_wrong in zip(self._nodes, verdicts, strict=True) if is_wrong}
        pair, result = self._rewrite.first_wrong(wrong.__contains__), self._results[name]
        op = op_behind(self._graph, self._call, result, [])
        details: dict[str, Any] = {"stage": "pass", "result": name, "node": None, "replaced_by": []}
        details["pass"] = self._call.begin.arguments["backend"]
        message = f"After the pass {details['pass']}, {name} {self._difference(result)}."
        if pair:
            op = self._op_of(pair[0]) or op
            details |= self._replacement(pair)
            message += f" {self._story(pair, details)}"
        metrics = None
        if result.twin.shape == result.seen.shape and result.twin.numel:
            metrics = against_eager(result, self._tolerance)
        replaced = {node.name for node in self._rewrite.removed(pair[0])} if pair else set()
        draws = any(each.rng is not None and node_of(each) in replaced for each in self._ops)
        if self._recorded.draws_differently and (draws or not pair):
            message += (
                " The two graphs draw different random numbers, which may be the only reason."
            )
            return Finding.at(op, "candidate", "random", message, metrics=metrics, details=details)
        return Finding.at(op, "candidate", "compiler", message, metrics=metrics, details=details)

    def _difference(self, result: Sighting) -> str:
        twin, seen, _ = result
        if (twin.shape, twin.dtype) != (seen.shape, seen.dtype):
            return f"is {seen}, where it was {twin}"
        return f"differs by more than {'the tolerance' if self._tolerance.is_given else 'rounding'}"

    def _op_of(self, node: fx.Node) -> Op | None:
        own = [op for op in self._ops if node_of(op) == node.name]
        return next((op for op in reversed(own) if traits.role(op) == "compute"), None) or (
            own[0] if own else None
        )

    def _replacement(self, pair: NodePair) -> dict[str, Any]:
        added = self._rewrite.added(pair[1]) if self._rewrite.is_new(pair) else [pair[1]]
        return {
            "node": pair[0].name,
            "replaced": [spelled(node) for node in self._rewrite.removed(pair[0])],
            "replaced_by": [spelled(node) for node in added],
        }

    def _story(self, pair: NodePair, details: dict[str, Any]) -> str:
        old, new = spelled(pair[0]), "; ".join(details["replaced_by"][-_SHOWN_NODES:])
        if old == new:
            return f"It begins at `{old}`, whose weights or inputs the pass changed."
        more = len(details["replaced"]) - 1
        with_others = f", with {more:,} before it," if more else ""
        return f"It begins where `{old}`{with_others} was replaced by `{new}`."
