"""Says how an op's rounding did harm: overflow, underflow, collapse, a stalled sum or a flip."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opdiff._check.replay import CannotReplay, replay
from opdiff._findings import Finding, Side
from opdiff._findings.wording import number, percent
from opdiff._graph.parts import Part
from opdiff._graph.results import Result
from opdiff._match.pairs import Pair
from opdiff._match.results import ResultPair
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64, dtype_name, is_inexact
from opdiff._thresholds import RUINED
from opdiff._trace import Op, Value

LOST_DIGITS, ACCUMULATED = "lost digits", "accumulated rounding"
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
    return _Symptom(LOST_DIGITS, f"later ops depend on digits that {name} does not keep")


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
    is_by_row = result.kind in ("output", "tensor") and RUINED < own < math.inf
    is_by_row &= len(result.values[0].shape) > 1
    where = " in its worst row" * is_by_row
    what = f"updates to {result.name}" if result.kind == "weight" else result.name
    return f"That leaves the {side}'s {what} {extent}{where}."


def _symptom_of(part: Part, flipped: Op | None, repeats: int) -> _Symptom:
    try:
        exact = replay(part)
    except CannotReplay:
        exact = {}
    outputs = [(part.op.output_values[at].peek(), tensor) for at, tensor in exact.items()]
    floats = [(got, tensor) for got, tensor in outputs if is_inexact(got.dtype) and got.numel()]
    if not floats:
        return _flip(flipped or part.op)
    if symptom := next(filter(None, (_out_of_range(*both) for both in floats)), None):
        return symptom
    symptom = _collapse(*floats[0])
    is_vague = symptom.how == LOST_DIGITS
    stall = _stall(part, *floats[0]) if repeats > 1 or is_vague else None
    return stall or (_flip(flipped) if is_vague and flipped else symptom)


def rounding(
    side: Side,
    part: Part,
    result: ResultPair,
    own: float,
    flipped: Op | None,
    repeats: int,
) -> Finding:
    symptom = _symptom_of(part, flipped, repeats)
    message = (
        f"The op rounds correctly, but its rounding does harm ({symptom.how}): {symptom.evidence}. "
        f"{_effect(side, result, own)}"
    )
    details = {"how": symptom.how, "result": result.name, "damage": own}
    return Finding.at(part.op, side, "precision", message, details=details)


def cast_input(
    side: Side, op: Op, narrow: Value, wide: Value, result: ResultPair, own: float
) -> Finding:
    symptom = _out_of_range(narrow.peek(), wide.peek()) or _collapse(narrow.peek(), wide.peek())
    name = f"`{narrow.label}`" if narrow.label else "An input"
    message = (
        f"{name} ({narrow}) was cast before the recording, and that rounding does harm "
        f"({symptom.how}): {symptom.evidence}. {_effect(side, result, own)}"
    )
    details = {"how": symptom.how, "result": result.name, "damage": own}
    return Finding.at(op, side, "precision", message, details=details | {"tensor": narrow.label})


def flipped_choice(pair: Pair, effect: str, **details: str) -> Finding:
    message = (
        "A flipped choice: from inputs that differ only by rounding, the sides choose "
        f"differently here, and {effect}."
    )
    details = {"how": "flipped choice", **details}
    return Finding.at(
        pair.candidate, "candidate", "precision", message, metrics=pair.metrics, details=details
    )


def accumulated(side: Side, op: Op, result: Result | ResultPair, apart: float) -> Finding:
    """`op` is where much of the damage has built up."""
    extent = (
        "a NaN or an infinity on one side only" if apart == math.inf else f"{percent(apart)} apart"
    )
    what = f"updates to {result.name}" if result.kind == "weight" else result.name
    message = (
        f"Every op rounds correctly and no one line is to blame, yet rounding leaves the {what} "
        f"{extent}. Much of that has built up by this op."
    )
    details = {"how": ACCUMULATED, "result": result.name, "damage": apart}
    return Finding.at(op, side, "precision", message, details=details)


def caught_overflow(side: Side, part: Part, guard: Op) -> Finding | None:
    """If the op overflows. `guard` begins the code that one side runs to deal with that."""
    symptom = _symptom_of(part, None, 1)
    if symptom.how != "overflow":
        return None
    message = (
        f"The op rounds correctly, but its rounding does harm (overflow): {symptom.evidence}. "
        f"The code at {guard.source} catches the infinity, but cannot restore the value."
    )
    return Finding.at(part.op, side, "precision", message, details={"how": "overflow"})
