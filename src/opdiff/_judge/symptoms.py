"""Says how an op's rounding did harm: overflow, underflow, collapse, a stalled sum or a flip."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opdiff._findings import Finding, Side
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.replay import CannotReplay, Part, replay
from opdiff._judge.results import ResultPair
from opdiff._judge.wording import number, percent
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64, dtype_name, is_inexact
from opdiff._trace import Op, Value

_SUMS = ("aten.add", "aten.sub", "aten.addcmul", "aten.addcdiv", "aten.lerp", "aten._foreach_add")


class _Symptom(NamedTuple):
    how: str
    evidence: str


def _out_of_range(got: Tensor, exact: Tensor) -> _Symptom | None:
    if not is_inexact(got.dtype) or not got.numel():
        return None
    info, name = torch.finfo(got.dtype), dtype_name(got.dtype)
    rounded, size = as_float64(got).abs(), as_float64(exact).abs()
    if (lost := ~rounded.isfinite() & size.isfinite()).any():
        largest = number(float(size[lost].max()), 5)
        return _Symptom(
            "overflow", f"a magnitude of {largest} is past {name}'s largest, {number(info.max, 5)}"
        )
    if (lost := (size > 0) & (size < info.tiny) & ((rounded - size).abs() > size / 4)).any():
        example = number(float(size[lost].max()))
        extent = percent(float(lost.sum()) / lost.numel())
        return _Symptom(
            "underflow", f"{extent} of its values, up to {example}, are too small for {name}"
        )
    return None


def _collapse(got: Tensor, exact: Tensor) -> _Symptom:
    name = dtype_name(got.dtype)
    if not got.is_complex():
        # Among thousands of elements some always coincide, so look at neighbours.
        rounded, exact = as_float64(got).flatten()[:256], as_float64(exact).flatten()[:256]
        before, after = len(exact.unique()), len(rounded.unique())
        if after <= before / 2:
            return _Symptom(
                "collapsed values", f"{before} different values become {after} in {name}"
            )
    return _Symptom("lost digits", f"later ops depend on digits that {name} does not keep")


def _stall(part: Part, got: Tensor, exact: Tensor) -> _Symptom | None:
    if traits.functional_name(part.op.name) not in _SUMS:
        return None
    rounded = as_float64(got)
    for value in part.inputs:
        if value.shape == got.shape:
            ignored = (rounded == as_float64(value.peek())) & (rounded != exact)
            if (share := float(ignored.sum()) / ignored.numel()) > 0.25:
                return _Symptom(
                    "stalled sum",
                    f"in {percent(share)} of elements, what is added is too small to change the "
                    f"{dtype_name(got.dtype)} total",
                )
    return None


def _flip(op: Op) -> _Symptom:
    return _Symptom(
        "flipped choice", f"{op.name} at {op.source} then decides a near tie the other way"
    )


def _effect(side: Side, result: ResultPair, own: float) -> str:
    extent = (
        "non-finite"
        if own == math.inf
        else f"{percent(own)} off"
        if own < 10
        else f"off by {number(own)} times its size"
    )
    return f"That leaves the {side}'s {result.name} {extent}."


def rounding_finding(
    flow: Dataflow, part: Part, result: ResultPair, own: float, flipped: list[Op], repeats: int
) -> Finding:
    op = part.op
    try:
        exact = replay(part)
    except CannotReplay:
        exact = {}
    outputs = [(op.output_values[at].peek(), tensor) for at, tensor in exact.items()]
    floats = [(got, tensor) for got, tensor in outputs if is_inexact(got.dtype) and got.numel()]
    symptom = _Symptom("lost digits", "its result is not what float64 gives")
    if floats:
        symptom = _collapse(*floats[0])
        stall = _stall(part, *floats[0]) if repeats > 1 or symptom.how == "lost digits" else None
        if symptom.how == "lost digits" and flipped:
            symptom = _flip(flipped[0])
        symptom = next(filter(None, (_out_of_range(*both) for both in floats)), stall or symptom)
    elif flipped:
        symptom = _flip(flipped[0])
    message = (
        f"The op rounds correctly, but its rounding does harm ({symptom.how}): {symptom.evidence}. "
        f"{_effect(flow.side, result, own)}"
    )
    details = {"how": symptom.how, "result": result.name, "damage": own}
    if _makes_scaler_skip(flow, op):
        message += f" GradScaler therefore skips step {op.step} on the {flow.side} only."
        details["skipped_step"] = op.step
    return Finding.at(op, flow.side, "precision", message, details=details)


def _makes_scaler_skip(flow: Dataflow, cause: Op) -> bool:
    for index in range(cause.index, len(flow.trace)):
        op = flow.trace[index]
        if op.step > cause.step:
            break
        if traits.is_unscaling(op) and not op.raised:
            found = op.output_values[op.written[op.arguments["found_inf"].position]]
            if found.peek().any():
                return True
    return False


def input_finding(
    side: Side, op: Op, narrow: Value, wide: Value, result: ResultPair, own: float
) -> Finding:
    symptom = _out_of_range(narrow.peek(), wide.peek()) or _collapse(narrow.peek(), wide.peek())
    name = f"`{narrow.label}`" if narrow.label else "An input"
    message = (
        f"{name} ({narrow}) was cast before the recording, and that rounding does harm "
        f"({symptom.how}): {symptom.evidence}. {_effect(side, result, own)}"
    )
    details = {
        "how": symptom.how,
        "result": result.name,
        "damage": own,
        "tensor": narrow.label or None,
    }
    return Finding.at(op, side, "precision", message, details=details)
