"""`structure`: the runs did different things. Names the first op that makes numbers of its own."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opdiff._blame import explanations
from opdiff._blame.jumps import changed_outside
from opdiff._evidence.constants import argument_differences, same_data
from opdiff._evidence.distances import described, distance, estimate_details, is_measurable
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Finding, Metrics, Place, Side
from opdiff._findings.wording import number, op_list, other
from opdiff._graph.graph import Graph, Route
from opdiff._graph.versions import Inputs, inputs_of
from opdiff._match.leftovers import Mismatch
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._match.pairs import Pair, ValuePair
from opdiff._match.twins import Twins
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact
from opdiff._thresholds import NOTICEABLE, RELATED
from opdiff._trace import Op, Trace, Value
from opdiff._trace.model import NAMED
from opdiff._trace.schema import NONE

IN_THE_END = "The results are"
Stretch = dict[Side, list[Op]]


class Structure:
    def __init__(self, links: Links, pairing: Pairing) -> None:
        self._links, self._graphs, self._pairing = links, links.graphs, pairing

    def parts_at(self, pair: Pair) -> bool:
        """Whether this pair leads to a mismatch, and is worth naming if nothing before it is."""
        is_open = not self._links.linked["candidate"][pair.candidate.index]
        if self._graphs["candidate"].has_gaps and is_open and (pair.worst or pair.other_shape):
            return True
        if not any(op.index in self._pairing.unshared[side] for side, op in pair.sides):
            return False
        # Masks and positions have other shapes wherever the work is split in another way.
        is_constant = not any(is_inexact(value.dtype) for _, value in inputs_of(*pair.sides))
        is_bookkeeping = is_constant and pair.other_shape and pair.candidate.phase == "forward"
        return not (pair.is_cast or pair.candidate.kind == "compiled" or is_bookkeeping)

    def at_pair(self, pair: Pair) -> Finding:
        if found := changed_outside(pair):
            return found
        others = [values for values in pair.inputs if not self._links.are_linked(*values)]
        stretch = self._behind(inputs_of(*pair.sides))
        arguments = argument_differences(*pair.ops)
        if found := self._in_stretch(stretch, pair.outputs[:1], pair):
            return found
        if arguments and not pair.other_shape:
            return explanations.argument(pair.candidate, arguments[0], pair.metrics)
        if found := self._without_arithmetic(others, pair, pair.candidate):
            return found
        if pair.other_shape:
            return explanations.other_shape(pair.candidate, pair.other_shape)
        if reshaped := next(((a, b) for a, b in pair.inputs if a.shape != b.shape), None):
            return explanations.other_shape(pair.candidate, reshaped, "An input")
        message = "The same op is given other tensors on the two sides."
        if pair.overwritten and not others:
            message = "The sides write to other parts of a tensor."
        elif len({traits.functional_name(op.name) for op in pair.ops}) > 1:
            message = _other_options(*pair.ops)
        return Finding.at(pair.candidate, "candidate", "structure", message, metrics=pair.metrics)

    def draws_before(self, pair: Pair) -> Finding | None:
        """Ops that drew unlike numbers earlier, and so left the generators in other states."""
        stretch: Stretch = {}
        for side, op in pair.sides:
            earlier = sorted(index for index in self._pairing.unshared[side] if index < op.index)
            stretch[side] = list(map(self._graphs[side].trace.__getitem__, earlier))
        return _other_draws(stretch, None)

    def at_result(self, mismatch: Mismatch) -> Finding:
        stretch = self._behind(mismatch.values)
        side, result = next(reversed(mismatch.results.items()))
        last = self._graphs[side].maker(result.value)
        if mismatch.why != "differs":
            return _lone(mismatch, stretch[side], last, self._graphs[other(side)].trace)
        values = mismatch.results["reference"].value, result.value
        if result.is_named and not any(v.writer is not None or v.label for v in values):
            return _made_in_python(result.name, values, last)
        found = self._in_stretch(stretch, [values], None)
        if found := found or self._without_arithmetic([values], None, last):
            return found
        if values[0].shape != values[1].shape:
            return explanations.other_shape(last, values, f"The {result.name}")
        message = f"The {result.name} is another tensor on each side."
        return Finding.at(last, side, "structure", message)

    def lone_gradients(self, mismatches: Sequence[Mismatch]) -> Finding:
        side, first = next(iter(mismatches[0].results.items()))
        own = (each.results[side] for each in mismatches if side in each.results)
        names = [str(r.parameter) for r in own if r.step == first.step]
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        message = (
            f"`{names[0]}`{more}: a gradient on the {side}, but none on the {other(side)}. "
            "Look there for detach(), no_grad() or requires_grad=False."
        )
        op = self._graphs[side].trace[first.value.writer or 0]
        return Finding.at(op, side, "structure", message, details={"parameters": names})

    def _behind(self, values: Inputs) -> Stretch:
        """The unshared ops that lead to the values."""

        def on(side: Side) -> list[Op]:
            graph, unshared = self._graphs[side], self._pairing.unshared[side]
            own = [value for its, value in values if its == side]
            if graph.has_gaps:  # it has no results to go back from
                unshared = set(np.flatnonzero(self._links.partners[side] == NONE).tolist())
            return [graph.trace[at] for at in graph.upstream(own, lambda v: v.writer in unshared)]

        return {side: on(side) for side in SIDES}

    def _in_stretch(
        self, stretch: Stretch, exits: list[ValuePair], pair: Pair | None
    ) -> Finding | None:
        metrics = pair.metrics if pair else None
        if found := _other_draws(stretch, metrics):
            return found
        if data := _differing_weights(self._graphs, stretch):
            return explanations.outside_data(*data, metrics)
        ops = _likeliest(stretch)
        side: Side = "candidate" if ops["candidate"] else "reference"
        if not ops[side] or (pair and _are_constants(ops) and _parts_by_itself(pair)):
            return None
        if all(ops.values()) and (
            found := called_otherwise(ops["reference"][0], ops["candidate"][0], metrics)
        ):
            return found
        twins = self._pairing.twins
        if twins and (blind := self._unreplayed(stretch, twins)):
            message = (
                f"The sides run different ops here and their results differ. {blind[1].name} "
                "cannot be replayed, so whether they are meant to be the same is unknown."
            )
            return Finding.at(blind[1], blind[0], "tolerance", message, metrics=metrics)
        effect, details = self._effect(exits, side)
        message = f"{_contrast(side, ops[side], ops[other(side)])} {effect}".rstrip()
        extras: dict[str, Any] = {"metrics": metrics, "details": details}
        extras["counterpart"] = next((Place.of(op, other(side)) for op in ops[other(side)]), None)
        return Finding.at(ops[side][0], side, "structure", message, **extras)

    def _unreplayed(self, stretch: Stretch, twins: Twins) -> tuple[Side, Op] | None:
        """An op that is the first on its side to make numbers of its own, and has no reference."""
        firsts = ((side, ops[0]) for side, ops in reversed(_likeliest(stretch).items()) if ops)
        return next(((s, op) for s, op in firsts if op.index in twins.as_recorded[s]), None)

    def _effect(self, exits: list[ValuePair], side: Side) -> tuple[str, dict[str, Any]]:
        if twins := self._pairing.twins:
            both = (m for m in self._pairing.mismatches if m.why == "differs")
            gaps = (twins.apart((m.values[0][1], m.values[1][1])) for m in both)
            apart = next((gap for gap in gaps if gap < math.inf), None)
            extent = f"{number(apart)} apart" if apart else "not alike"
            return f"{IN_THE_END} {extent} even in exact arithmetic.", {}
        if not (exits and (found := distance(*exits[0]))):
            return "", {}
        effect = f"What comes of that, the sides' tensors {described(*exits[0], found)}."
        if found.relative < math.inf and self._graphs[side].trace.level == "sketch":
            effect += " In sketches, a wrong kernel among these ops would look the same."
        return effect, estimate_details(found)

    def _without_arithmetic(
        self, others: Sequence[ValuePair], pair: Pair | None, reader: Op
    ) -> Finding | None:
        """No op makes other numbers, so a view, a rearrangement or the data itself differs."""
        metrics = pair.metrics if pair else None
        for values in others:
            left, right = self._links.routes(*values)
            same_shape = values[0].shape == values[1].shape
            from_outside = left.base.writer is None and right.base.writer is None
            if found := self._rearrangement(values, left, right):
                return dataclasses.replace(found, metrics=metrics)
            if left.base.shape != right.base.shape and not (from_outside and same_shape):
                continue
            for (a, _), (b, _) in zip(reversed(left.views), reversed(right.views), strict=False):
                if a.name != b.name:
                    break
                if differences := argument_differences(a, b):
                    if same_shape:
                        return explanations.argument(b, differences[0], metrics)
                    return explanations.other_shape(b, (a.output_values[0], b.output_values[0]))
            if from_outside and same_shape and left.spelling == right.spelling:
                if all(map(is_measurable, values)) and not same_data(*values, 0.0):
                    return explanations.outside_data(reader, values, metrics)
            elif len(left.views) != len(right.views) and not self._are_equal(values):
                side: Side = "candidate" if len(right.views) > len(left.views) else "reference"
                longer, shorter = (right, left) if side == "candidate" else (left, right)
                names = {view.name for view, _ in shorter.views}
                extra = next(
                    (v for v, _ in longer.views if v.name not in names), longer.views[0][0]
                )
                message = f"Only the {side} takes this view, and what follows gets other elements."
                return Finding.at(extra, side, "structure", message, metrics=metrics)
        return None

    def _rearrangement(self, values: ValuePair, *routes: Route) -> Finding | None:
        """An unpaired op that only moves shared numbers about."""
        for side, route in reversed(list(zip(SIDES, routes, strict=True))):
            op = self._graphs[side].writer(route.base)
            if op is None or self._links.partners[side][op.index] != NONE:
                continue
            if traits.is_exact(op) and op.input_values and not self._are_equal(values):
                message = (
                    f"The {side} runs {op.name} where the {other(side)} does not, so what follows "
                    "gets other elements."
                )
                return Finding.at(op, side, "structure", message)
        return None

    @staticmethod
    def _are_equal(values: ValuePair) -> bool:
        apart = distance(*values) if values[0].shape == values[1].shape else None
        return apart is not None and apart.relative < NOTICEABLE


def _contrast(side: Side, own: list[Op], theirs: list[Op]) -> str:
    where = f" ({theirs[0].source})" if theirs and theirs[0].source != own[0].source else ""
    if op_list(own) == op_list(theirs):
        return f"Both sides run {op_list(theirs)}{where}, but on other elements or tensors."
    return f"The {side} runs {op_list(own)} where the {other(side)} runs {op_list(theirs)}{where}."


def _parts_by_itself(pair: Pair) -> bool:
    """Two devices' ops for one job get masks of their own, and yet it is the op that differs."""
    return pair.reference.name != pair.candidate.name


def _are_constants(stretch: Stretch) -> bool:
    inputs = (value for ops in stretch.values() for op in ops for value in op.input_values)
    return not any(is_inexact(value.dtype) for value in inputs)


def called_otherwise(reference: Op, candidate: Op, metrics: Metrics | None) -> Finding | None:
    """Where the first ops to part do one job, although they were not aligned."""
    if traits.canonical_name(reference) != traits.canonical_name(candidate):
        return None
    pair = Pair(reference, candidate, False, Tolerance())
    are_alike = all(
        a.shape == b.shape and (apart := distance(a, b)) and apart.relative < RELATED
        for a, b in pair.inputs
    )
    if are_alike and (plain := [each for each in argument_differences(*pair.ops) if each.is_plain]):
        return explanations.argument(candidate, plain[0], metrics)
    if reference.name == candidate.name or not are_alike or traits.is_pointwise(candidate):
        return None
    return Finding.at(
        candidate, "candidate", "structure", _other_options(*pair.ops), metrics=metrics
    )


def _other_options(reference: Op, candidate: Op) -> str:
    message = (
        f"It stands for the reference's {reference.name}, but its other arguments make it "
        "compute something else."
    )
    if any("atten_mask" in op.arguments for op in (reference, candidate)):
        message += (
            " In `atten_mask`, True excludes a key, the opposite of torch's masks; and without "
            "one, `sparse_mode` has no effect."
        )
    return message


def _likeliest(stretch: Stretch) -> Stretch:
    """The ops that compute or write, and of those the ones that make more than a constant."""
    ranks = {
        (side, op): op.kind != "op"
        or any(is_inexact(v.dtype) for v in traits.read_inputs(op).values())
        for side in SIDES
        for op in stretch[side]
        if traits.role(op) == "compute" or op.written
    }
    best = max(ranks.values(), default=None)
    return {
        side: [op for op in stretch[side] if ranks.get((side, op), ()) == best] for side in SIDES
    }


def _differing_weights(
    graphs: Mapping[Side, Graph], stretch: Stretch
) -> tuple[Op, ValuePair] | None:
    """Whole, since two views of one weight may differ."""

    def named(side: Side) -> dict[Hashable, tuple[Op, Value]]:
        wholes = (
            (op, graphs[side].route(value).base)
            for op in reversed(stretch[side])
            for value in traits.read_inputs(op).values()
            if value.label and value.writer is None
        )
        # A square weight and its transpose differ only in their strides.
        return {
            (value.label, value.shape, len(value.shape) == 2 and value.strides): (op, value)
            for op, value in wholes
            if value.label and is_measurable(value)
        }

    reference, candidate = map(named, SIDES)
    for key, (op, value) in reversed(candidate.items()):
        if key in reference and not same_data(reference[key][1], value, 0.0):
            return op, (reference[key][1], value)
    return None


def _made_in_python(name: str, values: ValuePair, last: Op) -> Finding:
    a, b = (v.peek().tolist() if v.numel == 1 and not v.skipped else None for v in values)
    facts = "differs" if None in (a, b) else f"is {b} on the candidate, but {a} on the reference"
    message = f"`{name}` {facts}. No recorded op made it: return a tensor to see where they part."
    return Finding.at(last, "candidate", "structure", message, details={"outside_torch": True})


def _lone(mismatch: Mismatch, ops: list[Op], last: Op, theirs: Trace) -> Finding:
    ((side, result),) = mismatch.results.items()
    tail = [op for op in ops if traits.role(op) == "compute"] or [last]
    where = f" at {last.source}" if last.source != tail[0].source else ""
    ending, runs = f"the {result.value} that it ends with{where}", op_list(tail)
    if mismatch.why == "unnamed":
        names = list(dict.fromkeys(f"`{r.name}`" for r in theirs.results if r.root == NAMED))
        message = (
            f"The {side} gives `{result.name}` ({result.value}), and the {other(side)} does not. "
            f"It gives {', '.join(names[:4])}{' and more' * (len(names) > 4)}."
        )
        return Finding.at(last, side, "structure", message, details={"lost": True})
    if mismatch.why == "repeated":
        message = (
            f"The {side} runs this more often than the {other(side)}, which has nothing like "
            f"{ending}. If that is a warm-up, leave it out of the recording."
        )
    elif mismatch.why == "continues":
        message = f"The {other(side)} stops where the {side} goes on, with {runs}, to {ending}."
    else:
        message = f"Only the {side} runs {runs}, and nothing on the {other(side)} is like {ending}."
    return Finding.at(tail[0], side, "structure", message, details={"lost": True})


def _other_draws(stretch: Stretch, metrics: Metrics | None) -> Finding | None:
    drawn = {side: op for side in SIDES for op in reversed(stretch[side]) if op.rng is not None}
    if len(drawn) != 1:
        return (
            explanations.random("candidate", drawn["candidate"], None, metrics) if drawn else None
        )
    side, op = drawn.popitem()
    message = f"Only the {side} draws random numbers here, as dropout does outside eval()."
    return Finding.at(op, side, "structure", message, metrics=metrics)
