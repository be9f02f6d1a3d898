"""Tells a real difference in arguments or outside data from one that only the dtypes cause."""

import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from opdiff._evidence.distances import distance
from opdiff._evidence.metrics import gap, is_mask, same_bytes
from opdiff._ops import traits
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, is_precise, is_raw, unit
from opdiff._trace import Op, Value
from opdiff._trace.arguments import leaves, positions
from opdiff._trace.rewriting import LEFT_OUT


class ArgumentDifference(NamedTuple):
    """`is_plain` where it cannot be another spelling of one call, as `dim=-1` and `dim=2` can."""

    name: str
    reference: Any
    candidate: Any
    is_plain: bool


def _is_number(item: Any) -> bool:
    return type(item) in (int, float)


def differ_by_dtype(
    a: float, b: float, left: Collection[torch.dtype], right: Collection[torch.dtype]
) -> bool:
    """Whether each is the same round multiple of a `finfo` constant of a dtype of its own side."""
    for one, another in itertools.product(left, right):
        if one == another or (one in right and another in left):
            continue
        for name in ("max", "eps", "tiny"):
            x, y = a / getattr(torch.finfo(one), name), b / getattr(torch.finfo(another), name)
            if x and math.isclose(x, y, rel_tol=1e-6) and is_round(x):
                return True
    return False


def is_round(number: float) -> bool:
    """As one that was typed in is, and one that was computed is not."""
    return math.isclose(float(f"{number:.4g}"), number, rel_tol=1e-12)


def is_same_number(a: float, b: float) -> bool:
    """But for one of them having been held in float32."""
    narrowed = torch.tensor([a, b], dtype=torch.float64).float().tolist()
    return math.isclose(a, b, rel_tol=1e-14) or a == narrowed[1] or b == narrowed[0]


def _same_scalar(a: Any, b: Any, stand_for_one: Callable[[float, float], bool]) -> bool:
    if a == b or (a != a and b != b):
        return True
    return _is_number(a) and _is_number(b) and float in (type(a), type(b)) and stand_for_one(a, b)


def argument_differences(
    reference: Op, candidate: Op, stand_for_one: Callable[[float, float], bool] = is_same_number
) -> list[ArgumentDifference]:
    """Among the arguments that both ops have."""
    if reference.name != candidate.name:
        reference, candidate = map(traits.with_common_names, (reference, candidate))
    left, right = map(traits.scalar_arguments, (reference, candidate))
    found = []
    for name in candidate.arguments:
        if name not in reference.arguments or not (name in left or name in right):
            continue
        a, b = reference.arguments[name], candidate.arguments[name]
        a_items, b_items = list(leaves(a)), list(leaves(b))
        same_length = len(a_items) == len(b_items)
        items = list(zip(a_items, b_items, strict=False))
        if not (same_length and all(_same_scalar(x, y, stand_for_one) for x, y in items)):
            spelled = any(x is None or y is None for x, y in items) or positions([a, b])
            # A last bit of float32 shows only where it compounds, as an optimizer's decay does.
            is_slight = candidate.phase != "optimizer" and all(
                _same_scalar(x, y, lambda a, b: math.isclose(a, b, rel_tol=2**-23))
                for x, y in items
            )
            is_plain = (
                same_length
                and not (spelled or is_slight)
                and any(type(x) in (float, str) for x in a_items + b_items)
            )
            found.append(ArgumentDifference(name, a, b, is_plain))
    return found


def same_data(reference: Value, candidate: Value, drift: float) -> bool:
    """Whether two tensors from outside the recording differ only by their dtypes.

    `drift` allows for data that left torch, as through numpy, and came back.
    """
    if not reference.numel or same_bytes(reference, candidate):
        return True
    if drift == math.inf:  # even a mask or an index may flip, but a NaN is news
        return (apart := distance(reference, candidate)) is None or apart.relative < drift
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
        return differ_by_dtype(float(a), float(b), [left.dtype], [right.dtype])
    return gap(left, right) <= drift


def _same_by_estimate(reference: Value, candidate: Value, drift: float) -> bool:
    """Data without a name may have been computed, with all the drift of that, before recording."""
    if (apart := distance(reference, candidate)) is None or apart.is_identical:
        return True
    narrow = max(reference.dtype, candidate.dtype, key=unit)
    if not is_inexact(narrow):
        return bool(apart.statistic) and not apart.relative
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
