"""How far compiled code is from eager, op by op. The rows themselves hold only the eager twin."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from opdiff._check.compiled.inspection import Inspection
from opdiff._check.replay import plain_torch
from opdiff._errors import TraceError
from opdiff._evidence.distances import distance
from opdiff._findings import Side
from opdiff._graph.calls import Sighting, pass_ending_at
from opdiff._graph.graph import Graph
from opdiff._report.parts import Gaps, Part
from opdiff._report.rows import Rows
from opdiff._trace.model import GRAPH_OUTPUTS
from opdiff._trace.schema import KINDS, Table

_MOST_PASSES = 200
_THE_SAME_VALUE = 0.3  # a buffer further off is a step on the way to its op's result


def compiled_column(rows: Rows, moved: Mapping[Side, Path]) -> Table:
    """NaN where it is not known, as it is everywhere once the traces are gone."""
    gaps, column = rows.part.compiled_gaps, np.full(len(rows), math.nan)
    if gaps is None:
        gaps = compiled_gaps(rows.part, moved)
    for side in rows.sides:
        if own := gaps.get(side):
            column = np.fmax(column, [own.get(at, math.nan) for at in rows.indices[side].tolist()])
    return column


def compiled_gaps(part: Part, moved: Mapping[Side, Path]) -> Gaps:
    """In relative L2, for each twin op whose result is an output or a buffer of its graph."""
    gaps: Gaps = {}
    kinds = (outline.tables["ops"]["kind"] for outline in part.outlines.values())
    if not any(KINDS.index("compiled") in each for each in kinds):
        return gaps
    with contextlib.suppress(TraceError), part.reopened(moved) as traces, plain_torch():
        for side, trace in traces.items():
            for seen, limit in _sightings(Graph(side, trace)) if trace.has_compiled_code else ():
                apart = distance(seen.twin, seen.seen)
                if apart and apart.relative <= limit and seen.twin.writer is not None:
                    gaps.setdefault(side, {})[seen.twin.writer] = apart.relative
    return gaps


def _sightings(graph: Graph) -> Iterator[tuple[Sighting, float]]:
    """Each with the distance up to which it can be believed."""
    trace = graph.trace
    for _, end in zip(range(_MOST_PASSES), trace.named(GRAPH_OUTPUTS), strict=False):
        call, inspection = pass_ending_at(trace, end), Inspection(graph)
        inspection.index(call)
        for buffer in call.buffers:
            if (found := inspection.identify(trace[buffer])) and inspection.is_named_alike(found):
                yield found, _THE_SAME_VALUE
        for output in call.outputs:
            is_made = output.twin.writer in inspection.twin
            if is_made and (output.twin.is_sketched or not inspection.why_not_judged(output.twin)):
                yield output, math.inf
