"""Tensors that came from other ranks, whose past cannot be rerun from one rank's trace."""

import math
from collections.abc import Mapping

from opdiff._findings import Side
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.lineage import on_sides
from opdiff._judge.metrics import finite_norm, value_gap
from opdiff._judge.pairs import ValuePair, coarsest_unit
from opdiff._ops import traits
from opdiff._trace import Op, Value

_MOST_STEPS = 6  # of casts, copies and scaling between a collective and the use of its result
_SCALING = ("aten.div", "aten.mul")


def _way_from_collective(flow: Dataflow, value: Value) -> list[Op]:
    """The collective comes last. Empty if the value has another origin."""
    way: list[Op] = []
    while len(way) <= _MOST_STEPS and (op := flow.writer(value)):
        way.append(op)
        if op.kind == "collective":
            return way
        sources = list(traits.read_inputs(op).values())
        is_passed_on = traits.role(op) == "move" or traits.functional_name(op.name) in _SCALING
        if not is_passed_on or len(sources) != 1:
            break
        value = sources[0]
    return []


def arrived_alike(flows: Mapping[Side, Dataflow], values: ValuePair, drift: float) -> bool:
    """Whether both came out of collectives, and are as close as the rest of the runs.

    A gradient may be nothing but noise, so it is measured against all that came with it.
    """
    ways = [_way_from_collective(flows[side], value) for side, value in on_sides(values)]
    if not all(ways) or values[0].shape != values[1].shape:
        return False
    allowed = min(16 * drift + 64 * coarsest_unit(*ways[0], *ways[1]), 0.3)
    if (gap := value_gap(*values)) <= allowed:
        return True
    whole = next(iter(ways[1][-1].output_values), None)
    if whole is None or whole.skipped or not whole.numel:
        return False
    typical = finite_norm(whole) * math.sqrt(values[1].numel / whole.numel)
    return gap * max(map(finite_norm, values)) <= allowed * typical
