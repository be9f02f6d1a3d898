"""Judges each call of a compiled graph in one trace, and says what could not be looked into."""

import dataclasses
from collections import Counter

from opdiff._blame import explanations
from opdiff._blame.compiled import findings
from opdiff._blame.ledger import Ledger
from opdiff._check.compiled.aliases import Alias, changed_aliases, is_written_by
from opdiff._check.compiled.casts import removed_cast
from opdiff._check.compiled.distances import against_eager
from opdiff._check.compiled.inspection import Fault, Inspection
from opdiff._evidence.metrics import Tolerance, same_bytes
from opdiff._findings import Finding
from opdiff._graph.calls import Pass, Sighting, ops_of, pass_ending_at
from opdiff._graph.graph import UNINITIALISED, Graph
from opdiff._ops.graphs import node_of
from opdiff._ops.numbers import is_inexact, is_precise
from opdiff._trace import Op
from opdiff._trace.model import GRAPH_OUTPUTS

_AWAITING_BACKWARD = 4096  # forward passes
_RECENT_ALIASES = 16
_CLEARLY_THE_SAME_VALUE = 0.3  # relative distance


class CompiledJudge:
    def __init__(self, graph: Graph, ledger: Ledger, tolerance: Tolerance) -> None:
        self._graph, self._ledger, self._tolerance = graph, ledger, tolerance
        self._inspections: dict[int, Inspection | None] = {}  # None after a finding
        self._counts: Counter[str] = Counter()
        self._untapped: Counter[str] = Counter()
        self._keeps_float32 = False
        self._aliases: list[tuple[Pass, Alias]] = []

    def judge(self, end: Op) -> list[Finding]:
        """Given the last record of a pass."""
        call = pass_ending_at(self._graph.trace, end)
        if end.name != GRAPH_OUTPUTS:
            self._ledger.doubts.append(
                f"The {self._graph.side}'s compiled graph at {end.source} ({end.phase}) could not "
                f"be looked into: {end.arguments.get('why')}"
            )
            return []
        inspection = self._inspection(call)
        if inspection is None:
            self._ledger.skipped["backward of a compiled graph that is off"] += 1
            return []
        if self._tolerance.is_given:
            found = [self._past_tolerance(inspection, call)]
        else:
            found = self._past_rounding(inspection, call)
        self._count(inspection, call)
        if call.forward == call.begin.index:
            self._aliases += ((call, alias) for alias in changed_aliases(call))
        if any(found):
            self._inspections[call.forward] = None
        return list(filter(None, found))

    def alias_before(self, index: int | None) -> Finding | None:
        """Changed aliasing that explains a difference at that op. With None, any that was seen."""
        for call, alias in reversed(self._aliases[-_RECENT_ALIASES:]):
            if index is None or is_written_by(self._graph.trace, alias, index):
                return findings.changed_alias(self._graph, call, alias)
        return None

    def _inspection(self, call: Pass) -> Inspection | None:
        if call.forward not in self._inspections:
            self._inspections[call.forward] = Inspection(self._graph)
            if len(self._inspections) > _AWAITING_BACKWARD:
                del self._inspections[next(iter(self._inspections))]
        return self._inspections[call.forward]

    def _past_rounding(self, inspection: Inspection, call: Pass) -> list[Finding | None]:
        graph, found = self._graph, list[Finding | None]()
        for fault in inspection.faults(call):
            if drawn := self._draw_in(fault, call):
                return [*found, drawn]
            found.append(findings.wrong_value(graph, call, fault))
        if found:
            return found
        if inspection.other_draw:
            return [findings.other_draw(graph, inspection.other_draw)]
        is_forward = call.forward == call.begin.index
        if is_forward and (removed := removed_cast(inspection, call, call.outputs)):
            return [findings.lost_cast(graph, call, removed)]
        return [findings.wrong_number(graph, call)]

    def _draw_in(self, fault: Fault, call: Pass) -> Finding | None:
        """From one state, another memory layout gives each element another random number."""
        ops = ops_of(fault.parts)
        node = node_of(findings.op_behind(self._graph, call, fault.sighting, ops))
        drawn = next((op for op in ops if op.rng is not None and node_of(op) == node), None)
        if drawn is None or fault.measured is None:
            return None
        eager, got = (value.peek().reshape(-1) for value in fault.sighting[:2])
        is_same_mask = bool((eager == 0).any()) and (eager == 0).equal(got == 0)
        is_unrelated = fault.measured.errors[0].length > 0.1 * fault.measured.size.length
        return (
            findings.other_draw(self._graph, drawn) if is_unrelated and not is_same_mask else None
        )

    def _past_tolerance(self, inspection: Inspection, call: Pass) -> Finding | None:
        inspection.index(call)
        outputs = []
        for output in call.outputs:
            if output.twin.shape != output.seen.shape:
                return findings.wrong_value(self._graph, call, Fault(output, [], None))
            reason = output.seen.skipped or inspection.why_not_judged(output.twin)
            if reason and reason != "random":
                inspection.skipped.append(reason)
            elif self._is_outside(output):
                outputs.append(output)
        behind = {part.op.index for part in inspection.parts_behind(*(s.twin for s in outputs))}
        for buffer in call.buffers if outputs else ():
            found = inspection.identify(self._graph.trace[buffer])
            if found and found.twin.writer in behind and inspection.is_named_alike(found):
                if self._is_outside(found, _CLEARLY_THE_SAME_VALUE):
                    outputs.append(found)
                    break
                if not self._is_outside(found):
                    inspection.known[found.twin.version] = found
        if not outputs:
            return None
        first = min(reversed(outputs), key=lambda sighting: sighting.twin.version[1])
        ops = ops_of(inspection.parts_behind(first.twin))
        finding = explanations.past_tolerance(
            findings.op_behind(self._graph, call, first, ops),
            against_eager(first, self._tolerance),
            self._tolerance.resolved(first.twin.dtype, first.seen.dtype),
        )
        details = findings.details_of(self._graph, call, first.record, ops) | dict(finding.details)
        return dataclasses.replace(finding, side=self._graph.side, details=details)

    def _is_outside(self, sighting: Sighting, within: float | None = None) -> bool:
        if not sighting.twin.numel or same_bytes(sighting.twin, sighting.seen):
            return False
        metrics = against_eager(sighting, self._tolerance)
        return metrics.share_off > 0 and (within is None or metrics.relative_l2 < within)

    def _count(self, inspection: Inspection, call: Pass) -> None:
        for reason in inspection.skipped:
            self._ledger.skipped[f"output of a compiled graph: {reason}"] += 1
        if unread := set(inspection.skipped) - {UNINITIALISED, "random"}:
            self._ledger.doubts.append(
                f"An output of the {self._graph.side}'s compiled graph at {call.end.source} could "
                f"not be compared ({min(unread)})"
            )
        differs = not all(same_bytes(output.twin, output.seen) for output in call.outputs)
        if differs and len(inspection.skipped) < len(call.outputs):
            self._ledger.compared += 1  # or all would count as identical
        self._counts.update(passes=1, outputs=len(call.outputs) - len(inspection.skipped))
        self._counts["buffers"] += sum(
            sighting.record.parent == call.begin.index for sighting in inspection.known.values()
        )
        twin = [self._graph.trace[index] for index in call.twin]
        if not call.buffers and any(v.writer == op.index for op in twin for v in op.output_values):
            self._untapped[str(call.begin.arguments.get("backend"))] += 1
        dtypes = {value.dtype for op in twin for value in op.output_values}
        is_narrow = any(is_inexact(dtype) and not is_precise(dtype) for dtype in dtypes)
        self._keeps_float32 |= is_narrow and differs

    def finish(self) -> None:
        counts, side, notes = self._counts, self._graph.side, self._ledger.notes
        if self._keeps_float32 and not self._ledger.findings:
            notes.append(
                f"The {side}'s compiled code may keep float32 between fused steps where eager "
                "rounds each to 16 bits. That is closer to the truth, and no fault"
            )
        for backend, count in self._untapped.items():
            notes.append(
                f"No buffer could be tapped in {count:,} of the {side}'s graph calls ({backend}), "
                "so those are judged at their inputs and outputs only"
            )
        if counts:
            notes.append(
                f"Compiled graph calls on the {side}: {counts['passes']:,}. Held to eager: "
                f"{counts['outputs']:,} of their outputs and {counts['buffers']:,} buffers inside"
            )
