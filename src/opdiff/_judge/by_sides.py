"""Judges an op that cannot be replayed, by whether its outputs differ more than its inputs do."""

import dataclasses
import math

from opdiff._findings import Finding
from opdiff._judge import explanations
from opdiff._judge.budget import working_unit
from opdiff._judge.metrics import Tolerance, value_gap
from opdiff._judge.pairs import Pair, coarsest_unit
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact

_AMPLIFICATION = 16


def judge_by_sides(pair: Pair, obstacle: str, inherits: bool, drift: float) -> Finding | None:
    """`drift` stands in for the difference between inputs that cannot be seen."""
    reference, candidate = pair.ops
    drew = reference.rng is not None or candidate.rng is not None
    registration = traits.registration(candidate)
    if (tolerance := Tolerance(registration.rtol, registration.atol)).is_given and not drew:
        return (
            None if inherits else _past_registered(dataclasses.replace(pair, tolerance=tolerance))
        )
    visible = [values for values in pair.inputs if not any(value.skipped for value in values)]
    inherited = max((value_gap(*values) for values in visible), default=0.0)
    if candidate.kind != "op" or len(visible) < len(pair.inputs):
        inherited = max(inherited, drift)
    rounding = max(working_unit(value.dtype) for values in pair.all_outputs for value in values)
    allowed = _AMPLIFICATION * inherited + 4 * max(rounding, coarsest_unit(*pair.ops))
    is_past = not inherits and (pair.gap > allowed or (pair.chose_differently and not inherited))
    if drew:
        is_apart = pair.chose_differently or pair.gap > min(allowed, 0.1)
        # From one state, unrelated numbers mean another algorithm. A small change is a fault.
        is_unrelated = is_past and (pair.chose_differently or 0.5 < pair.gap < math.inf)
        if is_unrelated or (is_apart and _may_draw_differently(pair)):
            return explanations.random("candidate", candidate, reference, pair.metrics)
    return explanations.unexplained(pair, obstacle, inherited) if is_past else None


def _past_registered(pair: Pair) -> Finding | None:
    if not (pair.metrics and pair.metrics.share_off):
        return None
    limits = pair.tolerance.resolved(*(value.dtype for value in pair.outputs[0]))
    return explanations.past_tolerance(pair.candidate, pair.metrics, limits)


def _may_draw_differently(pair: Pair) -> bool:
    a, b = (op.output_values[0] for op in pair.ops)
    same_kind = (a.device, a.strides) == (b.device, b.strides)
    draws_floats = is_inexact(a.dtype) and a.dtype != b.dtype
    return pair.reference.rng != pair.candidate.rng or not same_kind or draws_floats
