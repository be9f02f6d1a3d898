"""What a script expects of an op, and which elements it counts as off."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from opdiff._check.budget import shaken
from opdiff._check.replay import CannotReplay, is_formula, replay
from opdiff._check.scoring import Judgement
from opdiff._evidence.metrics import Tolerance
from opdiff._evidence.rounding import working_unit
from opdiff._graph.parts import Part
from opdiff._ops import traits
from opdiff._ops.choices import CHOICES, picked
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, unit
from opdiff._trace import Value

_PROBES = 3
_GENEROUS = 8.0  # this many times the rounding error, where the failure is far enough beyond it
_CLEARLY = 2.5  # a failure this far past one tolerance for all elements needs no finer one


@dataclass(frozen=True, slots=True)
class Criterion:
    """One test twice: as `source` for the script, on `actual` and `expected`, and as a function.

    `slack` is a further error allowed at each element.
    """

    source: str
    test: Callable[[Tensor, Tensor], Tensor]
    slack: Tensor | None = None

    def is_failed_by(self, actual: Tensor, expected: Tensor) -> bool:
        if actual.shape != expected.shape:
            return True
        dtype = common_dtype(actual.dtype, expected.dtype)
        return bool(self.test(widened(actual, dtype), widened(expected, dtype)).any())


def common_dtype(*dtypes: torch.dtype) -> torch.dtype:
    if any(dtype.is_complex for dtype in dtypes):
        return torch.complex128
    return torch.float64 if any(map(is_inexact, dtypes)) else torch.int64


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return as_comparable(tensor).to(dtype)


def unequal(slack: Tensor | None = None) -> Criterion:
    return Criterion(
        "(actual != expected) & ~(actual.isnan() & expected.isnan())",
        lambda actual, expected: (actual != expected) & ~(actual.isnan() & expected.isnan()),
        slack,
    )


def not_close(rtol: float, atol: float, slack: Tensor | None = None) -> Criterion:
    return Criterion(
        f"~torch.isclose(actual, expected, rtol={rtol!r}, atol={atol!r}, equal_nan=True)",
        lambda actual, expected: ~torch.isclose(actual, expected, rtol, atol, equal_nan=True),
        slack,
    )


def _short(number: float) -> float:
    return float(f"{number:.2g}")


def for_symptom(how: str, dtype: torch.dtype, exact: Tensor) -> Criterion:
    """Failed by a correctly rounded result in `dtype`, and passed by one in a wider dtype."""
    if how == "overflow":
        return Criterion(
            "~actual.isfinite() & expected.isfinite()",
            lambda actual, expected: ~actual.isfinite() & expected.isfinite(),
        )
    if how == "underflow":
        tiny = _short(torch.finfo(dtype).tiny)
        return Criterion(
            f"(expected.abs() < {tiny!r}) & ((actual - expected).abs() > expected.abs() / 4)",
            lambda actual, expected: (
                (expected.abs() < tiny) & ((actual - expected).abs() > expected.abs() / 4)
            ),
        )
    rtol = unit(dtype) / 256
    return not_close(_short(rtol), _short(rtol * _typical(exact)))


def for_kernel(judgement: Judgement) -> tuple[Tensor, Criterion]:
    """The right result, and a test that a correct kernel passes and the wrong one fails."""
    part, position = judgement.part, judgement.position
    assert part is not None
    op, got = part.op, part.op.output_values[position].peek()
    is_exact = traits.is_exact(op) and not is_formula(op)
    exact = replay(part, wide=not is_exact)[position]
    registered = Tolerance(traits.registration(op).rtol, traits.registration(op).atol)
    if registered.is_given:
        return exact, not_close(*registered.resolved(got.dtype))
    if got.shape != exact.shape:
        return exact, unequal()
    if not is_inexact(got.dtype):
        return exact, unequal(_ties(part, position, got, exact))
    if is_exact:
        # A device may flush subnormals, or round twice on the way to a narrow dtype.
        lenient = not_close(_short(2.1 * unit(got.dtype)), _short(torch.finfo(got.dtype).tiny))
        is_cast = traits.role(op) == "move" and got.dtype != part.inputs[0].dtype
        return exact, lenient if is_cast and lenient.is_failed_by(got, exact) else unequal()
    rounded = as_float64(exact.to(got.dtype))
    expected = as_float64(exact).where(rounded.isfinite(), rounded)  # an honest overflow is right
    if not traits.is_pointwise(op):  # whether a sum ends in NaN or infinity depends on its order
        expected = expected.where(expected.isfinite() | as_float64(got).isfinite(), as_float64(got))
    return expected, _within_rounding(part, position, expected)


def _ties(part: Part, position: int, got: Tensor, exact: Tensor) -> Tensor | None:
    """Any index is allowed where the recorded one differs and yet picks an equal element."""
    if part.op.name not in CHOICES:
        return None
    arguments = dict(part.op.arguments) | {"self": part.inputs[0].peek(), "sorted": True}
    mine, right = (picked(part.op.name, arguments, {position: t})[position] for t in (got, exact))
    tied = (got != exact) & (mine == right)
    return torch.zeros(got.shape).masked_fill(tied, math.inf) if tied.any() else None


def _typical(tensor: Tensor) -> float:
    size = as_float64(tensor).abs()
    size = size[size.isfinite() & (size > 0)]
    return float(size.median()) if size.numel() else 0.0


def _within_rounding(part: Part, position: int, expected: Tensor) -> Criterion:
    """A multiple of what rounding explains, between what right results and the wrong one reach."""
    output = part.op.output_values[position]
    dtypes = [output.dtype, *(value.dtype for value in part.inputs if value.shape)]
    accumulator = min(max(map(unit, dtypes)), unit(torch.float32))
    terms = traits.terms_summed(part.op, output)
    rtol = max(*map(working_unit, dtypes), accumulator * math.sqrt(terms) / 2)
    spread = _spread(part, position, expected, rtol)
    is_uniform = _excess(output.peek(), expected, rtol, spread.max()) >= _CLEARLY
    atol = spread.max() if is_uniform else spread

    wrong = _excess(output.peek(), expected, rtol, atol)
    others = [_excess(result, expected, rtol, atol) for result in _peers(part, position, expected)]
    right = max([0.5, *(excess for excess in others if excess < wrong / 2)])
    factor = min(max(_GENEROUS, 2 * right), math.sqrt(wrong * min(right, wrong / 1.3)))
    if is_uniform:
        return not_close(_short(factor * rtol), _short(factor * float(atol)))
    return not_close(0.0, 0.0, factor * (atol + rtol * expected.abs().nan_to_num(0, 0, 0)))


def _spread(part: Part, position: int, expected: Tensor, rounding: float) -> Tensor:
    """How far each element moves when the inputs move by a rounding."""
    info = torch.finfo(part.op.output_values[position].dtype)
    underflow = info.tiny * (info.eps if info.tiny > 1e-10 else 1)
    spread = torch.zeros(expected.shape, dtype=torch.float64)
    for probe in range(_PROBES):

        def read(value: Value, probe: int = probe) -> Tensor:
            return shaken(value.peek(), 2 * rounding, 31 * probe + 7 * value.serial, value.dtype)

        try:
            moved = as_float64(replay(part, read)[position])
        except CannotReplay:  # noise can leave an op's domain
            continue
        if moved.shape == expected.shape:
            spread = spread.maximum((moved - expected).abs().nan_to_num(0, 0))
    return spread.clamp_min(max(rounding * _typical(expected) / 2, underflow))


def _peers(part: Part, position: int, expected: Tensor) -> list[Tensor]:
    """Other results in the op's dtype: float64's rounded, and that of this machine's CPU."""
    results = [expected.to(part.op.output_values[position].dtype)]
    with contextlib.suppress(CannotReplay, KeyError):
        results.append(replay(part, wide=False)[position])
    return [result for result in results if result.shape == expected.shape]


def _excess(actual: Tensor, expected: Tensor, rtol: float, atol: Tensor) -> float:
    actual = as_float64(actual)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    ratio = (actual - expected).abs() / (atol + rtol * expected.abs())
    return float(ratio.nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())
