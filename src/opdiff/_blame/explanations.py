"""What a finding says of an argument, of outside data, of a draw and of a tolerance."""

from typing import Any

import numpy as np

from opdiff._evidence.constants import ArgumentDifference
from opdiff._evidence.distances import (
    Distance,
    described,
    distance,
    estimate_details,
)
from opdiff._evidence.metrics import Tolerance, measure
from opdiff._findings import Finding, Metrics, Side
from opdiff._findings.wording import distinguished, number, percent
from opdiff._graph.graph import Graph, garbage_read_by
from opdiff._match.pairs import ValuePair
from opdiff._ops.numbers import dtype_name
from opdiff._trace import Op
from opdiff._trace.arguments import positions
from opdiff._trace.rewriting import LEFT_OUT
from opdiff._trace.schema import FROM_FILTERED_OPS, NONE


def _shown(item: Any) -> str:
    return "a tensor" if positions(item) else repr(item)


def _as_typed(item: Any) -> str:
    """1e-05, for the 9.999999747378752e-06 that it becomes in float32."""
    is_narrowed = type(item) is float and abs(item) < 1e38 and float(np.float32(item)) == item
    return repr(float(str(np.float32(item)))) if is_narrowed else ""


def argument(op: Op, difference: ArgumentDifference, metrics: Metrics | None) -> Finding:
    name, reference, candidate = difference.name, *map(_shown, difference[1:3])
    has, had = (
        _as_typed(difference.candidate) or candidate,
        _as_typed(difference.reference) or reference,
    )
    has, had = (candidate, reference) if has == had else (has, had)
    message = f"Its argument `{name}` is {has} on the candidate, but {had} on the reference."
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
        details |= estimate_details(apart)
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


def outside_tolerance(op: Op, values: ValuePair, apart: Distance, tolerance: Tolerance) -> Finding:
    """As `past_tolerance`, by whatever is known of the values."""
    reference, candidate = values
    rtol, atol = tolerance.resolved(reference.dtype, candidate.dtype)
    if apart.is_exact:
        metrics = measure(reference.peek(), candidate.peek().reshape(reference.shape), tolerance)
        return past_tolerance(op, metrics, (rtol, atol))
    message = (
        f"The outputs {described(*values, apart)}, so by estimate they are outside "
        f"rtol={number(rtol, 3)}, atol={number(atol, 3)}."
    )
    details = {"rtol": rtol, "atol": atol} | estimate_details(apart)
    return Finding.at(op, "candidate", "tolerance", message, details=details)


def uninitialised(graph: Graph, reader: Op) -> Finding:
    """At the line that allocated the memory, if that was recorded."""
    value, trace = garbage_read_by(reader)[0], graph.trace
    values = trace.columns.values
    first = int(values["writer"][np.argmax(values["storage"] == value.storage)])
    where = f" at {reader.source}" if reader.source else ""
    message = (
        f"The {graph.side} reads this memory, in {reader.name}{where}, before all of it has been "
        "written. Whatever it held by chance reaches the results."
    )
    op = reader if first == NONE else trace[first]
    return Finding.at(op, graph.side, "input", message, details={"uninitialised": True})
