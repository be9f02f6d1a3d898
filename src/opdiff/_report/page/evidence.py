"""Finds the two tensors whose difference shows a finding best, and has that pictured."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from opdiff._check.compiled.inspection import Inspection
from opdiff._check.elsewhere import check_on
from opdiff._check.kernels import check_kernel
from opdiff._check.replay import CannotReplay, obstacle, replay
from opdiff._check.slabs import Slab, cut_of
from opdiff._devices.targets import parse_target
from opdiff._evidence.constants import same_data
from opdiff._evidence.metrics import Tolerance, measure
from opdiff._findings import SIDES, Finding, Metrics, Side
from opdiff._findings.wording import other
from opdiff._graph.calls import Sighting, pass_ending_at
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part, parts_of
from opdiff._match.pairs import Pair
from opdiff._ops.numbers import as_comparable
from opdiff._ops.traits import output_position
from opdiff._report.page.pictures import Picture, Piece
from opdiff._report.reproducer.culprit import Culprit
from opdiff._trace import Op, Trace, Value
from opdiff._trace.model import GRAPH_OUTPUTS

_BETWEEN_SIDES = "the candidate against the reference"
_AGAINST_FLOAT64 = "against float64, from the same inputs"
_SLAB = 1 << 21


class Evidence(NamedTuple):
    """`allowed` is the error that rounding explains at the worst element, where that is known."""

    caption: str
    dtype: torch.dtype
    picture: Picture
    allowed: float = 0.0


def evidence_for(
    finding: Finding, traces: Mapping[Side, Trace], partner: int | None, on: str | None
) -> Evidence | str:
    """Or why there is none. `partner` is the op that the other side has in the same row."""
    if finding.side not in traces:
        return "its trace was deleted, moved or replaced before this page was written"
    trace = traces[finding.side]
    op, pair = trace[finding.index], None
    if partner is not None and other(finding.side) in traces:
        ops = {finding.side: op, other(finding.side): traces[other(finding.side)][partner]}
        pair = Pair(ops["reference"], ops["candidate"], True, Tolerance())
    if finding.cause == "compiler" or "graph_record" in finding.details:
        return _against_eager(finding, trace, op) or _why_none(op, pair)
    found = None
    with contextlib.suppress(CannotReplay):
        if finding.cause == "kernel":
            found = _of_kernel(finding, op, trace, on)
        elif finding.cause == "precision" and finding.metrics is None:
            found = _of_rounding(finding.side, op)
    return (
        found or _of_data(finding, traces, pair) or _of_pair(finding, pair) or _why_none(op, pair)
    )


def _why_none(op: Op, pair: Pair | None) -> str:
    values = [value for each in (pair.ops if pair else [op]) for value in each.output_values]
    if any(value.is_sketched for value in values):
        return "sketches hold no elements. Record both sides at the level 'full' to get one"
    if reason := next(filter(None, (value.skipped for value in values)), None):
        return f"the traces do not hold this op's elements ({reason})"
    if pair and pair.other_shape:
        return "the two sides' outputs have different shapes"
    if pair is None and op.parent is None:
        return "the other side has no such op to hold it against, or its trace is not at hand"
    return "there are no two tensors at this op that differ element by element"


def _of_kernel(finding: Finding, op: Op, trace: Trace, on: str | None) -> Evidence | None:
    whose = f"the {finding.side}"
    if on is None:
        check = check_kernel(finding.side, op, trace.environment)
    else:
        target, whose = parse_target(on), f"a new run on {on}"
        check = check_on(target, target.device(), op)
    judgement = check.judgement
    if judgement is None or judgement.exact is None or judgement.broken_identity:
        return None
    position, value = judgement.position, check.op.output_values[judgement.position]
    caption = f"{_output(op, position)}: {whose} {_AGAINST_FLOAT64}"
    if judgement.slab and judgement.slab.part.whole:
        pieces = _replayed(judgement.slab.part.whole, position)
        picture = Picture(
            value.shape, pieces, [*map(add, judgement.slab.origin, judgement.element)]
        )
        return Evidence(caption, value.dtype, picture, judgement.allowed)
    if value.skipped or not value.numel or value.shape != judgement.exact.shape:
        return None
    found = _between(caption, judgement.exact, value.peek(), judgement.element)
    return found._replace(allowed=judgement.allowed)


def _of_rounding(side: Side, op: Op) -> Evidence | None:
    """The first output that its dtype does not hold exactly."""
    for part in parts_of(op):
        for position in () if obstacle(op, in_slabs=cut_of(part) is not None) else part.outputs:
            if (value := op.output_values[position]).skipped or not value.numel:
                continue
            picture = Picture(value.shape, _replayed(part, position))
            if picture.equal < value.numel:
                caption = f"{_output(op, position)}: the {side} {_AGAINST_FLOAT64}"
                return Evidence(caption, value.dtype, picture)
    return None


def _replayed(part: Part, position: int) -> Iterator[Piece]:
    """A slab at a time, where the op can be cut."""
    whole = Slab(part, (0,) * len(part.op.output_values[position].shape))
    for slab in cut.slabs(_SLAB) if (cut := cut_of(part)) else [whole]:
        wanted, got = replay(slab.part).get(position), slab.part.op.output_values[position].peek()
        if wanted is None or wanted.shape != got.shape:
            raise CannotReplay("its reference gives another shape")
        yield Piece(slab.origin, wanted, got)


def _between(caption: str, wanted: Tensor, got: Tensor, named: Sequence[int] | None) -> Evidence:
    pieces = [Piece((0,) * got.dim(), wanted, got)]
    is_inside = named is not None and len(named) == got.dim()
    return Evidence(caption, got.dtype, Picture(got.shape, pieces, named if is_inside else None))


def _are_measured(metrics: Metrics | None, wanted: Tensor, got: Tensor) -> bool:
    """Whether these are the tensors that the metrics are of."""
    if metrics is None or metrics.elements != got.numel():
        return False
    index = metrics.worst_index
    if len(index) != got.dim() or not all(map(int.__lt__, index, got.shape)):
        return False
    values = tuple(str(as_comparable(tensor[index]).item()) for tensor in (wanted, got))
    return values == (str(metrics.worst_reference), str(metrics.worst_candidate))


def _of_pair(finding: Finding, pair: Pair | None) -> Evidence | None:
    if pair is None or not pair.differing:
        return None
    outputs = [values for values, _ in pair.differing]
    measured = (v for v in outputs if _are_measured(finding.metrics, v[0].peek(), v[1].peek()))
    named = (
        finding.metrics.worst_index if (found := next(measured, None)) and finding.metrics else None
    )
    wanted, got = found or next(values for values, own in pair.differing if own is pair.metrics)
    output = _output(pair.candidate, output_position(pair.candidate, got))
    return _between(f"{output}: {_BETWEEN_SIDES}", wanted.peek(), got.peek(), named)


def _of_data(finding: Finding, traces: Mapping[Side, Trace], pair: Pair | None) -> Evidence | None:
    if "tensor" not in finding.details or not all(side in traces for side in SIDES):
        return None
    graphs = [Graph(side, traces[side]) for side in SIDES]
    for values in Culprit(finding, traces).outside_data(pair):
        wanted, got = _as_given(graphs, values)
        is_cast = finding.cause == "precision" and wanted.dtype != got.dtype
        if got.numel and (is_cast or not same_data(wanted, got, 0)):
            name, tensors = got.label or "The input", (wanted.peek(), got.peek())
            named = measure(*tensors, Tolerance()).worst_index
            return _between(f"{name}: {_BETWEEN_SIDES}", *tensors, named)
    return None


def _as_given(graphs: Sequence[Graph], views: Sequence[Value]) -> Sequence[Value]:
    """As the finding has them: a weight and not its transpose, but a batch and not its data set."""
    left, right = (graph.route(view).base for graph, view in zip(graphs, views, strict=True))
    is_whole = left.shape == right.shape and left.numel <= 4 * views[0].numel
    return (left, right) if is_whole and not (left.skipped or right.skipped) else views


def _against_eager(finding: Finding, trace: Trace, op: Op) -> Evidence | None:
    """The finding's metrics tell which of the graph's values it is about."""
    if (metrics := finding.metrics) is None:
        return None
    for twin, seen, record in _sightings(finding, trace, op):
        if twin.skipped or seen.skipped or twin.numel != seen.numel:
            continue
        if _are_measured(metrics, wanted := twin.peek(), got := seen.peek().reshape(twin.shape)):
            buffer = record.arguments.get("name")
            what = f"Buffer {buffer}" if buffer else "An output of the graph"
            how = "after the pass against before" if "result" in finding.details else ""
            caption = f"{what}: {how or 'compiled against eager'}"
            return _between(caption, wanted, got, metrics.worst_index)
    return None


def _sightings(finding: Finding, trace: Trace, op: Op) -> Iterator[Sighting]:
    """Those of the pass that holds the op, and for a forward pass, of its backward passes."""
    passes = {at for at in (op.parent, finding.details.get("graph_record")) if at is not None}
    inspection = Inspection(Graph(finding.side, trace))
    for end in map(trace.__getitem__, range(min(passes, default=len(trace)), len(trace))):
        if end.name != GRAPH_OUTPUTS:
            continue
        call = pass_ending_at(trace, end)
        if call.forward in passes or call.begin.index in passes:
            inspection.index(call)
            for buffer in map(trace.__getitem__, call.buffers):
                if buffer.arguments.get("name") == finding.details.get("buffer"):
                    yield from filter(None, [inspection.identify(buffer)])
            yield from call.outputs


def _output(op: Op, position: int) -> str:
    return f"Output {position}" if len(op.output_values) > 1 else "The output"
