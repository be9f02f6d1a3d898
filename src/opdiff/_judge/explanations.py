"""Findings for departures: which op to name, and what to say about it."""

from collections.abc import Hashable, Sequence
from typing import Any

from opdiff._findings import SIDES, Finding, Metrics, Side
from opdiff._judge.constants import ArgumentDifference, argument_differences, same_data
from opdiff._judge.estimates import described, distance, is_measurable
from opdiff._judge.metrics import Tolerance, measure
from opdiff._judge.pairs import Pair, ValuePair
from opdiff._judge.regions import Anchors, Region
from opdiff._judge.wording import distinguished, number, op_list, other, percent
from opdiff._ops import traits
from opdiff._ops.numbers import dtype_name
from opdiff._trace import Op, Value
from opdiff._trace.arguments import positions
from opdiff._trace.rewriting import LEFT_OUT
from opdiff._trace.schema import FROM_FILTERED_OPS


def _shown(item: Any) -> str:
    return "a tensor" if positions(item) else repr(item)


def argument(op: Op, difference: ArgumentDifference, metrics: Metrics | None) -> Finding:
    name, reference, candidate = difference.name, *map(_shown, difference[1:3])
    message = (
        f"Its argument `{name}` is {candidate} on the candidate, but {reference} on the reference."
    )
    details = {"argument": name, "reference": reference, "candidate": candidate}
    return Finding.at(op, "candidate", "argument", message, metrics=metrics, details=details)


def outside_data(op: Op, data: ValuePair, metrics: Metrics | None) -> Finding:
    reference, candidate = data
    name = f"`{candidate.label}`" if candidate.label else "An input"
    message = f"{name} ({candidate}) differed before any op touched it. "
    if candidate.label.startswith(LEFT_OUT):
        message = f"It is given {candidate.label} ({candidate}), which already differs. "
    if (own := candidate.label.removesuffix(FROM_FILTERED_OPS)) != candidate.label:
        message = (
            f"It is given {own} ({candidate}), which already differs. The cause is in the data, "
            "or in an op that was filtered out: record more to see which. "
        )
    details: dict[str, Any] = {"tensor": own or None}
    if (reference.skipped or candidate.skipped) and (apart := distance(*data)):
        message += f"The tensors {described(*data, apart)}."
        details["estimate"] = apart.to_dict()
    else:
        found = measure(reference.peek(), candidate.peek(), Tolerance())
        has, wanted = distinguished(found.worst_candidate, found.worst_reference)
        message += (
            f"Element {list(found.worst_index)} is {has} on the candidate and {wanted} on the "
            f"reference; the tensors are {number(found.relative_l2)} apart in relative L2."
        )
    return Finding.at(op, "candidate", "input", message, metrics=metrics, details=details)


def random(side: Side, op: Op, twin: Op | None, metrics: Metrics | None = None) -> Finding:
    mine, theirs = op.output_values[0], twin.output_values[0] if twin else None
    if twin is None or theirs is None or twin.rng is None or op.rng is None:
        reason = "the two sides draw them with different ops"
    elif mine.device != theirs.device:
        reason = f"{mine.device} and {theirs.device} have different generators"
    elif op.rng != twin.rng:
        reason = "the generator's state does, from another seed or from other draws before this one"
    elif mine.dtype != theirs.dtype:
        names = " and ".join(dtype_name(value.dtype) for value in (mine, theirs))
        reason = f"one seed gives different numbers in {names}"
    else:
        reason = "from the same state, another layout, machine or torch version draws differently"
    message = f"The random numbers differ: {reason}."
    return Finding.at(op, side, "random", message, metrics=metrics)


def unexplained(pair: Pair, obstacle: str, inherited: float) -> Finding:
    op = pair.candidate
    source = "identical inputs" if not inherited else f"inputs that are {number(inherited)} apart"
    if op.kind == "opaque":
        source = f"tensors that were at most {number(inherited)} apart"
        why = "Code outside the dispatcher, such as numpy or a Triton kernel, wrote this buffer"
    else:
        why = f"The op cannot be replayed ({obstacle})"
    share = pair.metrics.share_off if pair.metrics else 0.0
    extent = (
        f"are {number(pair.gap)} apart in relative L2"
        if pair.gap
        else f"differ in {percent(share)} of elements"
    )
    message = f"The outputs {extent}, from {source}. {why}, so which side is wrong is unknown."
    return Finding.at(op, "candidate", "tolerance", message, metrics=pair.metrics)


def past_tolerance(op: Op, metrics: Metrics, limits: tuple[float, float]) -> Finding:
    rtol, atol = limits
    message = (
        f"{percent(metrics.share_off)} of elements are outside rtol={number(rtol, 3)}, "
        f"atol={number(atol, 3)}."
    )
    details = {"rtol": rtol, "atol": atol}
    return Finding.at(op, "candidate", "tolerance", message, metrics=metrics, details=details)


def other_shape(op: Op, values: ValuePair, what: str = "Its output") -> Finding:
    reference, candidate = (list(value.shape) for value in values)
    message = f"{what} has shape {candidate} on the candidate, but {reference} on the reference."
    return Finding.at(op, "candidate", "structure", message)


def region(
    anchors: Anchors,
    found: Region,
    exits: Sequence[ValuePair],
    pair: Pair | None,
    arguments: list[ArgumentDifference],
    cleared: set[tuple[Side, int]],
    what: str,
) -> Finding:
    """The finding for a region whose sides compute different things."""
    metrics = pair.metrics if pair else None
    drawn = dict(reversed([(side, op) for side, op in found.as_recorded if op.rng is not None]))
    if len(drawn) == 2:
        return random("candidate", drawn["candidate"], None, metrics)
    if drawn:
        side, op = drawn.popitem()
        message = f"Only the {side} draws random numbers here, as dropout does outside eval()."
        return Finding.at(op, side, "structure", message, metrics=metrics)
    if pair and arguments and not pair.other_shape:
        return argument(pair.candidate, arguments[0], metrics)
    own = dict(pair.sides) if pair else {}
    ops = {side: [op for op in found.ops(side) if op is not own.get(side)] for side in SIDES}
    computing = _likeliest(ops, cleared)
    links = pair.inputs if pair else exits
    if data := _differing_weights(found):
        return outside_data(*data, metrics)
    if not any(computing.values()) and (finding := _without_ops(anchors, links, pair)):
        return finding
    ops = computing if any(computing.values()) else ops
    side = "candidate" if ops["candidate"] else "reference"
    if not ops[side]:
        return _rewired(anchors, exits, pair, what)
    if found.as_recorded:
        side, op = found.as_recorded[-1]
        message = (
            f"The sides run different ops here and their results differ. {op.name} cannot be "
            "replayed, so whether they are meant to be the same is unknown."
        )
        return Finding.at(op, side, "tolerance", message, metrics=metrics)
    theirs = ops[other(side)]
    where = f" ({theirs[0].source})" if theirs and theirs[0].source != ops[side][0].source else ""
    if op_list(ops[side]) == op_list(theirs):
        message = f"Both sides run {op_list(theirs)}{where}, but on other elements or tensors."
        return Finding.at(ops[side][0], side, "structure", message, metrics=metrics)
    effect = f"{number(found.apart)} apart even in float64" if found.apart < 1e9 else "not alike"
    message = (
        f"The {side} runs {op_list(ops[side])} where the {other(side)} runs {op_list(theirs)}"
        f"{where}. From the same inputs, the results are {effect}."
    )
    return Finding.at(ops[side][0], side, "structure", message, metrics=metrics)


def _likeliest(ops: dict[Side, list[Op]], cleared: set[tuple[Side, int]]) -> dict[Side, list[Op]]:
    """Of the ops that compute or write, those not cleared before that make more than a constant."""
    ranks = {
        (side, op): ((side, op.index) not in cleared, bool(traits.read_inputs(op)))
        for side in SIDES
        for op in ops[side]
        if traits.role(op) == "compute" or op.written
    }
    best = max(ranks.values(), default=None)
    return {side: [op for op in ops[side] if ranks.get((side, op), ()) == best] for side in SIDES}


def _differing_weights(found: Region) -> tuple[Op, ValuePair] | None:
    def named(side: Side) -> dict[Hashable, tuple[Op, Value]]:
        # A square weight and its transpose differ only in their strides.
        return {
            (value.label, value.shape, len(value.shape) == 2 and value.strides): (part.op, value)
            for part in reversed(found.parts[side])
            for value in part.inputs
            if value.label and value.writer is None and is_measurable(value)
        }

    reference, candidate = map(named, SIDES)
    for key, (op, value) in reversed(candidate.items()):
        if key in reference and not same_data(reference[key][1], value, 0.0):
            return op, (reference[key][1], value)
    return None


def _without_ops(anchors: Anchors, links: Sequence[ValuePair], pair: Pair | None) -> Finding | None:
    """No computing op differs, so a view or the data itself does."""
    for values in links:
        if anchors.is_plain(*values):
            continue
        left, right = (
            anchors.route(side, value) for side, value in zip(SIDES, values, strict=True)
        )
        same_shape = values[0].shape == values[1].shape
        from_outside = left.base.writer is None and right.base.writer is None
        same_base = left.base.shape == right.base.shape and (
            from_outside or anchors.is_plain(left.base, right.base)
        )
        if not (same_base or (from_outside and same_shape)):
            continue
        for reference, candidate in zip(reversed(left.views), reversed(right.views), strict=False):
            if reference.name != candidate.name:
                break
            if differences := argument_differences(reference, candidate, 0.0):
                if same_shape:
                    return argument(candidate, differences[0], pair.metrics if pair else None)
                return other_shape(
                    candidate, (reference.output_values[0], candidate.output_values[0])
                )
        if pair and from_outside and same_shape and left.spelling == right.spelling:
            if all(map(is_measurable, values)) and not same_data(*values, 0.0):
                return outside_data(pair.candidate, values, pair.metrics)
        elif same_shape and len(left.views) != len(right.views):
            side: Side = "candidate" if len(right.views) > len(left.views) else "reference"
            longer, shorter = (right, left) if side == "candidate" else (left, right)
            names = {view.name for view in shorter.views}
            extra = next((view for view in longer.views if view.name not in names), longer.views[0])
            message = f"Only the {side} takes this view, and the next op gets other elements."
            return Finding.at(
                extra, side, "structure", message, metrics=pair.metrics if pair else None
            )
    return None


def _rewired(anchors: Anchors, exits: Sequence[ValuePair], pair: Pair | None, what: str) -> Finding:
    if pair and pair.other_shape:
        return other_shape(pair.candidate, pair.other_shape)
    if pair:
        if reshaped := next(((a, b) for a, b in pair.inputs if a.shape != b.shape), None):
            return other_shape(pair.candidate, reshaped, "An input")
        message = "The same op is given other tensors on the two sides."
        return Finding.at(pair.candidate, "candidate", "structure", message, metrics=pair.metrics)
    trace, value = anchors.flows["candidate"].trace, exits[0][1]
    op = trace[next((i for i in (value.producer, value.writer) if i is not None), -1)]
    if exits[0][0].shape != value.shape:
        return other_shape(op, exits[0], f"The {what}")
    return Finding.at(op, "candidate", "structure", f"The {what} is another tensor on each side.")
