"""Follows uninitialised memory, so that its differences never raise an alarm."""

from collections.abc import Callable, Mapping

from opdiff._findings import Side
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.late_writes import lone_write
from opdiff._judge.lineage import Inputs, Taint, on_sides
from opdiff._judge.pairs import Pair, ValuePair
from opdiff._ops import tables, traits
from opdiff._trace import Op

UNINITIALISED = "uninitialised"


def reads_raw_garbage(op: Op) -> bool:
    """A scatter leaves garbage where it was, and the recorder knows which elements those are."""
    fills = op.written and traits.functional_name(op.name) in tables.SCATTERS
    return any(
        value.state != "initialised" and not (fills and name == "self")
        for (name, _), value in traits.read_inputs(op).items()
    )


class Garbage:
    def __init__(self, flows: Mapping[Side, Dataflow]) -> None:
        self._traces = {side: flow.trace for side, flow in flows.items()}
        self._derived = Taint()

    @property
    def has_spread(self) -> bool:
        return self._derived.exists

    def is_in(self, inputs: Inputs) -> bool:
        raw = any(value.state != "initialised" for _, value in inputs)
        return raw or self._derived.reaches(inputs)

    def explains_op(self, side: Side, op: Op) -> bool:
        """Whether the op computes with garbage, which its outputs then hold too."""
        if reads := self._is_read_by(side, op):
            self._derived.add_op(side, op)
        return reads

    def explains_either(self, pair: Pair) -> bool:
        if self._was_filled_unseen(pair):
            return False
        return any([self.explains_op(*each) for each in pair.sides])  # noqa: C419 (marks both)

    def explains_pair(self, pair: Pair, differs: bool, agree: Callable[[ValuePair], bool]) -> bool:
        """Garbage ends where the tensors that might hold it `agree`, as once it is sliced away."""
        if not any(self._is_read_by(side, op) for side, op in pair.sides):
            outputs = (value for values in pair.outputs for value in values)
            return differs and any(value.state != "initialised" for value in outputs)
        if self._was_filled_unseen(pair):
            return False
        holders = self._holders(pair)
        readable = holders and not any(value.skipped for values in holders for value in values)
        if readable and (pair.is_identical or all(map(agree, holders))):
            return False
        self._derived.add_pair(pair)
        return True

    def _holders(self, pair: Pair) -> list[ValuePair]:
        return [values for values in pair.inputs if self.is_in(on_sides(values))]

    def _was_filled_unseen(self, pair: Pair) -> bool:
        holders = self._holders(pair)
        return bool(holders) and all(lone_write(values, self._traces) for values in holders)

    def _is_read_by(self, side: Side, op: Op) -> bool:
        inputs = ((side, value) for value in traits.read_inputs(op).values())
        return reads_raw_garbage(op) or self._derived.reaches(inputs)
