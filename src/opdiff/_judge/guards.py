"""Tells code that only catches an overflow, as T5's float16 clamp does, from a rewrite.

Such code runs on one side only and changes the result, but the op that overflowed is the cause.
"""

from collections.abc import Sequence

import torch

from opdiff._findings import SIDES, Finding
from opdiff._judge import symptoms
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.metrics import is_all_finite
from opdiff._judge.pairs import ValuePair
from opdiff._judge.regions import Anchors, Region, StandIn, entering, examine
from opdiff._trace import Op, Value

_FURTHEST_BACK = 64  # ops that an infinity is followed through


def _limit(value: Value) -> float:
    return torch.finfo(value.dtype).max


def out_of_range(anchors: Anchors, region: Region, exits: Sequence[ValuePair]) -> list[ValuePair]:
    """What enters the region too large for one side's dtype, if that alone makes it disagree."""
    stand_ins = []
    for values in entering(anchors, region, [candidate for _, candidate in exits]):
        if all(v.dtype.is_floating_point and v.numel and not v.skipped for v in values):
            narrow, wide = sorted(values, key=_limit)
            if _limit(narrow) < _limit(wide):
                tensor, half = wide.peek().double(), _limit(narrow) / 2
                if (tensor.isfinite() & (tensor.abs() > _limit(narrow))).any():
                    stand_ins.append(StandIn(values, tensor.clamp(-half, half)))
    is_the_reason = stand_ins and examine(anchors, exits, stand_ins).agrees
    return [each.values for each in stand_ins] if is_the_reason else []


def overflow_behind(anchors: Anchors, too_large: list[ValuePair], guard: Op) -> Finding | None:
    for values in too_large:
        side, value = min(zip(SIDES, values, strict=True), key=lambda each: _limit(each[1]))
        if found := _first_overflow(anchors.flows[side], value, guard):
            return found
    return None


def _first_overflow(flow: Dataflow, value: Value, guard: Op) -> Finding | None:
    pending, found = [value], []
    for _ in range(_FURTHEST_BACK):
        if not pending:
            break
        for part in flow.writing_parts(pending.pop()):
            if overflow := symptoms.caught_overflow(flow.side, part, guard):
                found.append(overflow)
            pending += (v for v in part.inputs if not (v.skipped or is_all_finite(v)))
    return min(found, key=lambda finding: finding.index, default=None)
