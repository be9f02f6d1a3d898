"""Without twins, as on sketches: links values that are as close as rounding explains."""

import functools
import math
from array import array
from collections.abc import Hashable, Sequence

import numpy as np

from opdiff._evidence.bounds import kind_of, margin
from opdiff._evidence.distances import Distance, distance
from opdiff._evidence.rounding import working_unit
from opdiff._findings import Side
from opdiff._graph.versions import Inputs, inputs_of, on_sides
from opdiff._match.errors import Errors
from opdiff._match.jumps import Excess
from opdiff._match.links import Links
from opdiff._match.pairs import Pair, ValuePair
from opdiff._ops import sensitivity, traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._thresholds import (
    AMPLIFICATION,
    FALL,
    FALL_IN_A_SUM,
    NOTICEABLE,
    RELATED,
    RUINED,
    SAME_PROGRAM,
)
from opdiff._trace import Op, Value
from opdiff._trace.model import GRAPH_OUTPUTS
from opdiff._trace.schema import NONE


class Estimator:
    """Attributes:
    errors: how far each value is from its counterpart, measured or predicted.
    bounds: for the candidate's ops that were not replayed, the gap that each was allowed.
    nearness: for each such line, the op that came nearest to its bound, and how near.
    """

    def __init__(self, links: Links) -> None:
        self.errors = Errors(links.graphs)
        self.bounds = array("d")
        self.nearness: dict[Hashable, tuple[float, Side, int]] = {}
        self._links = links
        counts = {side: len(graph.trace) for side, graph in links.graphs.items()}
        # How far apart the sides were at the last open pair that led to each op.
        self._levels = {side: np.zeros(count) for side, count in counts.items()}
        self._vouched = {side: np.zeros(count, bool) for side, count in counts.items()}

    def note_unpaired(self, side: Side, op: Op) -> None:
        self._levels[side][op.index] = self._level(inputs_of((side, op)))
        if op.name == GRAPH_OUTPUTS:
            self._pass_through(side, op)
        else:
            self.errors.predict(side, op)
        if traits.role(op) == "compute" and any(v.is_sketched for v in op.output_values):
            self._note_nearness(side, op, 0.2)

    def note_open(self, pair: Pair) -> None:
        """A rewrite whose gap is only float32's rounding has no difference to undo."""
        rounding = max((unit(value.dtype) for _, value in pair.outputs), default=0.0)
        is_fair = rounding <= SAME_PROGRAM and pair.gap <= margin(rounding) * rounding
        is_fair &= not self._links.marks["candidate"][pair.candidate.index]
        level = pair.gap if pair.gap and not is_fair else self._level(inputs_of(*pair.sides))
        for side, op in pair.sides:
            self._levels[side][op.index] = level
            self.errors.predict(side, op, grows=False)

    def note_linked(self, pair: Pair) -> None:
        """Later ops are judged from the distance that its outputs have."""
        apart = {values[1].serial: found.relative for values, found in pair.distances}
        for values in pair.all_outputs:
            error = apart.get(values[1].serial, 0.0 if values in pair.outputs else math.inf)
            if parts := [each for each in pair.parts if each[1].storage == values[1].storage]:
                error = max(apart.get(part.serial, 0.0) for _, part in parts)
            if error and not is_inexact(values[1].dtype):
                error = 1.0
            for (side, op), value in zip(pair.sides, values, strict=True):
                self.errors.measured(side, op, value, error)
        self._vouch(inputs_of(*pair.sides))

    def note_bound(self, pair: Pair, excess: Excess) -> None:
        if is_inexact(excess.values[1].dtype) and excess.allowed < math.inf:
            self.bounds.append(excess.allowed)
        self._note_nearness("candidate", pair.candidate, excess.score)

    def rejoin(self, values: ValuePair, factors: Sequence[float] = (1.0,)) -> bool:
        """Whether two values that came by other ways are as close as their rounding explains."""
        apart = distance(*values, factors) if values[0].shape == values[1].shape else None
        if is_joined := apart is not None and self.explains(values, apart):
            self._vouch(on_sides(values))
        return is_joined

    def rejoins(self, pair: Pair, found: list[Excess]) -> bool:
        """The same for a pair's outputs."""
        if pair.other_shape or pair.skipped or not found:
            return pair.is_identical
        is_sum = kind_of(pair.candidate) in sensitivity.ADDITIVE
        level = self._level(inputs_of(*pair.sides)) or math.inf
        has_fallen = pair.gap < min(level / (FALL_IN_A_SUM if is_sum else FALL), RUINED)
        self._note_nearness("candidate", pair.candidate, found[0].score)
        return has_fallen and found[0].score <= 1

    def is_shared(self, side: Side, value: Value) -> bool:
        at = value.writer
        return at is None or bool(self._links.linked[side][at] or self._vouched[side][at])

    def explains(self, values: ValuePair, apart: Distance) -> bool:
        if apart.is_identical or (apart.statistic and not apart.relative):
            return True
        rounding = max(unit(value.dtype) for value in values)
        expected = max(self.errors.of(side, value) for side, value in on_sides(values))
        allowed = margin(rounding) * max(expected, rounding)
        if self._links.graphs["candidate"].has_gaps:
            allowed = AMPLIFICATION * (expected + working_unit(values[1].dtype))
        level = self._level(on_sides(values)) or math.inf
        floor = apart.floor * is_inexact(values[0].dtype)
        bound = min(allowed + floor, level / FALL, RELATED)
        if is_explained := bool(allowed) and apart.relative <= bound:
            self.bounds.append(bound)
        return is_explained

    def is_excused_blindly(self, values: ValuePair, gap: float) -> bool:
        """Whether float32 values are far apart, and only an op without a bound accounts for it."""
        is_far = gap > NOTICEABLE and all(0 < unit(v.dtype) <= SAME_PROGRAM for v in values)
        return is_far and any(self.errors.of(*each) == math.inf for each in on_sides(values))

    def _level(self, inputs: Inputs) -> float:
        levels = (self._levels[s][v.writer] for s, v in inputs if v.writer is not None)
        return float(max(levels, default=0.0))

    def _vouch(self, inputs: Inputs) -> None:
        """What led to these values has been compared through them."""
        for side, value in inputs:
            if not self.is_shared(side, value):
                is_new = functools.partial(self._is_new, side)
                self._vouched[side][self._links.graphs[side].upstream([value], is_new)] = True

    def _is_new(self, side: Side, value: Value) -> bool:
        is_unpaired = self._links.partners[side][value.writer] == NONE
        return bool(is_unpaired) and not self.is_shared(side, value)

    def _pass_through(self, side: Side, outputs: Op) -> None:
        """A compiled graph's outputs descend from their eager twins."""
        for twin, value in zip(outputs.input_values, outputs.output_values, strict=False):
            if value.writer == outputs.index:
                apart = distance(twin, value)
                error = math.hypot(self.errors.of(side, twin), apart.relative if apart else 0.0)
                self.errors.measured(side, outputs, value, error)

    def _note_nearness(self, side: Side, op: Op, score: float) -> None:
        line = side, op.name, op.site[-4:], op.phase
        if line not in self.nearness or score > self.nearness[line][0]:
            self.nearness[line] = score, side, op.index
