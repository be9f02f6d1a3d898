"""Tells a real difference in arguments or outside data from one that only the dtypes cause."""

import itertools
import math
from typing import Any, NamedTuple

import torch

from opdiff._judge.estimates import distance
from opdiff._judge.metrics import gap, is_mask, same_bytes
from opdiff._ops import traits
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, is_precise, is_raw, unit
from opdiff._trace import Op, Value
from opdiff._trace.arguments import leaves, positions
from opdiff._trace.rewriting import LEFT_OUT
from opdiff._trace.schema import FROM_FILTERED_OPS

_UNRELATED, _ANY_FINITE = 0.3, 1e300
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_LIMITS = [
    (getattr(torch.finfo(a), name), getattr(torch.finfo(b), name))
    for a, b in itertools.permutations(_FLOATS, 2)
    for name in ("max", "eps", "tiny")
    if getattr(torch.finfo(a), name) != getattr(torch.finfo(b), name)
]


class ArgumentDifference(NamedTuple):
    """`is_plain` where it cannot be another spelling of one call, as `dim=-1` and `dim=2` can."""

    name: str
    reference: Any
    candidate: Any
    is_plain: bool


def _is_number(item: Any) -> bool:
    return type(item) in (int, float)


def differ_by_dtype(a: float, b: float) -> bool:
    """One is the other rounded, or both are the same multiple of a `finfo` constant."""
    if any(math.isclose(a / left, b / right, rel_tol=1e-6) for left, right in _LIMITS if a and b):
        return True
    pair = torch.tensor([a, b], dtype=torch.float64)
    return any(bool((pair.to(dtype).double() == pair.flip(0)).any()) for dtype in _FLOATS[1:])


def _same_scalar(a: Any, b: Any, drift: float) -> bool:
    if a == b or (a != a and b != b):
        return True
    if not (_is_number(a) and _is_number(b) and float in (type(a), type(b))):
        return False
    whole = float(a).is_integer() and float(b).is_integer() and max(abs(a), abs(b)) < 3e4
    return (not whole and differ_by_dtype(a, b)) or math.isclose(a, b, rel_tol=max(drift, 1e-14))


def argument_differences(reference: Op, candidate: Op, drift: float) -> list[ArgumentDifference]:
    """`drift` is how far numbers that the program took out of tensors have come apart."""
    left, right = map(traits.scalar_arguments, (reference, candidate))
    found = []
    for name in candidate.arguments:
        if name not in reference.arguments or not (name in left or name in right):
            continue
        a, b = reference.arguments[name], candidate.arguments[name]
        a_items, b_items = list(leaves(a)), list(leaves(b))
        same_length = len(a_items) == len(b_items)
        items = list(zip(a_items, b_items, strict=False))
        if not (same_length and all(_same_scalar(x, y, drift) for x, y in items)):
            spelled = any(x is None or y is None for x, y in items) or positions([a, b])
            is_plain = (
                same_length
                and not spelled
                and any(type(x) in (float, str) for x in a_items + b_items)
            )
            found.append(ArgumentDifference(name, a, b, is_plain))
    return found


def allowed_drift(value: Value, phase: str, drift: float) -> float:
    """How far apart outside data may be, where the ops so far have come `drift` apart.

    Weights were there from the start; other data may be what an earlier op computed. After ops that
    were filtered out nothing is known, and healthy gradients can be very far apart.
    """
    if value.label.endswith(FROM_FILTERED_OPS):
        return _UNRELATED if phase == "forward" else _ANY_FINITE
    return 0.0 if value.label else min(4 * drift, 0.2)


def same_data(reference: Value, candidate: Value, drift: float) -> bool:
    """Whether two tensors from outside the recording differ only by their dtypes.

    `drift` allows for data that left torch, as through numpy, and came back.
    """
    if not reference.numel or same_bytes(reference, candidate):
        return True
    if drift == _ANY_FINITE and not is_inexact(candidate.dtype):  # a mask or indices may flip
        return True
    if reference.skipped or candidate.skipped or candidate.label.startswith(LEFT_OUT):
        return _same_by_estimate(reference, candidate, drift)
    left, right = reference.peek(), candidate.peek()
    if not (is_inexact(left.dtype) or is_inexact(right.dtype)):
        return torch.equal(as_comparable(left).long(), as_comparable(right).long())
    if is_raw(left.dtype) or is_raw(right.dtype):
        return False
    narrow = max(left.dtype, right.dtype, key=unit)
    if (
        left.dtype != right.dtype
        and narrow.itemsize > 1
        and torch.equal(left.to(narrow), right.to(narrow))
    ):
        return True
    a, b = as_float64(left), as_float64(right)
    error = (a - b).abs()
    if not error.sum().isfinite() or not (a.is_complex() or a.min() > -3e4):
        rounds_alike = as_float64(left.to(narrow)) == as_float64(right.to(narrow))
        both_masks = is_mask(left) & is_mask(right) & (left.dtype != right.dtype)
        error.masked_fill_(rounds_alike | both_masks | (a.isnan() & b.isnan()), 0)
    info = torch.finfo(narrow)
    allowed = a.abs().nan_to_num_(0, 0).mul_(_roundings(left.dtype, right.dtype) * unit(narrow))
    if left.dtype != right.dtype:
        allowed += info.tiny * info.eps
        if is_precise(narrow):  # a table computed in each dtype before the recording began
            allowed += 16 * float(allowed.masked_fill(is_mask(left), 0).mean())
    if bool((error <= allowed).all()):
        return True
    if a.numel() == 1 and not a.is_complex() and left.dtype != right.dtype:
        return differ_by_dtype(float(a), float(b))
    return gap(left, right) <= drift


def _same_by_estimate(reference: Value, candidate: Value, drift: float) -> bool:
    """Data without a name may have been computed, with all the drift of that, before recording."""
    if (apart := distance(reference, candidate)) is None or apart.is_identical:
        return True
    narrow = max(reference.dtype, candidate.dtype, key=unit)
    if not is_inexact(narrow):
        return False
    weights, computed, left_out = (16, 256, 4096) if is_precise(narrow) else (1, 2, 8)
    roundings = left_out if candidate.label.startswith(LEFT_OUT) else computed
    if candidate.label and not candidate.label.startswith(LEFT_OUT):
        roundings = weights
    return apart.relative <= max(roundings * unit(narrow), drift) + apart.floor


def _roundings(left: torch.dtype, right: torch.dtype) -> int:
    """Two machines may compute float32 data a last bit apart. Sixteen-bit data must be equal."""
    if left == right:
        return 4 if is_precise(left) else 0
    return 2
