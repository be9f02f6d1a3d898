"""Finds the two tensors whose difference shows a finding best, and has that pictured."""

import contextlib
from collections.abc import Iterator, Mapping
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
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Finding, Side
from opdiff._findings.wording import other
from opdiff._graph.calls import Sighting, pass_ending_at
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part, parts_of
from opdiff._match.pairs import Pair
from opdiff._ops.numbers import as_comparable
from opdiff._report.page.pictures import Picture, Piece
from opdiff._report.reproducer.culprit import Culprit
from opdiff._trace import Op, Trace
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
    return found or _of_data(finding, traces, pair) or _of_pair(pair) or _why_none(op, pair)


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
        return Evidence(caption, value.dtype, Picture(value.shape, pieces), judgement.allowed)
    if value.skipped or not value.numel or value.shape != judgement.exact.shape:
        return None
    return _between(caption, judgement.exact, value.peek())._replace(allowed=judgement.allowed)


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


def _between(caption: str, wanted: Tensor, got: Tensor) -> Evidence:
    return Evidence(caption, got.dtype, Picture(got.shape, [Piece((0,) * got.dim(), wanted, got)]))


def _of_pair(pair: Pair | None) -> Evidence | None:
    if pair is None or not pair.differing:
        return None
    (wanted, got), _ = next(entry for entry in pair.differing if entry[1] is pair.metrics)
    output = _output(pair.candidate, pair.candidate.output_values.index(got))
    return _between(f"{output}: {_BETWEEN_SIDES}", wanted.peek(), got.peek())


def _of_data(finding: Finding, traces: Mapping[Side, Trace], pair: Pair | None) -> Evidence | None:
    if "tensor" not in finding.details or not all(side in traces for side in SIDES):
        return None
    for wanted, got in Culprit(finding, traces).outside_data(pair):
        is_cast = finding.cause == "precision" and wanted.dtype != got.dtype
        if got.numel and (is_cast or not same_data(wanted, got, 0)):
            name = got.label or "The input"
            return _between(f"{name}: {_BETWEEN_SIDES}", wanted.peek(), got.peek())
    return None


def _against_eager(finding: Finding, trace: Trace, op: Op) -> Evidence | None:
    """The finding's metrics tell which of the graph's values it is about."""
    if (metrics := finding.metrics) is None:
        return None
    for twin, seen, record in _sightings(finding, trace, op):
        if twin.skipped or seen.skipped or not twin.numel == seen.numel == metrics.elements:
            continue
        wanted, got, index = twin.peek(), seen.peek().reshape(twin.shape), metrics.worst_index
        if len(index) == got.dim() and all(map(int.__lt__, index, got.shape)):
            values = (str(as_comparable(tensor[index]).item()) for tensor in (wanted, got))
            if tuple(values) == (str(metrics.worst_reference), str(metrics.worst_candidate)):
                buffer = record.arguments.get("name")
                what = f"Buffer {buffer}" if buffer else "An output of the graph"
                how = "after the pass against before" if "result" in finding.details else ""
                return _between(f"{what}: {how or 'compiled against eager'}", wanted, got)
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
