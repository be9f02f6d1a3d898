"""Outputs that are further apart than their inputs explain, where replay cannot say why."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from opdiff._blame import explanations
from opdiff._check.kernels import Checks
from opdiff._devices.environment import saturation_key
from opdiff._evidence.distances import described, estimate_details, rms_of
from opdiff._evidence.metrics import Tolerance, is_all_finite
from opdiff._findings import SIDES, Finding, Side
from opdiff._findings.wording import number, other
from opdiff._graph.graph import Graph
from opdiff._match.jumps import Excess
from opdiff._match.pairs import Pair
from opdiff._ops import traits
from opdiff._ops.numbers import dtype_name, is_inexact
from opdiff._trace import Op
from opdiff._trace.schema import CHANGED_OUTSIDE, OPAQUE_WRITE


def jump(
    graphs: Mapping[Side, Graph], checks: Mapping[Side, Checks], pair: Pair, excess: Excess
) -> Finding:
    op, registered = pair.candidate, traits.registration(pair.candidate)
    if (tolerance := Tolerance(registered.rtol, registered.atol)).is_given and not pair.draws:
        return explanations.outside_tolerance(op, excess.values, excess.apart, tolerance)
    if found := changed_outside(pair):
        return found
    inputs = (
        f"inputs about {number(excess.inherited, 1)} apart"
        if excess.inherited
        else "identical inputs"
    )
    facts = f"The outputs {described(*excess.values, excess.apart)}, from {inputs}"
    facts += f", which explain at most {number(excess.allowed, 1)}." if excess.allowed else "."
    extras: dict[str, Any] = {"metrics": pair.metrics, "details": estimate_details(excess.apart)}
    if graphs["candidate"].has_gaps:
        extras["details"] = {"dumped": "tensors"} | extras["details"]
    replayed = [side for side, own in reversed(pair.sides) if checks[side].is_replayed(own.index)]
    sound = [s for s in replayed if not checks[s].is_wrong(pair.ops[SIDES.index(s)].index)]
    if len(sound) == 2 and pair.gap == math.inf:
        return _out_of_range(pair, excess, facts)
    right = next(iter(sound), None)
    # A golden test replays in the very process whose kernel may have changed.
    is_golden = graphs["reference"].trace.golden is not None
    if right and pair.reference.name == op.name and not (excess.inherited or is_golden):
        side = other(right)
        message = (
            f"The {side}'s kernel is wrong. {facts} The {right}'s result is right: it agrees "
            "with float64."
        )
        return Finding.at(pair.ops[SIDES.index(side)], side, "kernel", message, **extras)
    if right:
        why = (
            f"The {right}'s op agrees with float64 from its own inputs. So it is only "
            "different, not wrong, unless this CPU's float64 kernel has the same fault."
        )
    elif op.kind == "opaque":
        why = (
            "Code outside the dispatcher, such as numpy or a Triton kernel, wrote this buffer, so "
            "which side is wrong is unknown."
        )
    else:
        obstacle = checks["candidate"].obstacle(op.index) or "both sides are far from float64"
        why = f"The op cannot be replayed ({obstacle}), so which side is wrong is unknown."
    if excess.apart.statistic:
        why += " If an earlier op only reordered elements, this is where that first shows."
    return Finding.at(op, "candidate", "tolerance", f"{facts} {why}", **extras)


def _out_of_range(pair: Pair, excess: Excess, facts: str) -> Finding:
    side, op = pair.sides[int(is_all_finite(excess.values[0]))]
    message = (
        f"Both kernels are right, but the {side}'s result is not finite. {facts} An operand may "
        "have underflowed to zero."
    )
    details = {"how": "overflow"}
    return Finding.at(op, side, "precision", message, metrics=pair.metrics, details=details)


def unseen_write(pair: Pair, side: Side, write: Op) -> Finding:
    """The op that read the tensor is where the sides part, but it is innocent."""
    message = (
        f"On the {side}, code outside the dispatcher filled this tensor, and results differ once "
        f"{pair.candidate.name} reads it. On the other side its bytes did not change: they were "
        "not written, or were the same before."
    )
    details = {"read_by": pair.candidate.name}
    return Finding.at(write, side, "tolerance", message, metrics=pair.metrics, details=details)


def changed_outside(pair: Pair) -> Finding | None:
    """On an accelerator, a write from outside may be noticed only after it was read."""
    for side, op in pair.sides:
        if any(value.skipped == CHANGED_OUTSIDE for value in op.input_values):
            message = (
                f"On the {side}, code outside the dispatcher, such as a Triton kernel, changed a "
                f"tensor before {op.name} read it here, and the results differ from then on."
            )
            found = Finding.at(op, side, "tolerance", message, details={"read_by": op.name})
            return dataclasses.replace(
                found, op=OPAQUE_WRITE, overload="default", metrics=pair.metrics
            )
    return None


def overflow(
    graphs: Mapping[Side, Graph], pair: Pair, excess: Excess, facts: str
) -> Finding | None:
    """Where only the side with the narrower dtype has infinities, or one side's saturate."""
    if not all(is_inexact(value.dtype) for value in excess.values):
        return None
    details = {"how": "overflow", **estimate_details(excess.apart)}
    limits = [torch.finfo(value.dtype).max for value in excess.values]
    narrow = limits.index(min(limits))
    sketches = [value.sketch() for value in excess.values]
    counts = [sketch.specials.infinities if sketch else 0 for sketch in sketches]
    for side, op, value in zip(SIDES, pair.ops, excess.values, strict=True):
        key = saturation_key(value.device.partition(":")[0])
        if graphs[side].trace.environment.get(key) is True and excess.apart.relative == math.inf:
            message = f"The result overflows, and on {value.device} that saturates. {facts}"
            return Finding.at(op, side, "precision", message, details=details)
    if limits[0] == limits[1] or counts[narrow] <= counts[1 - narrow]:
        return None
    wide = excess.values[1 - narrow]
    if rms_of(graphs[SIDES[1 - narrow]].trace, wide) * math.sqrt(wide.numel) < limits[narrow] / 4:
        return None
    message = f"The result overflows {dtype_name(excess.values[narrow].dtype)}. {facts}"
    return Finding.at(pair.ops[narrow], SIDES[narrow], "precision", message, details=details)
