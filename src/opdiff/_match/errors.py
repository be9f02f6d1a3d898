"""How far each value is from its counterpart: measured after a pair, predicted elsewhere."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from opdiff._evidence.bounds import expected_error, rounding_of
from opdiff._evidence.distances import rms_of
from opdiff._findings import SIDES, Side
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part, parts_of
from opdiff._graph.versions import NumberPairs
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op, Value
from opdiff._trace.schema import Table

# Predictions compound, and a long stretch of unpaired ops would end up excusing anything.
_MOST_GROWTH = 64


class _Error(NamedTuple):
    """`seed` is the largest measured error or rounding that `relative` was predicted from."""

    relative: float
    seed: float


class Errors:
    def __init__(self, graphs: Mapping[Side, Graph]) -> None:
        self._graphs = graphs
        self._known = {side: NumberPairs() for side in SIDES}

    def knows(self, side: Side, value: Value) -> bool:
        return self._known[side].get(value.version) is not None

    def of(self, side: Side, value: Value) -> float:
        return self._get(side, value).relative

    def measured(self, side: Side, op: Op, value: Value, relative: float) -> None:
        self._set(side, op, value, _Error(relative, relative))

    def measured_lone(self, storages: Table, writers: Table, relative: Table) -> None:
        """The only outputs of many of the candidate's ops."""
        self._known["candidate"].set_lone(storages, writers, relative)

    def of_lone(self, writers: Table) -> Table:
        """Of such outputs, or zero where they were identical."""
        return self._known["candidate"].firsts_of_lone(writers)

    def predict(self, side: Side, op: Op, *, grows: bool = True) -> None:
        """For an op whose outputs have nothing to be measured against."""
        for part in parts_of(op):
            errors = [self._get(side, value) for value in part.inputs]
            seed = max((error.seed for error in errors), default=0.0)
            for position, value in zip(part.outputs, part.output_values, strict=True):
                if not (is_inexact(value.dtype) and value.numel):
                    flips = seed == math.inf or any(
                        self.of(side, v) for v in part.inputs if not is_inexact(v.dtype)
                    )
                    self._set(side, op, value, _Error(float(flips), 0.0))
                    continue
                rounding = rounding_of(self._graphs[side].trace, part, position)
                relative = max(rounding, 0.0, *(error.relative for error in errors))
                if grows:
                    relative = self._grown(side, part, position, rounding)
                self._set(side, op, value, _Error(relative, max(seed, rounding)))

    def _grown(self, side: Side, part: Part, position: int, rounding: float) -> float:
        def capped(value: Value) -> float:
            error = self._get(side, value)
            if not is_inexact(value.dtype) or error.relative == math.inf:
                return error.relative
            return min(error.relative, _MOST_GROWTH * error.seed)

        trace = self._graphs[side].trace
        size = rms_of(trace, part.op.output_values[position])
        return expected_error(trace, part, position, capped, rounding, size)

    def _get(self, side: Side, value: Value) -> _Error:
        """Outside data may be a rounding apart, from being cast or made on another machine."""
        return _Error(*self._known[side].get(value.version) or [unit(value.dtype)] * 2)

    def _set(self, side: Side, op: Op, value: Value, error: _Error) -> None:
        """What else lies in the storage keeps its error."""
        known = self._known[side]
        kept = [known.get(value.version)]
        if not value.fills_storage:
            earlier = (op.input_values[at] for at in op.written)
            kept += (known.get(v.version) for v in earlier if v.storage == value.storage)
        known.set(value.version, max(each for each in (error, *kept) if each))
