"""Looks at one row of aligned ops, and links them if they compute one quantity."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from opdiff._check.kernels import Checks
from opdiff._evidence.blind import blind_bound
from opdiff._evidence.constants import ArgumentDifference, argument_differences, same_data
from opdiff._evidence.distances import distance, is_measurable
from opdiff._evidence.metrics import Tolerance, same_bytes
from opdiff._findings import Side
from opdiff._findings.alignment import COMPARED, IDENTICAL, UNPAIRED
from opdiff._graph.graph import UNINITIALISED, garbage_read_by
from opdiff._graph.scaling import loss_scales
from opdiff._graph.versions import Taint, inputs_of, on_sides
from opdiff._match.errors import Errors
from opdiff._match.estimating import Estimator
from opdiff._match.jumps import Excess, excesses, is_another_draw, is_excused
from opdiff._match.links import Links, Mark
from opdiff._match.listing import Listing
from opdiff._match.pairs import Pair, ValuePair, is_same_op, ops_in
from opdiff._match.quantised import is_a_code_and_a_float
from opdiff._match.routine import Routine
from opdiff._match.scalars import Scalars
from opdiff._ops import traits
from opdiff._ops.choices import POOLS
from opdiff._ops.dropout import DRAWING
from opdiff._ops.numbers import is_inexact
from opdiff._thresholds import RELATED, RUINED
from opdiff._trace import Op, Value
from opdiff._trace.model import GRAPH_OUTPUTS, UNSEEN_GRAPH
from opdiff._trace.schema import FIRST_STEP
from opdiff._trace.sketches import LARGEST_WHOLE, SKETCHED

UNBOUNDED = "its inputs could explain any difference"
_HIDDEN_DRIFT = 1e-4  # of weights after a step, most of which statistics do not show


@dataclass(slots=True)
class _Inputs:
    """What a pair was given. `open` came by other ways on the two sides, and may differ."""

    open: list[ValuePair] = field(default_factory=list)
    other_data: list[ValuePair] = field(default_factory=list)


class Linker:
    """`estimates` is given where there can be no twins, to link by the recorded values instead."""

    def __init__(
        self,
        links: Links,
        checks: Mapping[Side, Checks],
        tolerance: Tolerance,
        estimates: Estimator | None,
    ) -> None:
        self._links, self._graphs, self._checks = links, links.graphs, checks
        self._tolerance, self._estimates = tolerance, estimates
        self._errors = estimates.errors if estimates else Errors(links.graphs)
        self._listing = Listing(links, checks, self._errors)
        self.routine = Routine(links, checks, tolerance, self._errors, self._listing)
        self._row = 0
        self._scalars = Scalars(*links.graphs.values())
        self._scales = [loss_scales(graph.trace) for graph in links.graphs.values()]
        self.drift = 0.0  # the largest gap that rounding has made in a forward pass
        self._rerouted = links.rerouted
        self._has_rerouted = False
        self._murky = Taint()  # computed from uninitialised memory, as far as can be told

    @property
    def has_routine_rows(self) -> bool:
        """Estimates, loss scales and a flipped choice have something to say of every pair."""
        return not (self._estimates or any(self._scales) or self._has_rerouted)

    def step(self, at: int, figures: object) -> str:
        """Returns the state of that row. `figures` are those measured ahead, if any."""
        self._row, row = at, self._links.rows.at(at)
        ops = ops_in(row, *self._links.traces)
        roles = {traits.role(op) for op in ops.values()}
        pair = None
        if len(ops) == 2:
            a, b = ops.values()
            pair = Pair(a, b, row.same_code, self._tolerance, self._factors(a, b), figures)
        if "allocation" in roles:
            if pair:
                self._link(pair)
            # Batch norm allocates a workspace of no elements, which is not worth a mention.
            return UNINITIALISED * any(v.numel for op in ops.values() for v in op.output_values)
        if "read" in roles:
            return self._read(pair) if pair else ""
        for side, op in ops.items():
            if traits.is_narrowed(op):
                where = f"{op.output_values[0].device} has no float64, and gives float32"
                self._links.notes.append(f"The {side}'s {where} at {op.source}.")
        return self._pair(pair) if pair else self._unpaired(*ops.popitem())

    def _factors(self, *ops: Op) -> tuple[float, ...]:
        left, right = (s.get(op.step) or 1.0 for s, op in zip(self._scales, ops, strict=True))
        return (1.0,) if left == right or self._tolerance.is_given else (1.0, right / left)

    def _read(self, pair: Pair) -> str:
        a, b = pair.reference.returned, pair.candidate.returned
        are_numbers = all(isinstance(number, int | float) for number in (a, b))
        if a == b or not are_numbers or self._graphs["candidate"].is_dead(pair.candidate.index):
            return ""
        if any(is_inexact(value.dtype) for value in pair.candidate.input_values):
            self._scalars.note_read(a, b)
        is_whole = all(not math.isfinite(x) or float(x).is_integer() for x in (a, b))
        if is_whole and all(self._links.are_linked(*values) for values in pair.inputs):
            self._links.branches.append(pair.candidate.index)
        return ""

    def _unpaired(self, side: Side, op: Op) -> str:
        if traits.role(op) == "compute":
            self._links.is_rewritten = True
            self._links.leaves.note_rewrite(op)
        self._murky.pass_on(side, op)
        if self._estimates:
            self._estimates.note_unpaired(side, op)
        if side == "candidate":
            self._follows_a_flip(op)
        if self._reads_garbage(side, op):
            return UNINITIALISED
        return "" if op.name in (GRAPH_OUTPUTS, UNSEEN_GRAPH) else UNPAIRED

    def _reads_garbage(self, side: Side, op: Op) -> bool:
        if found := op.kind != "compiled" and bool(garbage_read_by(op)):
            self._links.marks[side][op.index] |= Mark.GARBAGE
            self._murky.add_op(side, op)
        return found

    def _pair(self, pair: Pair) -> str:
        links, index = self._links, pair.candidate.index
        is_rerouted = self._follows_a_flip(pair.candidate) and pair.same_code
        is_in_place = all(self._is_same_target(*values, is_rerouted) for values in pair.overwritten)
        if pair.is_identical and is_in_place and not self._hides_an_argument(pair):
            links.identical[index] = True
            self._link(pair)
            if self._estimates:
                self._estimates.note_linked(pair)
            return IDENTICAL
        if not pair.is_identical and (write := self._unseen_write(pair)):
            return self._after_unseen_write(pair, write)
        if sum(self._reads_garbage(*each) for each in pair.sides):  # `any` would mark only one
            self._leave_open(pair)
            return UNINITIALISED
        if self._tolerance.is_given:
            state = self._hold_to_tolerance(pair, is_in_place)
        else:
            state = self._hold_to_its_inputs(pair, is_in_place, is_rerouted)
        self._list(pair)
        return pair.skipped or (IDENTICAL if pair.is_identical else state)

    def _hides_an_argument(self, pair: Pair) -> bool:
        """A narrower dtype can round another scalar's effect away."""
        if self._tolerance.is_given or all(a.dtype == b.dtype for a, b in pair.outputs):
            return False
        found = argument_differences(*pair.ops, self._scalars.stand_for_one)
        return any(each.is_plain for each in found)

    def _is_same_target(self, reference: Value, candidate: Value, is_rerouted: bool) -> bool:
        """Whether both write to the same part of a tensor, whose other elements are the same."""
        if self._links.are_linked(reference, candidate, anywhere=is_rerouted):
            return True
        left, right = self._links.routes(reference, candidate)
        is_outside = left.base.writer is None and right.base.writer is None
        is_alike = is_outside and left.spelling == right.spelling
        return (
            is_alike and left.base.shape == right.base.shape and same_data(left.base, right.base, 0)
        )

    def _follows_a_flip(self, op: Op) -> bool:
        if self._has_rerouted:
            earlier = [op.forward, *(value.writer for value in op.input_values)]
            self._rerouted[op.index] = any(self._rerouted[at] for at in earlier if at is not None)
        return bool(self._rerouted[op.index])

    def _hold_to_tolerance(self, pair: Pair, is_in_place: bool) -> str:
        if not (pair.other_shape or pair.outside):
            if is_in_place:
                self._link(pair)
            return COMPARED
        is_murky = self._murky.reaches(inputs_of(*pair.sides))
        self._leave_open(pair)
        if is_murky:
            return UNINITIALISED
        self._mark(pair, Mark.OUTSIDE)
        return COMPARED

    def _hold_to_its_inputs(self, pair: Pair, is_in_place: bool, is_rerouted: bool) -> str:
        links, op = self._links, pair.candidate
        inputs = self._inputs(pair, is_rerouted)
        arguments = self._arguments(pair, is_rerouted)
        is_plain = self._mark_plain_differences(pair, arguments, inputs)
        is_same_call = not arguments and is_same_op(pair, is_rerouted)
        is_same = is_same_call and is_in_place and not inputs.open
        if traits.is_grad_scalers(op) or (op.name == GRAPH_OUTPUTS and not pair.other_shape):
            is_same = is_same or not inputs.open[: 1 if traits.is_grad_scalers(op) else None]
            self._link(pair) if is_same else self._leave_open(pair)
            return COMPARED
        links.is_rewritten |= not (is_same_call or is_plain)
        found = self._excesses(pair, inputs, needs_bound=not (is_same or is_plain))
        if is_same_call and found and not (self._estimates and inputs.open):
            is_same &= not self._mark_jump(pair, found, inputs)
        elif self._estimates and not is_plain:
            is_same = is_same or (is_in_place and self._estimates.rejoins(pair, found))
        if is_same:
            self._link(pair)
            self.routine.facts[2 * op.index + 1] = not inputs.open
            self._note_rounding(pair)
        else:
            is_sound = not (links.marks["candidate"][op.index] or pair.chose_differently)
            links.same_call[op.index] = is_same_call and is_sound and not pair.has_other_shapes
            self._leave_open(pair)
        return COMPARED if self._is_bounded(pair, found) else UNBOUNDED

    def _is_bounded(self, pair: Pair, found: list[Excess]) -> bool:
        """Whether a fault in the pair could have been seen."""
        if not (self._estimates and found) or len(found) < len(pair.outputs):
            return True
        is_near = self._graphs["candidate"].has_gaps and pair.gap <= RUINED
        return is_near or found[0].allowed < 1 or bool(self._right_side(pair))

    def _inputs(self, pair: Pair, is_rerouted: bool) -> _Inputs:
        links, found = self._links, _Inputs()
        for values in pair.inputs:
            if links.are_linked(*values, anywhere=is_rerouted) or same_bytes(*values):
                continue
            if any(self._graphs[side].is_scratch(value) for side, value in on_sides(values)):
                continue
            if any(v.writer is None and not (is_measurable(v) or v.is_sketched) for v in values):
                continue  # nothing is known of it, so the op's outputs have to answer for it
            if self._have_changed_places(pair, values):
                found.open.append(values)
                continue
            if data := links.outside_data(*values):
                if links.leaves.are_same(data, pair.candidate, self._hidden_drift(pair)):
                    continue
                if not (links.can_be_rerun and is_a_code_and_a_float(data)):  # twins will tell
                    found.other_data.append(data)
            elif self._estimates and self._estimates.rejoin(values, pair.factors):
                continue
            found.open.append(values)
        return found

    def _have_changed_places(self, pair: Pair, values: ValuePair) -> bool:
        """As data may in a sum. Whether that matters shows in what comes of it."""
        rivals = (a for a, b in pair.inputs if b is not values[1] and a.shape == values[1].shape)
        data = (self._links.outside_data(a, values[1]) for a in rivals if len(pair.inputs) == 2)
        is_crossed = any(same_data(*each, 0.0) for each in data if each)
        own = self._links.outside_data(*values) if is_crossed else None
        return own is not None and not same_data(*own, 0.0)

    def _hidden_drift(self, pair: Pair) -> float:
        op, graph = pair.candidate, self._graphs["candidate"]
        is_late = graph.has_gaps and (op.step or graph.environment.get(FIRST_STEP))
        is_hidden = is_late and any(value.statistics for _, value in pair.outputs)
        return max(self.drift, _HIDDEN_DRIFT) if is_hidden else self.drift

    def _arguments(self, pair: Pair, is_rerouted: bool) -> list[ArgumentDifference]:
        if pair.reference.arguments == pair.candidate.arguments:
            return []
        found = argument_differences(*pair.ops, self._scalars.stand_for_one)
        is_one_op = pair.reference.name == pair.candidate.name
        if is_one_op and not found and argument_differences(*pair.ops, lambda a, b: False):
            self._links.pinned.append(pair.candidate.index)
        # Sizes follow from how many tokens went to an expert.
        return [
            each for each in found if each.is_plain or not (is_rerouted and pair.has_other_shapes)
        ]

    def _mark_plain_differences(
        self, pair: Pair, arguments: list[ArgumentDifference], inputs: _Inputs
    ) -> bool:
        """Those that cannot be another spelling of the same thing."""
        if not pair.same_code or traits.is_grad_scalers(pair.candidate):
            return False
        if plain := next((each for each in arguments if each.is_plain), None):
            unexplained = argument_differences(*pair.ops, self._scalars.may_follow_from_reads)
            self._mark(pair, Mark.ARGUMENT, (plain, bool(unexplained)))
        elif inputs.other_data:
            self._mark(pair, Mark.DATA, inputs.other_data[0])
        return bool(plain or inputs.other_data)

    def _excesses(self, pair: Pair, inputs: _Inputs, needs_bound: bool) -> list[Excess]:
        """Empty where replay has answered for both sides, and nothing else needs a bound."""
        checks = [(self._checks[side], op.index) for side, op in pair.sides]
        unknown = {own.obstacle(index) for own, index in checks if not own.is_replayed(index)}
        is_doubtful = all(own.is_wrong(index) for own, index in checks)  # of its reference
        needs_bound |= bool(self._estimates) and self._is_a_zoomed_nan(pair)
        if not (unknown or is_doubtful or (self._estimates and needs_bound)):
            return []
        if self._graphs["candidate"].is_dead(pair.candidate.index) and not self._estimates:
            return []
        if unknown - {"random", SKETCHED} and not pair.skipped:
            self._links.not_replayed[pair.candidate.name] += 1
        is_known = unknown <= {SKETCHED} and not is_doubtful
        is_known |= self._links.traces[1].level == "sketch" and pair.candidate.kind == "op"
        errors = self._input_errors(pair, inputs)
        return excesses(self._graphs, pair, errors, self._hidden_drift(pair), is_known)

    def _is_a_zoomed_nan(self, pair: Pair) -> bool:
        """Its kernels may be right, but the sketches after it can show nothing more."""
        is_large = any(value.storage_bytes > LARGEST_WHOLE for _, value in pair.outputs)
        are_sketches = all(trace.level == "sketch" for trace in self._links.traces)
        return is_large and are_sketches and pair.gap == math.inf

    def _input_errors(self, pair: Pair, inputs: _Inputs) -> dict[tuple[Side, int], float]:
        """As measured. One that may differ by design has only what its rounding could add up to."""
        found = {
            (side, value.serial): self._errors.of(side, value)
            * (value.state == "initialised" or traits.is_foreign(op))
            for side, op in pair.sides
            for value in traits.read_inputs(op).values()
        }
        for values in pair.inputs:
            if self._estimates and values in inputs.open:
                continue
            if any(self._graphs[side].is_scratch(value) for side, value in on_sides(values)):
                continue
            apart = distance(*values, pair.factors)
            if apart is None and (data := self._links.outside_data(*values)):
                apart = distance(*data)
            if apart:
                is_flipped = not is_inexact(values[1].dtype) and apart.relative
                error = 1.0 if is_flipped else apart.relative
                found |= {(side, value.serial): error for side, value in on_sides(values)}
        return found

    def _right_side(self, pair: Pair) -> Side | None:
        checks = ((side, self._checks[side], op.index) for side, op in reversed(pair.sides))
        return next(
            (s for s, own, at in checks if own.is_replayed(at) and not own.is_wrong(at)), None
        )

    def _mark_jump(self, pair: Pair, found: list[Excess], inputs: _Inputs) -> bool:
        """Returns whether the sides drew other numbers. After another jump they stay linked."""
        op, registered = pair.candidate, traits.registration(pair.candidate)
        past = [each for each in found if each.score > 1]
        if (own := Tolerance(registered.rtol, registered.atol)).is_given and not pair.draws:
            outside = dataclasses.replace(pair, tolerance=own, figures=None).outside
            past = [each for each in found if outside and each.values == outside[0]]
        elif past and (right := self._right_side(pair)) and self._estimates:
            errors = self._input_errors(pair, inputs)
            past = [e for e in past if not is_excused(self._graphs, pair, e, errors, right)]
        if pair.draws and is_another_draw(pair, bool(past)):
            self._mark(pair, Mark.DRAW)
            return True
        if self._estimates:
            self._estimates.note_bound(pair, found[0])
        # What a collective inherits is in the other ranks' traces.
        if past and op.kind != "collective":
            self._mark(pair, Mark.JUMP, past[0])
        is_related = max(pair.gap, *(each.inherited for each in found)) < RELATED
        if is_related and not (self._estimates or op.name in DRAWING):
            self._links.blind.append(op.index)
        return False

    def _unseen_write(self, pair: Pair) -> tuple[Side, Op] | None:
        """A write from outside that filled one side's input, while the other's looks untouched.

        It leaves no sign if `empty` returned a freed block that held those very bytes.
        """
        for values in pair.inputs:
            for (side, own), theirs in zip(on_sides(values), reversed(values), strict=True):
                write = self._graphs[side].writer(own) if theirs.state == UNINITIALISED else None
                if write and write.kind == "opaque":
                    return side, write
        return None

    def _after_unseen_write(self, pair: Pair, write: tuple[Side, Op]) -> str:
        """Only the reader's outputs can show whether the sides wrote the same."""
        allowed = blind_bound(pair.ops, self.drift, has_gaps=False)
        if pair.outside if self._tolerance.is_given else pair.gap > allowed:
            self._mark(pair, Mark.JUMP, write)
        self._links.blind.append(pair.candidate.index)
        self._link(pair)
        self._list(pair)
        return COMPARED

    def _mark(self, pair: Pair, mark: Mark, fact: object = None) -> None:
        self._links.marks["candidate"][pair.candidate.index] |= mark
        if fact is not None:
            self._links.facts[pair.candidate.index, mark] = fact

    def _link(self, pair: Pair) -> None:
        for side, op in pair.sides:
            self._links.linked[side][op.index] = True

    def _leave_open(self, pair: Pair) -> None:
        for side, op in pair.sides:
            self._murky.pass_on(side, op)
        if self._estimates:
            self._estimates.note_open(pair)

    def _note_rounding(self, pair: Pair) -> None:
        """The pair computes one quantity, so only rounding can have moved it apart."""
        op = pair.candidate
        if self._estimates:
            self._estimates.note_linked(pair)
        if op.phase == "forward" and pair.gap < RELATED:
            self.drift = max(self.drift, pair.gap)
        if (pair.chose_differently or pair.other_shape) and op.name not in POOLS:
            if not self._rerouted[op.index]:
                self._mark(pair, Mark.FLIP)
            self._rerouted[op.index] = self._has_rerouted = True
            if pair.other_shape or any(a.dtype == torch.int64 for (a, _), _ in pair.distances):
                self._links.first_rerouting = min(self._links.first_rerouting, op.index)

    def _list(self, pair: Pair) -> None:
        if pair.skipped or not pair.worst:
            return
        self._links.leaves.first_gap = min(self._links.leaves.first_gap, pair.candidate.step)
        for values, apart in () if self._estimates else pair.distances:
            self._errors.measured("candidate", pair.candidate, values[1], apart.relative)
        self._listing.add(self._row, pair)
