"""Finds a cast that the user wrote for its rounding, and that the compiler removed."""

from typing import NamedTuple

from torch import Tensor

from opdiff._check.compiled.distances import apart
from opdiff._check.compiled.inspection import Inspection
from opdiff._check.compiled.probes import Probe
from opdiff._evidence.rounding import working_unit
from opdiff._graph.calls import Pass, Sighting, ops_of, region
from opdiff._ops.graphs import is_users_narrowing
from opdiff._ops.numbers import unit
from opdiff._trace import Op

_MOST_LINES = 8
# Noise flips a few of a kept cast's roundings, so here it must be near its real size.
_NOISE_SCALE = 0.25


class RemovedCast(NamedTuple):
    cast: Op
    output: Sighting
    between: list[Op]


def removed_cast(inspection: Inspection, call: Pass, outputs: list[Sighting]) -> RemovedCast | None:
    """Only once the outputs are known to be right for a program without its casts."""
    graph = inspection.graph
    if not any(is_users_narrowing(graph.trace[index]) for index in call.twin):
        return None
    # A model that is given 16-bit tensors has chosen to live with their rounding.
    accepted = max((unit(value.dtype) for value in call.begin.input_values), default=0.0)
    for output in outputs:
        twin, seen, _ = output
        if seen.skipped or inspection.why_not_judged(twin):
            continue
        moved, size = apart(twin.peek(), seen.peek())
        rounding = max(accepted, working_unit(twin.dtype)) * size.length
        if moved.length > 4 * rounding and (found := _explain(inspection, output, rounding)):
            return found
    return None


def _explain(inspection: Inspection, output: Sighting, rounding: float) -> RemovedCast | None:
    parts = region(inspection.graph, [output.twin], inspection.twin, ())
    casts = [op for op in ops_of(parts) if is_users_narrowing(op)]
    every, got = {op.index for op in casts}, output.seen.peek()
    if not casts:
        return None

    def rerun(kept: set[int], number: int = 0) -> Tensor:
        return Probe({}, number, kept, _NOISE_SCALE).values(parts, [output.twin])[0]

    as_written = rerun(every)
    error = apart(as_written, got)[0].length
    for number in (1, 2):
        if error <= 2 * (apart(as_written, rerun(every, number))[0].length + rounding):
            return None
    lines = list(dict.fromkeys(op.source for op in casts))[:_MOST_LINES]
    left = {
        line: apart(rerun({op.index for op in casts if op.source != line}), got)[0].length
        for line in lines
    }
    best = min(lines, key=left.__getitem__)
    if min(left[best], apart(rerun(set()), got)[0].length) > error / 2:
        return None
    cast = next(op for op in casts if op.source == best)
    return RemovedCast(cast, output, [op for op in ops_of(parts) if op.index >= cast.index])
