"""Goes through the aligned ops in order, and applies one rule for each cause.

An op is not blamed for what it inherits, so each finding marks all that is computed from it.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from opdiff._blame import explanations
from opdiff._blame.bits import first_other_bits
from opdiff._blame.compiled.calls import CompiledCalls
from opdiff._blame.jumps import jump, overflow, unseen_write
from opdiff._blame.kernels import wrong_kernel
from opdiff._blame.launches import with_launches
from opdiff._blame.ledger import Ledger
from opdiff._blame.parting import sharpened
from opdiff._blame.steering import Steered, lone_skip, steering
from opdiff._blame.structure import Structure
from opdiff._check.accelerating import replaying_on
from opdiff._check.kernels import Checks, check_kernel, has_non_finite_input
from opdiff._evidence.distances import distance, is_close
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import OF_THE_PROGRAM, SIDES, Finding, Side
from opdiff._graph.versions import Inputs, Taint, inputs_of
from opdiff._match.jumps import Excess
from opdiff._match.leftovers import Mismatch
from opdiff._match.links import Links, Mark
from opdiff._match.pairing import Pairing
from opdiff._match.pairs import Pair, ops_in
from opdiff._trace import Op, Version
from opdiff._trace.cores import one_thread
from opdiff._trace.schema import KINDS, NONE


class Rules:
    """Attributes:
    faulty: the values that descend from any finding.
    steered: why the sides parted, if rounding made them.
    """

    def __init__(
        self,
        links: Links,
        checks: Mapping[Side, Checks],
        pairing: Pairing,
        tolerance: Tolerance,
        ledger: Ledger,
    ) -> None:
        self.faulty = Taint()
        self.steered: Steered | None = None
        self._links, self._graphs, self._checks = links, links.graphs, checks
        self._pairing, self._tolerance, self._ledger = pairing, tolerance, ledger
        # Twins see past a wrong kernel, so that a difference in the programs after it is news.
        self._departed = Taint() if pairing.twins else self.faulty
        self._structure = Structure(links, pairing)
        self.compiled = CompiledCalls(links.graphs, ledger, tolerance)
        self._lone_skip = lone_skip(links.graphs)
        self._reported_data: set[Version] = set()
        self._has_drawn = False
        # Gradients that are laid out otherwise find no partner once the forward passes differ.
        differing = (m.results["candidate"] for m in pairing.mismatches if len(m.results) == 2)
        is_forward = any(
            result.kind in ("output", "tensor") and not result.step for result in differing
        )
        lone = [m for m in pairing.mismatches if _is_lone_gradient(m) and not is_forward]
        self._lone_gradients = {(side, value.writer): m for m in lone for side, value in m.values}
        # If all else agrees, the ops on the way to one side's extra gradients are not at fault.
        sides = {side for side, _ in self._lone_gradients}
        self._only_lacks_gradients = len(sides) == 1 and len(lone) == len(pairing.mismatches)

    def apply(self, progress: Callable[[int], None]) -> None:
        rows, first = self._links.rows, self._first_row()
        for at, row in enumerate(rows[first:], first):
            progress(at)
            self._row(ops_in(row, *self._links.traces))
        for mismatch in self._pairing.mismatches:
            if not (self._departed.reaches(mismatch.values) or self._has_parted()):
                self._at_result(mismatch)
        if self._lone_skip and not self.steered:
            self.steered = self._lone_skip
        self._by_bits()
        facts = self._links, self._pairing, self._ledger.findings
        found = with_launches(*facts) or sharpened(*facts)
        known = set(map(id, self._ledger.findings))
        self._ledger.findings = [f if id(f) in known else self.compiled.revise(f) for f in found]

    def apply_to_first(self, row: int) -> None:
        """To that row alone, and only if no earlier one can be a finding."""
        if self._first_row() == row:
            self._row(ops_in(self._links.rows.at(row), *self._links.traces))

    def _by_bits(self) -> None:
        """Where the sides' shapes differ, there is no aligned op to hold to a tolerance of 0."""
        links, findings = self._links, self._ledger.findings
        if not (findings and self._tolerance == Tolerance(0, 0) and links.can_be_rerun):
            return
        is_aligned = links.marks[findings[0].side][findings[0].index] & Mark.OUTSIDE
        if findings[0].cause == "structure" or not is_aligned:
            found = first_other_bits(links)
            findings[:] = [found] if found else findings

    def _first_row(self) -> int:
        """Nothing before it can be a finding, or bear on one."""
        links, rows = self._links, self._links.rows
        is_marked = np.zeros(len(rows), bool)
        for side, column in zip(SIDES, (rows.reference, rows.candidate), strict=True):
            trace = self._graphs[side].trace
            marks = links.marks[side] & ~np.uint16(Mark.FLIP)
            is_odd = (marks > 0) | (self._checks[side].scores > 1)
            is_odd |= trace.columns.ops["kind"] == KINDS.index("compiled")
            is_odd |= self._graphs[side].has_gaps & ~links.linked[side]
            is_odd[list(self._pairing.unshared[side])] = True
            is_marked |= is_odd[column] & (column != NONE)
        return int(is_marked.argmax()) if is_marked.any() else len(rows)

    def _row(self, ops: dict[Side, Op]) -> None:
        inherits = self.faulty.reaches(inputs_of(*ops.items()))
        has_departed = self._departed.reaches(self._context(ops))
        is_identical = len(ops) == 2 and self._links.identical[ops["candidate"].index]
        if not is_identical or self._tolerance.is_given:
            self._pass_on(ops, has_departed)
        for finding in self.compiled.judge(ops):
            self._report(finding, ops, departs=False)
        if is_identical:
            return
        pair, marks = None, Mark(0)
        if len(ops) == 2:
            op = ops["candidate"]
            pair = self._links.pair("candidate", op.index, self._tolerance)
            marks = Mark(int(self._links.marks["candidate"][op.index]))
            is_off = Mark.OUTSIDE in marks or not self._tolerance.is_given
            self._ledger.inheriting += inherits and is_off and bool(op.output_values)
        if found := self._kernel(ops, pair, inherits):
            self._report(found, ops, departs=False)
        elif pair and not inherits and (found := self._past_its_bound(pair, marks)):
            self._report(found, ops)
        elif not self._has_parted(ops) and (found := self._program(ops, pair, marks, has_departed)):
            self._report_program(found, ops)

    def _pass_on(self, ops: Mapping[Side, Op], has_departed: bool) -> None:
        for (side, op), taint in itertools.product(ops.items(), {self.faulty, self._departed}):
            taint.pass_on(side, op)
            if has_departed and op.forward is not None and op.index in self._pairing.unshared[side]:
                taint.add_op(side, op)

    def _context(self, ops: Mapping[Side, Op]) -> Inputs:
        """A gradient may be a constant, and still follow from a forward op that differs."""
        forward = [
            (s, self._graphs[s].trace[op.forward])
            for s, op in ops.items()
            if op.forward is not None
        ]
        outputs = [(side, value) for side, op in forward for value in op.output_values]
        return inputs_of(*ops.items()) + outputs

    def _kernel(self, ops: Mapping[Side, Op], pair: Pair | None, inherits: bool) -> Finding | None:
        wrong = [op for side, op in ops.items() if self._checks[side].is_wrong(op.index)]
        # Kernels disagree about NaNs, which is no news where an earlier fault made them.
        if not wrong or (inherits and all(map(has_non_finite_input, wrong))):
            return None
        with one_thread(), replaying_on(None):
            checks = [check_kernel(s, op, self._graphs[s].environment) for s, op in ops.items()]
            is_confirmed = any(check.is_wrong for check in checks)
            return wrong_kernel(checks, pair, self._ledger) if is_confirmed else None

    def _past_its_bound(self, pair: Pair, marks: Mark) -> Finding | None:
        op = pair.candidate
        if self._follows_unseen(op):
            return None
        if Mark.OUTSIDE in marks:
            return self._outside(pair)
        if Mark.JUMP not in marks or self._graphs["candidate"].is_dead(op.index):
            return None
        fact = self._links.facts[op.index, Mark.JUMP]
        if not isinstance(fact, Excess):
            return unseen_write(pair, *fact)
        # A later op, such as `tanh`, may take an overflow back. The results will tell.
        is_overflow = not fact.apart.is_exact and overflow(self._graphs, pair, fact, "")
        return None if is_overflow else jump(self._graphs, self._checks, pair, fact)

    def _follows_unseen(self, op: Op) -> bool:
        """What an opaque op read is not recorded, and a dump lacks some of the ops."""
        return self.faulty.exists and (op.kind == "opaque" or self._graphs["candidate"].has_gaps)

    def _outside(self, pair: Pair) -> Finding | None:
        op, graph = pair.candidate, self._graphs["candidate"]
        if shapes := pair.other_shape:  # the results say whether these are pieces of one tensor
            return explanations.other_shape(op, shapes) if self._pairing.mismatches else None
        assert pair.outside is not None
        apart = distance(*pair.inputs[0]) if pair.is_cast and pair.inputs else None
        # A cast only shows what unpaired ops, or the data, brought to it.
        if apart and not is_close(pair.inputs[0], apart, self._tolerance):
            op = graph.writer(graph.route(pair.inputs[0][1]).base) or op
            if op is pair.candidate and graph.is_consumed(op.output_values[0]):
                return None
        return explanations.outside_tolerance(op, *pair.outside, self._tolerance)

    def _program(
        self, ops: Mapping[Side, Op], pair: Pair | None, marks: Mark, has_departed: bool
    ) -> Finding | None:
        for side, op in () if has_departed else ops.items():
            if (side, op.index) in self._lone_gradients:
                return self._structure.lone_gradients(list(self._lone_gradients.values()))
            reads_garbage = self._links.marks[side][op.index] & Mark.GARBAGE
            if (
                reads_garbage
                and op.index in self._pairing.unshared[side]
                and Mark.JUMP not in marks
            ):
                return explanations.uninitialised(self._graphs[side], op)
        if pair is None or self._tolerance.is_given or not self._matters(pair, marks):
            return None
        op = pair.candidate
        if Mark.ARGUMENT in marks:
            return self._argument(pair, has_departed)
        if Mark.DATA in marks:
            return self._data(pair, has_departed)
        if Mark.DRAW in marks:
            earlier = None if self._departed.exists else self._structure.draws_before(pair)
            return earlier or explanations.random("candidate", op, pair.reference, pair.metrics)
        if has_departed or self._has_drawn or self._only_lacks_gradients:
            return None
        return self._structure.at_pair(pair) if self._structure.parts_at(pair) else None

    def _matters(self, pair: Pair, marks: Mark) -> bool:
        """Only what leads to a mismatch does. In a dump or a cut run, that cannot be followed."""
        if self._follows_unseen(pair.candidate):
            return False
        is_cut_short = any(trace.ended_early for trace in self._links.traces)
        if self._graphs["candidate"].has_gaps or (is_cut_short and marks):
            return True
        return any(op.index in self._pairing.unshared[side] for side, op in pair.sides)

    def _argument(self, pair: Pair, has_departed: bool) -> Finding | None:
        difference, is_certain = self._links.facts[pair.candidate.index, Mark.ARGUMENT]
        found = explanations.argument(pair.candidate, difference, pair.metrics)
        if is_certain:
            return found
        if not has_departed:
            self._ledger.doubts.append(
                f"{found.op} at {found.source}: {found.message} That may come from numbers which "
                "Python read out of tensors, and which differ by rounding."
            )
            self._taint(dict(pair.sides), departs=True)
        return None

    def _data(self, pair: Pair, has_departed: bool) -> Finding | None:
        data = self._links.facts[pair.candidate.index, Mark.DATA]
        is_new = data[1].version not in self._reported_data
        self._reported_data.add(data[1].version)
        # Data without a name may have been made in Python, from what already differs.
        if is_new and (data[1].label or not (self._has_drawn or has_departed)):
            return explanations.outside_data(pair.candidate, data, pair.metrics)
        self._taint(dict(pair.sides), departs=True)
        return None

    def _at_result(self, mismatch: Mismatch) -> None:
        ops = {s: op for s, value in mismatch.values if (op := self._graphs[s].writer(value))}
        if self._has_drawn or (self.faulty.exists and self._graphs["candidate"].has_gaps):
            return
        values = [value for _, value in mismatch.values]
        is_alike = len(values) == 2 and values[0].shape == values[1].shape
        apart = distance(values[0], values[1]) if is_alike and self._tolerance.is_given else None
        if apart and "candidate" in ops:
            found = explanations.outside_tolerance(
                ops["candidate"], (values[0], values[1]), apart, self._tolerance
            )
        elif _is_lone_gradient(mismatch):
            found = self._structure.lone_gradients([mismatch])
        else:
            found = self._structure.at_result(mismatch)
        is_echo = found.cause == "structure" and any(
            f.cause in OF_THE_PROGRAM for f in self._ledger.findings
        )
        if not is_echo:
            self._report_program(found, ops)

    def _report_program(self, finding: Finding, ops: Mapping[Side, Op]) -> None:
        self._has_drawn |= self._graphs[finding.side].trace[finding.index].rng is not None
        is_plain = (
            finding.cause == "argument" and (finding.index, Mark.ARGUMENT) in self._links.facts
        )
        may_be_steered = finding.cause != "random" and not is_plain
        if may_be_steered and (steered := steering(self._links, self._pairing, finding, ops)):
            self.steered = steered
        else:
            self._report(finding, ops)

    def _has_parted(self, ops: Mapping[Side, Op] | None = None) -> bool:
        """Whether rounding has made the sides do different things by now."""
        if self._lone_skip and not self.steered:
            step = self._lone_skip.finding.step
            return ops is None or any(
                (op.step, op.phase == "optimizer") > (step, False) for op in ops.values()
            )
        return self.steered is not None

    def _report(self, finding: Finding, ops: Mapping[Side, Op], *, departs: bool = True) -> None:
        self._ledger.findings.append(self.compiled.revise(finding))
        self._taint(ops, departs)

    def _taint(self, ops: Mapping[Side, Op], departs: bool) -> None:
        for side, op in ops.items():
            self.faulty.add_op(side, op)
            if departs:
                self._departed.add_op(side, op)


def _is_lone_gradient(mismatch: Mismatch) -> bool:
    are_gradients = all(r.parameter and not r.earlier for r in mismatch.results.values())
    return mismatch.why != "differs" and are_gradients
