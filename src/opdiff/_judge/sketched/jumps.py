"""An op whose outputs are further apart than its inputs explain."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from opdiff._devices.environment import saturation_key
from opdiff._findings import SIDES, Finding, Side
from opdiff._judge import explanations
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.estimates import Distance, described, rms_of
from opdiff._judge.kernels import Check
from opdiff._judge.metrics import gap, is_mask
from opdiff._judge.pairs import ValuePair
from opdiff._judge.replay import CannotReplay, Part, parts_of, replay
from opdiff._judge.sketched.bounds import expected_error, margin, rounding_of
from opdiff._judge.sketched.pairs import SketchedPair
from opdiff._judge.wording import number, other
from opdiff._ops.numbers import as_float64, dtype_name, is_inexact, unit
from opdiff._trace import Op, Trace, Value

InputErrors = Mapping[tuple[Side, int], float]  # by the value's serial
_UNRELATED = 0.5


class Excess(NamedTuple):
    """One output's distance, and the most that its op's inputs and rounding explain."""

    values: ValuePair
    apart: Distance
    allowed: float

    @property
    def score(self) -> float:
        if self.allowed == math.inf:
            return 0.0
        return self.apart.relative / self.allowed if self.allowed else math.inf


def _part_with(op: Op, output: Value) -> tuple[Part, int]:
    position = next(at for at, value in enumerate(op.output_values) if value is output)
    return next(part for part in parts_of(op) if position in part.outputs), position


def excesses(flows: dict[Side, Dataflow], pair: SketchedPair, errors: InputErrors) -> list[Excess]:
    """For each output that differs, the worst first."""
    found = []
    for values, apart in pair.distances:
        parts = [_part_with(op, value) for op, value in zip(pair.ops, values, strict=True)]
        rounding = max(rounding_of(flows[s].trace, *p) for s, p in zip(SIDES, parts, strict=True))
        side = _side_to_size(flows, values)
        error_of = functools.partial(_error_of, errors, side)
        trace, at = flows[side].trace, SIDES.index(side)
        size = rms_of(trace, values[at]) or apart.rms
        expected = expected_error(trace, *parts[at], error_of, rounding, size)
        floor = apart.floor * is_inexact(values[0].dtype)
        found.append(Excess(values, apart, margin(rounding) * expected + floor))
    return sorted(found, key=lambda excess: -excess.score)


def _error_of(errors: InputErrors, side: Side, value: Value) -> float:
    return errors[side, value.serial]


def _side_to_size(flows: dict[Side, Dataflow], values: ValuePair) -> Side:
    """The narrower side, which rounds more. Else a sketched one, whose sizes cost nothing."""
    ranks = [
        (unit(value.dtype), flows[side].trace.level == "sketch")
        for side, value in zip(SIDES, values, strict=True)
    ]
    return SIDES[ranks.index(max(ranks))]


def is_amplified(trace: Trace, check: Check, excess: Excess, errors: InputErrors) -> bool:
    """Whether noise the size of the inputs' errors moves the output as far, on the stored side."""
    part, position = _part_with(check.op, excess.values[SIDES.index(check.side)])
    rounding = max(
        rounding_of(trace, part, position), *(unit(value.dtype) for value in excess.values)
    )
    random = np.random.default_rng(0)

    def shaken(value: Value) -> torch.Tensor:
        if not (is_inexact(value.dtype) and value.numel):
            return value.peek()
        exact, masks = as_float64(value.peek()), is_mask(value.peek())
        sizes = exact.abs().masked_fill(masks, 0).nan_to_num(0, 0)
        # Inherited error is spread over all elements, and rounding is in proportion to each.
        scale = errors[check.side, value.serial] * sizes.square().mean().sqrt() + rounding * sizes
        return exact + torch.from_numpy(np.asarray(random.standard_normal(value.shape))) * scale

    try:
        exact, moved = replay(part)[position], replay(part, shaken)[position]
    except (CannotReplay, KeyError):
        return False
    if exact.shape != moved.shape or excess.apart.relative == math.inf:
        return False
    return excess.apart.relative <= margin(rounding) * gap(exact, moved) < math.inf


def jump_finding(
    flows: dict[Side, Dataflow],
    pair: SketchedPair,
    excess: Excess,
    inherited: float,
    right: Check | None,
) -> Finding:
    """`right` is the replay that cleared one side's kernel, if any did."""
    op, details = pair.candidate, {"estimate": excess.apart.to_dict()}
    if pair.reference.rng is not None or op.rng is not None:
        is_other_stream = pair.reference.rng != op.rng or excess.apart.relative > _UNRELATED
        if is_other_stream or len({(v.device, v.dtype, v.strides) for v in excess.values}) > 1:
            found = explanations.random("candidate", op, pair.reference)
            return dataclasses.replace(found, details=details)
    inputs = f"inputs about {number(inherited, 1)} apart" if inherited else "identical inputs"
    facts = f"The outputs {described(*excess.values, excess.apart)}, from {inputs}"
    facts += f", which explain at most {number(excess.allowed, 1)}." if excess.allowed else "."
    if finding := overflow(flows, pair, excess, facts):
        return finding
    # A golden test replays in the very process whose kernel may have changed.
    is_golden = flows["reference"].trace.golden is not None
    if right and pair.reference.name == op.name and not (inherited or is_golden):
        side = other(right.side)
        message = (
            f"The {side}'s kernel is wrong. {facts} The {right.side}'s result is right: it agrees "
            "with float64."
        )
        return Finding.at(pair.ops[SIDES.index(side)], side, "kernel", message, details=details)
    if right:
        why = (
            f"The {right.side}'s op agrees with float64 from its own inputs. So it is only "
            "different, not wrong, unless this CPU's float64 kernel has the same fault."
        )
    elif op.kind == "opaque":
        why = "Code outside the dispatcher, such as numpy or a Triton kernel, wrote this buffer."
    else:
        why = "The op cannot be replayed from what was recorded, so which side is wrong is unknown."
    return Finding.at(op, "candidate", "tolerance", f"{facts} {why}", details=details)


def overflow(
    flows: dict[Side, Dataflow], pair: SketchedPair, excess: Excess, facts: str
) -> Finding | None:
    """Where only the side with the narrower dtype has infinities, or one side's saturate."""
    if not all(is_inexact(value.dtype) for value in excess.values):
        return None
    details = {"how": "overflow", "estimate": excess.apart.to_dict()}
    limits = [torch.finfo(value.dtype).max for value in excess.values]
    narrow = limits.index(min(limits))
    sketches = [value.sketch() for value in excess.values]
    counts = [sketch.specials.infinities if sketch else 0 for sketch in sketches]
    for side, op, value in zip(SIDES, pair.ops, excess.values, strict=True):
        key = saturation_key(value.device.partition(":")[0])
        if flows[side].trace.environment.get(key) is True and excess.apart.relative == math.inf:
            message = f"The result overflows, and on {value.device} that saturates. {facts}"
            return Finding.at(op, side, "precision", message, details=details)
    if limits[0] == limits[1] or counts[narrow] <= counts[1 - narrow]:
        return None
    wide = excess.values[1 - narrow]
    if rms_of(flows[SIDES[1 - narrow]].trace, wide) * math.sqrt(wide.numel) < limits[narrow] / 4:
        return None
    message = f"The result overflows {dtype_name(excess.values[narrow].dtype)}. {facts}"
    return Finding.at(pair.ops[narrow], SIDES[narrow], "precision", message, details=details)
