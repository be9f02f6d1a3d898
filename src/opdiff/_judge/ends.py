"""Tensors that no later op uses. In a script without modules, they are the only results."""

import functools
import math
from collections import Counter, defaultdict

from opdiff._align.likeness import distances
from opdiff._findings import SIDES, Side
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.departures import Departures
from opdiff._judge.lineage import on_sides
from opdiff._judge.metrics import finite_norm, gap, value_gap
from opdiff._judge.pairs import Pair, ValuePair
from opdiff._judge.regions import collect, examine
from opdiff._judge.results import ResultPair
from opdiff._judge.wording import other
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64, unit
from opdiff._trace import Op, Value, Version


def _gap_in_any_order(left: Value, right: Value) -> float:
    """For tensors that hold the same numbers in another layout, such as a transposed weight."""
    a, b = (as_float64(value.peek()).flatten() for value in (left, right))
    return math.inf if a.is_complex() or b.is_complex() else gap(a.sort().values, b.sort().values)


class Ends:
    """A stretch is the unpaired ops between two pairs."""

    def __init__(self, flows: dict[Side, Dataflow], departures: Departures) -> None:
        self._flows, self._departures = flows, departures
        self._stretch = 0
        self._unpaired: list[tuple[int, Side, int]] = []
        self._paired: list[ValuePair] = []
        self._size = functools.cache(finite_norm)

    def add_unpaired(self, side: Side, op: Op) -> None:
        self._unpaired.append((self._stretch, side, op.index))

    def add_pair(self, pair: Pair) -> None:
        if self._departures.anchors.holds("candidate", pair.candidate):
            ends = {value.serial for value in self._ends_of("candidate", pair.candidate.index)}
            self._paired += (values for values in pair.outputs if values[1].serial in ends)

    def next_stretch(self) -> None:
        self._stretch += 1

    def judge(self, named: list[ResultPair]) -> list[ResultPair]:
        """What one side alone adds, such as logging, is no fault. Two that do not fit are one."""
        known = {(side, v.version) for result in named for side, v in on_sides(result.values)}
        for ends in self._by_stretch(known):
            lost = {side: [v for v in ends[side] if not self._has_twin(side, v)] for side in SIDES}
            if all(lost.values()):
                candidate = lost["candidate"][0]
                reference = max(
                    lost["reference"],
                    key=lambda v: (v.label == candidate.label, v.shape == candidate.shape),
                )
                # Weights that are laid out differently leave different optimizer state.
                is_state = (
                    self._flows["candidate"].trace[candidate.writer or 0].phase == "optimizer"
                )
                if reference.shape == candidate.shape or not is_state:
                    self._departures.judge_exit((reference, candidate), "last tensor")
        unnamed = (
            values for values in self._paired if ("candidate", values[1].version) not in known
        )
        return [self._as_result(values) for values in unnamed]

    def _as_result(self, values: ValuePair) -> ResultPair:
        op = self._flows["candidate"].writer(values[1])
        assert op is not None
        name = values[1].label or f"result of {op.name} at {op.source}"
        return ResultPair(name, "end", op.step, values)

    def _ends_of(self, side: Side, index: int) -> list[Value]:
        flow = self._flows[side]
        firsts = (p.output_values[0] for p in flow.parts(index) if p.outputs and flow.is_end(p))
        return [value for value in firsts if value.numel and not value.skipped]

    def _by_stretch(self, known: set[tuple[Side, Version]]) -> list[dict[Side, list[Value]]]:
        sides = Counter(stretch for stretch, _ in {entry[:2] for entry in self._unpaired})
        ends: defaultdict[int, dict[Side, list[Value]]] = defaultdict(
            lambda: {s: [] for s in SIDES}
        )
        for stretch, side, index in self._unpaired:
            if sides[stretch] == 2:
                found = self._ends_of(side, index)
                ends[stretch][side] += (v for v in found if (side, v.version) not in known)
        return [found for found in ends.values() if all(found.values())]

    def _has_twin(self, side: Side, value: Value) -> bool:
        for twin in self._likeliest_twins(side, value):
            exits = (value, twin) if side == "reference" else (twin, value)
            if self._are_twins(exits):
                if side == "candidate" and twin.shape == value.shape and value_gap(*exits) > 0:
                    self._paired.append(exits)
                return True
        return False

    def _are_twins(self, exits: ValuePair) -> bool:
        departures = self._departures
        rounding, apart = max(unit(value.dtype) for value in exits), value_gap(*exits)
        if apart <= 2 * rounding:
            departures.clear(collect(departures.anchors, [exits]))
            return True
        region = examine(departures.anchors, [exits])
        if region.agrees:
            departures.clear(region)
            return True
        if region.agrees is None and not region.is_too_long:
            return apart <= min(64 * rounding + 16 * departures.drift, 0.3)
        noise = min(8 * rounding + 4 * departures.drift, 0.02)
        return region.is_too_long or (apart > 0.5 and _gap_in_any_order(*exits) <= noise)

    def _likeliest_twins(self, side: Side, value: Value) -> list[Value]:
        """The other side's unpaired outputs that could be the same tensor."""
        step = self._flows[side].trace[value.writer or 0].step
        rivals = self._outputs.get((other(side), value.numel, self._same_steps and step), [])
        if value.label and (same_name := [rival for rival in rivals if rival.label == value.label]):
            return same_name[-1:]
        if len(rivals) > 3:
            nearest = distances([value], rivals)[0].argsort()[:2]
            similar_size = min(rivals, key=lambda rival: abs(self._size(rival) - self._size(value)))
            return [*(rivals[at] for at in nearest), similar_size]
        return sorted(rivals, key=lambda rival: value_gap(rival, value))

    @functools.cached_property
    def _same_steps(self) -> bool:
        return len({flow.trace.steps for flow in self._flows.values()}) == 1

    @functools.cached_property
    def _outputs(self) -> dict[tuple[Side, int, int], list[Value]]:
        outputs = defaultdict(list)
        for _, side, index in self._unpaired:
            op = self._flows[side].trace[index]
            for position in traits.result_outputs(op):
                if not (value := op.output_values[position]).skipped:
                    outputs[side, value.numel, int(self._same_steps and op.step)].append(value)
        return outputs
