"""Finds the two tensors whose difference shows a finding best."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from opdiff._devices.targets import parse_target
from opdiff._findings import SIDES, Finding, Side
from opdiff._judge.compiled.calls import Sighting, pass_ending_at
from opdiff._judge.compiled.inspection import Inspection
from opdiff._judge.constants import same_data
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.elsewhere import check_on
from opdiff._judge.kernels import check_kernel
from opdiff._judge.metrics import Tolerance
from opdiff._judge.pairs import Pair
from opdiff._judge.replay import CannotReplay, parts_of, replay
from opdiff._judge.wording import other
from opdiff._report.reproducer.culprit import Culprit
from opdiff._trace import Op, Trace
from opdiff._trace.model import GRAPH_OUTPUTS

_BETWEEN_SIDES = "the candidate against the reference"


class Evidence(NamedTuple):
    """`allowed` is the error that rounding explains at the worst element, where that is known."""

    caption: str
    wanted: Tensor
    got: Tensor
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
        found = _against_eager(finding, trace, op)
    elif finding.cause == "kernel":
        found = _of_kernel(finding, op, trace, on) or _of_pair(pair)
    elif finding.cause == "precision" and finding.metrics is None:
        found = _of_rounding(finding.side, op) or _of_pair(pair)
    else:
        found = _of_data(finding, traces, pair) or _of_pair(pair)
    return found or _why_none(op, pair)


def _why_none(op: Op, pair: Pair | None) -> str:
    values = [value for each in (pair.ops if pair else [op]) for value in each.output_values]
    if any(value.is_sketched for value in values):
        return "sketches hold no elements. Record both sides at the level 'full' to get one"
    if reason := next(filter(None, (value.skipped for value in values)), None):
        return f"the traces do not hold this op's elements ({reason})"
    if pair and pair.other_shape:
        return "the two sides' outputs have different shapes"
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
    value = check.op.output_values[judgement.position]
    if value.skipped or not value.numel or value.shape != judgement.exact.shape:
        return None
    caption = f"{_output(op, judgement.position)}: {whose} against float64, from the same inputs"
    return Evidence(caption, judgement.exact, value.peek(), judgement.allowed)


def _of_rounding(side: Side, op: Op) -> Evidence | None:
    for part in parts_of(op):
        try:
            exact = replay(part)
        except CannotReplay:
            return None
        for position, wanted in exact.items():
            value = op.output_values[position]
            is_stored = not value.skipped and value.shape == wanted.shape
            if is_stored and not wanted.equal(value.peek().to(wanted.dtype)):
                caption = (
                    f"{_output(op, position)}: the {side} against float64, from the same inputs"
                )
                return Evidence(caption, wanted, value.peek())
    return None


def _of_pair(pair: Pair | None) -> Evidence | None:
    if pair is None or not pair.differing:
        return None
    (wanted, got), _ = next(entry for entry in pair.differing if entry[1] is pair.metrics)
    output = _output(pair.candidate, pair.candidate.output_values.index(got))
    return Evidence(f"{output}: {_BETWEEN_SIDES}", wanted.peek(), got.peek())


def _of_data(finding: Finding, traces: Mapping[Side, Trace], pair: Pair | None) -> Evidence | None:
    if "tensor" not in finding.details or not all(side in traces for side in SIDES):
        return None
    for wanted, got in Culprit(finding, traces).outside_data(pair):
        is_cast = finding.cause == "precision" and wanted.dtype != got.dtype
        if got.numel and (is_cast or not same_data(wanted, got, 0)):
            name = got.label or "The input"
            return Evidence(f"{name}: {_BETWEEN_SIDES}", wanted.peek(), got.peek())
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
            values = (str(tensor[index].item()) for tensor in (wanted, got))
            if tuple(values) == (str(metrics.worst_reference), str(metrics.worst_candidate)):
                buffer = record.arguments.get("name")
                what = f"Buffer {buffer}" if buffer else "An output of the graph"
                how = "after the pass against before" if "result" in finding.details else ""
                return Evidence(f"{what}: {how or 'compiled against eager'}", wanted, got)
    return None


def _sightings(finding: Finding, trace: Trace, op: Op) -> Iterator[Sighting]:
    """Those of the pass that holds the op, and for a forward pass, of its backward passes."""
    passes = {at for at in (op.parent, finding.details.get("graph_record")) if at is not None}
    inspection = Inspection(Dataflow(finding.side, trace))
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
