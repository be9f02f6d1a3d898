"""Pairs ops by their values, where call sites and order leave the choice open."""

import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from opdiff._evidence.likeness import Samples, distances
from opdiff._match.align.sequences import Match
from opdiff._ops import traits
from opdiff._trace import Op, Trace, Value

_ALIKE = 0.15  # relative distance; bfloat16 drifts less, and unrelated tensors are near 1


_LARGEST_GROUP = 1500


def best_assignment(cost: Samples) -> list[Match]:
    """The cheapest one-to-one matches, leaving out those of infinite cost."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    rows, columns = linear_sum_assignment(np.fmin(cost, 1e3))
    return [
        (r, c)
        for r, c in zip(rows.tolist(), columns.tolist(), strict=True)
        if cost[r, c] < math.inf
    ]


def _signature(op: Op) -> Hashable:
    sizes = tuple((place, value.numel) for place, value in traits.read_inputs(op).items())
    output = op.output_values[0].numel
    return op.phase, traits.canonical_name(op), tuple(sorted(sizes)), output


def _is_outside_data(trace: Trace, value: Value) -> bool:
    while value.writer is not None and traits.role(writer := trace[value.writer]) == "move":
        if not (sources := traits.read_inputs(writer)):
            return False
        value = next(iter(sources.values()))
    return value.writer is None


def unlikeness(traces: tuple[Trace, Trace], left: list[Op], right: list[Op]) -> Samples:
    """For ops of one signature: small where two do the same to the same data, else infinite.

    Weights may disagree if the computed inputs do not, so that wrong weights still get paired.
    """
    outputs = distances(*([op.output_values[0] for op in ops] for ops in (left, right)))
    total = outputs.copy()
    some_alike = np.zeros_like(outputs, bool)
    all_explained = np.ones_like(outputs, bool)
    places = traits.read_inputs(left[0])
    for place in places:
        values = [[traits.read_inputs(op)[place] for op in ops] for ops in (left, right)]
        outside = [
            [_is_outside_data(trace, value) for value in side]
            for trace, side in zip(traces, values, strict=True)
        ]
        apart = distances(*values)
        total += np.nan_to_num(apart)
        some_alike |= apart < _ALIKE
        all_explained &= ~(apart >= _ALIKE) | np.logical_and.outer(*outside)
    numbers: dict[str, int] = {}
    arguments = (
        [numbers.setdefault(repr(traits.scalar_arguments(op)), len(numbers)) for op in ops]
        for ops in (left, right)
    )
    same_call = np.equal.outer(*arguments)
    alike = all_explained & ((outputs < _ALIKE) | (same_call & some_alike))
    return np.where(alike, total + 0.05 * ~same_call, math.inf)


def match_by_value(traces: tuple[Trace, Trace], left: list[Op], right: list[Op]) -> list[Match]:
    """Positions in `left` and `right`. The matches may cross."""
    groups: defaultdict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    by_step = traces[0].steps == traces[1].steps
    for side, ops in enumerate((left, right)):
        for position, op in enumerate(ops):
            groups[_signature(op), by_step and op.step][side].append(position)
    matches = []
    for rows, columns in groups.values():
        if not (0 < len(rows) <= _LARGEST_GROUP and 0 < len(columns) <= _LARGEST_GROUP):
            continue
        cost = unlikeness(traces, [left[r] for r in rows], [right[c] for c in columns])
        # Among equals, such as constants, keep the order.
        order = np.subtract.outer(np.linspace(0, 1, len(rows)), np.linspace(0, 1, len(columns)))
        matches += [(rows[r], columns[c]) for r, c in best_assignment(cost + 1e-4 * order**2)]
    return matches
