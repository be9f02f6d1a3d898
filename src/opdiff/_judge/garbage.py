"""Follows uninitialised memory, so that its differences never raise an alarm."""

from opdiff._findings import SIDES, Side
from opdiff._judge.ledger import Taint
from opdiff._ops import tables, traits
from opdiff._trace import Op, Value

UNINITIALISED = "uninitialised"


class Garbage:
    def __init__(self) -> None:
        self._derived = {side: Taint() for side in SIDES}

    def holds(self, side: Side, value: Value) -> bool:
        return value.state != "initialised" or value in self._derived[side]

    def is_read_by(self, side: Side, op: Op) -> bool:
        """A scatter or a write to part of a tensor leaves garbage where it was, and reads none."""
        fills = op.written and traits.functional_name(op.name) in tables.SCATTERS
        return any(
            value in self._derived[side] if fills and name == "self" else self.holds(side, value)
            for (name, _), value in traits.read_inputs(op).items()
        )

    def spread(self, side: Side, op: Op) -> None:
        self._derived[side].add(op)
