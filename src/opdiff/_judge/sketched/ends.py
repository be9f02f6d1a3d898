"""What the runs end with: their results, and tensors that no later op uses."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opdiff._align.likeness import distances
from opdiff._findings import SIDES, Finding, Side
from opdiff._judge.dataflow import Dataflow, TooManyOps
from opdiff._judge.estimates import Distance, distance, is_measurable
from opdiff._judge.lineage import on_sides
from opdiff._judge.pairs import ValuePair
from opdiff._judge.results import ResultPair
from opdiff._judge.wording import op_list, other
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact
from opdiff._trace import Op, Value, Version

Agree = Callable[[ValuePair, Distance], bool]
_NEAREST = 3
_LONGEST_TAIL = 64  # ops


class End(NamedTuple):
    """A stretch is the unpaired ops between two pairs."""

    side: Side
    op: Op
    value: Value
    stretch: int


class Ends:
    def __init__(self, flows: dict[Side, Dataflow], named: list[ResultPair]) -> None:
        self._flows = flows
        self._named = {(side, v.version) for r in named for side, v in on_sides(r.values)}
        self._results = {
            (side, result.value.version)
            for side, flow in flows.items()
            for result in flow.trace.results
        }
        self._stretch = 0
        self._unpaired: dict[tuple[Side, int], int] = {}
        self._twin_of: dict[Version, Value] = {}  # the reference's, for a paired candidate value

    def add_unpaired(self, side: Side, op: Op) -> None:
        self._unpaired[side, op.index] = self._stretch

    def add_pair(self, op: Op, outputs: list[ValuePair]) -> None:
        self._stretch += traits.role(op) == "compute"
        if self._flows["reference"].trace.golden is not None:  # only `omissions` needs them
            self._twin_of |= {b.version: a for a, b in outputs}

    def search(self, agree: Agree) -> tuple[list[ValuePair], list[End]]:
        """The unpaired ends that the other side has too, and those that it has not."""
        twins, lost = [], []
        for end in self._ends():
            rivals = (self._ordered(end.side, end.value, v) for v in self._likeliest_twins(end))
            measured = ((values, distance(*values)) for values in rivals)
            if twin := next((v for v, apart in measured if apart and agree(v, apart)), None):
                twins.append(twin)
            else:
                lost.append(end)
        return twins, lost

    @staticmethod
    def rivals(lost: list[End]) -> list[ValuePair]:
        """What one side alone adds, such as logging, is no fault. Two that do not fit are one."""
        stretches: defaultdict[int, list[End]] = defaultdict(list)
        for end in lost:
            stretches[end.stretch].append(end)
        found = []
        for ends in stretches.values():
            left, right = ([end for end in ends if end.side == side] for side in SIDES)
            if left and right:
                mine = right[0].value
                theirs = max(
                    (end.value for end in left),
                    key=lambda v: (v.label == mine.label, v.shape == mine.shape),
                )
                # Weights that are laid out differently leave different optimizer state.
                if theirs.shape == mine.shape or right[0].op.phase != "optimizer":
                    found.append((theirs, mine))
        return found

    def omissions(self, lost: list[End]) -> Iterator[Finding]:
        """A golden vouches for all that its run gave, so neither side may give more."""
        for side in SIDES:
            if end := next((e for e in lost if e.side == side and self._is_answer(e)), None):
                tail = self._tail(end) or [end.op]
                where = f" at {end.op.source}" if end.op.source != tail[0].source else ""
                message = (
                    f"Only the {side} runs {op_list(tail)}, and nothing on the {other(side)} is "
                    f"like the {end.value} that it ends with{where}."
                )
                yield Finding.at(tail[0], side, "structure", message, details={"lost": True})

    def _is_answer(self, end: End) -> bool:
        """As opposed to a check, a line for a log, or what a module computes and then drops."""
        if (end.side, end.value.version) in self._results or end.value.label:
            return True
        if end.op.root and end.op.phase == "forward":
            return False
        if end.side == "reference":
            return is_inexact(end.value.dtype) or end.value.numel > 1
        return any(
            self._was_an_end(end, value) for op in self._tail(end) for value in op.input_values
        )

    def _was_an_end(self, end: End, value: Value) -> bool:
        """Whether the reference stopped at this value, from which the candidate goes on."""
        twin, flow = self._twin_of.get(value.version), self._flows["reference"]
        if twin is None or twin.numel != end.value.numel or not is_inexact(end.value.dtype):
            return False
        return any(map(flow.is_end, flow.writing_parts(twin)))

    def _tail(self, end: End) -> list[Op]:
        try:
            parts = self._flows[end.side].ancestors(
                [end.value], lambda part: (end.side, part.op.index) in self._unpaired, _LONGEST_TAIL
            )
        except TooManyOps:
            return []
        return [part.op for part in parts if traits.role(part.op) == "compute"]

    def _ends(self) -> Iterator[End]:
        for (side, index), stretch in self._unpaired.items():
            flow = self._flows[side]
            for part in flow.parts(index):
                for place, value in enumerate(part.output_values):
                    is_result = (side, value.version) in self._results
                    is_end = not place and traits.role(part.op) == "compute" and flow.is_end(part)
                    is_usable = (
                        value.numel and is_measurable(value) and value.state == "initialised"
                    )
                    is_new = (side, value.version) not in self._named
                    if (is_result or is_end) and is_usable and is_new:
                        yield End(side, part.op, value, stretch)

    def _likeliest_twins(self, end: End) -> list[Value]:
        """The outputs of the other side that could be the same tensor, the nearest first."""
        rivals = self._outputs.get((other(end.side), end.value.numel, self._step(end.op)), [])
        if len(rivals) <= _NEAREST:
            return rivals
        return [rivals[at] for at in distances([end.value], rivals)[0].argsort()[:_NEAREST]]

    @staticmethod
    def _ordered(side: Side, mine: Value, theirs: Value) -> ValuePair:
        return (mine, theirs) if side == "reference" else (theirs, mine)

    def _step(self, op: Op) -> int:
        return op.step if len({flow.trace.steps for flow in self._flows.values()}) == 1 else 0

    @functools.cached_property
    def _outputs(self) -> dict[tuple[Side, int, int], list[Value]]:
        outputs = defaultdict(list)
        for side, flow in self._flows.items():
            for op in flow.trace:
                for value in (op.output_values[at] for at in traits.result_outputs(op)):
                    if is_measurable(value):
                        outputs[side, value.numel, self._step(op)].append(value)
        return outputs


def result_distance(flows: dict[Side, Dataflow], result: ResultPair) -> Distance | None:
    """A gradient may be a view that has no sketch, of a tensor that has one."""
    factors = (result.loss_scales[1] / result.loss_scales[0],)
    if apart := distance(*result.values, factors):
        return apart
    a, b = result.values
    if (a.shape, a.strides) != (b.shape, b.strides):
        return None
    writers = (flows[side].writing_parts(value) for side, value in on_sides(result.values))
    bases = [
        next((v for p in parts for v in p.output_values if v.version == value.version), value)
        for parts, value in zip(writers, result.values, strict=True)
    ]
    same_layout = bases[0].strides == bases[1].strides and bases[0].numel == a.numel
    return distance(bases[0], bases[1], factors) if same_layout else None
