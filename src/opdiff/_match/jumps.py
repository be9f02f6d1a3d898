"""Of an op that cannot be replayed on both sides: are its outputs too far apart for its inputs?"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from opdiff._check.replay import CannotReplay, replay
from opdiff._evidence.blind import blind_bound, kink_allowance, magnification
from opdiff._evidence.bounds import expected_error, kind_of, margin, rounding_of
from opdiff._evidence.distances import Distance, rms_of
from opdiff._evidence.metrics import gap, is_mask
from opdiff._findings import SIDES, Side
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part, parts_of
from opdiff._match.pairs import Pair, ValuePair
from opdiff._ops import traits
from opdiff._ops.choices import CHOICES
from opdiff._ops.numbers import as_float64, is_inexact, unit
from opdiff._thresholds import UNRELATED
from opdiff._trace import Op, Value

InputErrors = Mapping[tuple[Side, int], float]  # by the value's serial


class Excess(NamedTuple):
    """One output's distance, and the most that its op's inputs and rounding explain."""

    values: ValuePair
    apart: Distance
    allowed: float
    inherited: float = 0.0

    @property
    def score(self) -> float:
        if self.allowed == math.inf:
            return 0.0
        return self.apart.relative / self.allowed if self.allowed else math.inf


def _part_with(op: Op, output: Value) -> tuple[Part, int]:
    position = traits.output_position(op, output)
    return next(part for part in parts_of(op) if position in part.outputs), position


def excesses(
    graphs: Mapping[Side, Graph], pair: Pair, errors: InputErrors, drift: float, is_known: bool
) -> list[Excess]:
    """For each output that differs, the worst first.

    `drift` stands in for inputs that cannot be seen. An op `is_known` if it could be replayed,
    had its tensors been stored.
    """
    inherited = max(errors.values(), default=0.0)
    if _hides_inputs(graphs["candidate"], pair):
        inherited = max(inherited, drift)
    found = []
    for values, apart in pair.distances:
        if is_known:
            allowed = _expected(graphs, pair, values, apart, errors)
        else:
            allowed = _blind(graphs["candidate"], pair, values[1], inherited, drift)
        floor = apart.floor * is_inexact(values[0].dtype)
        found.append(Excess(values, apart, allowed + floor, inherited))
    return sorted(found, key=lambda excess: -excess.score)


def _hides_inputs(graph: Graph, pair: Pair) -> bool:
    """Whether more noise can enter the op than its recorded inputs show."""
    op, inputs = pair.candidate, [value for values in pair.inputs for value in values]
    is_part = op.phase != "forward" or op.name.startswith("Module.") or not inputs
    is_unseen = any(value.skipped and not value.is_sketched for value in inputs)
    return op.kind != "op" or is_unseen or (graph.has_gaps and is_part)


def _blind(graph: Graph, pair: Pair, output: Value, inherited: float, drift: float) -> float:
    if not is_inexact(output.dtype):
        return math.inf if inherited else 0.0
    op, allowed = pair.candidate, blind_bound(pair.ops, inherited, graph.has_gaps)
    if not graph.has_gaps:
        return allowed
    allowed = allowed * magnification(graph.trace, op, output) + kink_allowance(op, drift)
    if op.phase == "backward":  # gradients count as one vector, since some are only noise
        lengths = {v: rms_of(graph.trace, v) * math.sqrt(v.numel) for _, v in pair.outputs}
        allowed *= math.hypot(*lengths.values()) / lengths[output] if lengths[output] else math.inf
    return allowed


def _expected(
    graphs: Mapping[Side, Graph],
    pair: Pair,
    values: ValuePair,
    apart: Distance,
    errors: InputErrors,
) -> float:
    parts = [_part_with(op, value) for op, value in zip(pair.ops, values, strict=True)]
    rounding = max(rounding_of(graphs[s].trace, *p) for s, p in zip(SIDES, parts, strict=True))
    # The narrower side, which rounds more. Else a sketched one, whose sizes cost nothing.
    at = max((0, 1), key=lambda at: (unit(values[at].dtype), values[at].is_sketched))
    side, trace = SIDES[at], graphs[SIDES[at]].trace
    size = rms_of(trace, values[at]) or apart.rms
    expected = expected_error(trace, *parts[at], lambda v: errors[side, v.serial], rounding, size)
    return margin(rounding) * expected


def is_excused(
    graphs: Mapping[Side, Graph],
    pair: Pair,
    excess: Excess,
    errors: InputErrors,
    right: Side | None,
) -> bool:
    """`right` is a side whose op agrees with float64."""
    if right is None:
        return False
    op = pair.ops[SIDES.index(right)]
    if not is_inexact(excess.values[0].dtype) and (kind_of(op) in CHOICES or excess.inherited):
        return True
    return _is_amplified(graphs[right], op, excess, errors)


def _is_amplified(graph: Graph, op: Op, excess: Excess, errors: InputErrors) -> bool:
    """Whether noise the size of the inputs' errors moves the output as far, on the stored side."""
    part, position = _part_with(op, excess.values[SIDES.index(graph.side)])
    rounding = max(
        rounding_of(graph.trace, part, position), *(unit(value.dtype) for value in excess.values)
    )
    random = np.random.default_rng(0)

    def shaken(value: Value) -> torch.Tensor:
        if not (is_inexact(value.dtype) and value.numel):
            return value.peek()
        exact, masks = as_float64(value.peek()), is_mask(value.peek())
        sizes = exact.abs().masked_fill(masks, 0).nan_to_num(0, 0)
        # Inherited error is spread over all elements, and rounding is in proportion to each.
        scale = errors[graph.side, value.serial] * sizes.square().mean().sqrt() + rounding * sizes
        return exact + torch.from_numpy(np.asarray(random.standard_normal(value.shape))) * scale

    try:
        exact, moved = replay(part)[position], replay(part, shaken)[position]
    except (CannotReplay, KeyError):
        return False
    if exact.shape != moved.shape or excess.apart.relative == math.inf:
        return False
    return excess.apart.relative <= margin(rounding) * gap(exact, moved) < math.inf


def is_another_draw(pair: Pair, is_past: bool) -> bool:
    """From one state, unrelated numbers mean another algorithm. A small change is a fault."""
    a, b = (op.output_values[0] for op in pair.ops)
    if is_past and (pair.chose_differently or UNRELATED < pair.gap < math.inf):
        return True
    is_alike = (a.device, a.strides, pair.reference.rng) == (
        b.device,
        b.strides,
        pair.candidate.rng,
    )
    may_differ = not is_alike or (is_inexact(a.dtype) and a.dtype != b.dtype)
    return may_differ and (is_past or pair.chose_differently or pair.gap > 0.1)
