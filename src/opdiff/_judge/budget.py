"""Scores an op's error against what rounding can explain. Above 1 is wrong.

`docs/judging.md` gives the method and the margins that the constants leave.
"""

import functools
import math
from dataclasses import dataclass
from itertools import product, repeat
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._judge.metrics import CHUNK, Tolerance, chunks, is_mask, norm, outside
from opdiff._judge.replay import (
    CannotReplay,
    Part,
    bind,
    is_formula,
    obstacle,
    parts_of,
    replay,
    run,
)
from opdiff._ops import replayable, traits
from opdiff._ops.choices import picked
from opdiff._ops.numbers import as_comparable, as_float64, is_inexact, unit
from opdiff._trace import Op, Value

Outputs = dict[int, Tensor]


class _Limits(NamedTuple):
    """Of error over budget: its systematic part, its typical size, and the worst element."""

    bias: float
    rms: float
    peak: float


_WIDE_LIMITS = _Limits(2, 3, 32)
_NARROW_LIMITS = _Limits(2, 1.5, 12)  # 16-bit kernels mostly compute in float32 and round once
_WIDE_SLACK = 16  # float32 and float64 kernels accumulate in their own type
_PROBES = 3
_PLAINLY_RIGHT = 0.5
# Below these scores, an op may be three times as wrong as torch's own CPU kernel.
_STOCK_EXCUSES = 16
_STOCK_EXCUSES_NARROW = 1.5
_MISROUNDED_SHARE = 0.1
_NOISE_PERIOD = 65521


@dataclass(frozen=True, slots=True)
class Judgement:
    """The worst of an op's outputs. `allowed` is the error that rounding explains at `element`."""

    score: float
    part: Part | None = None
    position: int = 0
    exact: Tensor | None = None
    element: tuple[int, ...] = ()
    allowed: float = 0.0

    @property
    def is_wrong(self) -> bool:
        return self.score > 1


def working_unit(dtype: torch.dtype) -> float:
    """The relative error that one good kernel may make in this dtype."""
    return unit(dtype) * (_WIDE_SLACK if unit(dtype) < 1e-6 else 1)


def judge_op(op: Op) -> Judgement:
    """Replay the op from its own inputs. Raises `CannotReplay`."""
    if reason := obstacle(op):
        raise CannotReplay(reason)
    judged = (judge_part(part) for part in parts_of(op) if part.outputs)
    return max(judged, key=lambda judgement: judgement.score, default=Judgement(0.0))


def judge_part(part: Part) -> Judgement:
    op = part.op
    is_exact = traits.is_exact(op) and not is_formula(op)
    wide = not is_exact or traits.is_the_same_in_float64(op)
    arguments = bind(part, Value.peek if wide else lambda v: v.peek().contiguous(), wide=wide)
    want = run(part, arguments, wide=wide)
    got = {position: op.output_values[position].peek() for position in want}
    if not want:
        raise CannotReplay("replay gave no tensor")
    for position, exact in want.items():
        if exact.shape != got[position].shape:
            if position == 0 and is_exact:
                return Judgement(math.inf, part, position, exact)
            raise CannotReplay("replay gave another shape")
    if is_exact:
        want = {at: exact.to(got[at].dtype) for at, exact in want.items()}
        got, want = (picked(op.name, arguments, outputs) for outputs in (got, want))
    live = [at for at in want if want[at].numel() and not _are_equal(got[at], want[at])]
    tolerance = Tolerance(traits.registration(op).rtol, traits.registration(op).atol)
    if tolerance.is_given or is_exact:
        scored = (_without_budget(part, at, got[at], want[at], tolerance) for at in live)
        return max(scored, key=lambda judgement: judgement.score, default=Judgement(0.0))
    return _with_budget(part, {at: got[at] for at in live}, {at: _widened(want[at]) for at in live})


def _are_equal(got: Tensor, want: Tensor) -> bool:
    return got.dtype == want.dtype and torch.equal(as_comparable(got), as_comparable(want))


def _widened(tensor: Tensor) -> Tensor:
    """An op may insist on a narrow result, as `linspace` between integer tensors does."""
    return as_float64(tensor) if is_inexact(tensor.dtype) else tensor


def _without_budget(
    part: Part, position: int, got: Tensor, want: Tensor, tolerance: Tolerance
) -> Judgement:
    if tolerance.is_given:
        rtol, atol = tolerance.resolved(got.dtype)
        wrong = outside(want, got, rtol, atol)
    else:
        # A device may flush subnormals, or round twice on the way to a narrow dtype.
        rtol, atol = 0.0, torch.finfo(got.dtype).tiny if is_inexact(got.dtype) else 0
        wrong = outside(want, got, rtol, atol)
        if traits.role(part.op) == "move" and wrong.sum() <= _MISROUNDED_SHARE * wrong.numel():
            rtol = 2 * unit(got.dtype) * (got.dtype != part.inputs[0].dtype)
            wrong = outside(as_float64(want), as_float64(got), rtol, atol)
    if not wrong.any():
        return Judgement(0.0)
    error = (as_float64(got) - as_float64(want)).abs().nan_to_num(math.inf, math.inf)
    element = _index_of_largest((error + 1e-300).masked_fill(~wrong, 0))
    allowed = atol + rtol * float(as_float64(want[element]).abs().nan_to_num(0, 0))
    return Judgement(math.inf, part, position, want, element, allowed if rtol else 0.0)


def _with_budget(part: Part, got: Outputs, want: Outputs) -> Judgement:
    """Tries cheaper and stricter budgets first: nearly every op passes the first."""
    spread: dict[int, Tensor | float] = {at: _least_spread(part, at, want[at]) for at in want}

    def rate(outputs: Outputs) -> Judgement:
        scored = (_excess(part, at, outputs[at], want[at], spread[at]) for at in want)
        return max(scored, key=lambda judgement: judgement.score, default=Judgement(0.0))

    if (judgement := rate(got)).score <= _PLAINLY_RIGHT:
        return judgement
    for at, change in _conditioning(part, want).items():
        spread[at] = (
            change.clamp_min(spread[at]) if _is_elementary(part.op) else _pooled(change, spread[at])
        )
    if (judgement := rate(got)).is_wrong and _may_jump(part.op):
        for at, change in _jumps(part, want).items():
            spread[at] = change.clamp_min(spread[at])
        judgement = rate(got)
    if 1 < judgement.score < _excusable_score(part):
        try:
            stock = replay(part, wide=False)
        except CannotReplay:
            return judgement
        if all(at in stock and stock[at].shape == want[at].shape for at in want):
            excuse = 3 * min(rate(stock).score, _STOCK_EXCUSES)
            if excuse >= judgement.score:
                return Judgement(judgement.score / excuse)
    return judgement


def _excusable_score(part: Part) -> float:
    """In 16 bits a high score is several percent, which only a known habit can excuse."""
    if is_formula(part.op):
        return 0
    is_habit = traits.functional_name(part.op.name) in replayable.SUM_IN_THEIR_OWN_DTYPE
    return _STOCK_EXCUSES if is_habit or _is_wide(part) else _STOCK_EXCUSES_NARROW


def _is_wide(part: Part) -> bool:
    return unit(_coarsest(part)) < 1e-6


def _is_elementary(op: Op) -> bool:
    return traits.functional_name(op.name).replace("_foreach_", "") in replayable.ELEMENTARY


def _may_jump(op: Op) -> bool:
    rounds = op.arguments.get("rounding_mode") is not None or op.name == "aten.floor_divide"
    return (
        rounds
        or replayable.COORDINATES in op.arguments
        or (traits.is_pointwise(op) and not _is_elementary(op))
    )


def _coarsest(part: Part) -> torch.dtype:
    # A scalar tensor is cast to the dtype of the others, so its own does not matter.
    values = [value for value in part.inputs if value.shape] + part.output_values
    return max((value.dtype for value in values), key=unit)


def _unit(part: Part, position: int) -> float:
    dtype = _coarsest(part)
    accumulator = min(unit(dtype), unit(torch.float32))
    terms = traits.terms_summed(part.op, part.op.output_values[position])
    return max(working_unit(dtype), accumulator * math.sqrt(terms) / 2)


def _least_spread(part: Part, position: int, want: Tensor) -> float:
    """Inside most ops, terms of the output's typical size cancel."""
    if _is_elementary(part.op) or not is_inexact(want.dtype):
        return 0.0
    typical = float(torch.linalg.vector_norm(want, 1)) / want.numel()
    if not typical and part.inputs and part.inputs[0].numel and not traits.is_pointwise(part.op):
        want = as_float64(part.inputs[0].peek())  # all of it has cancelled
        typical = float(want.abs().mean())
    if not typical < 1e3:
        recorded = want.to(part.op.output_values[position].dtype)
        typical = float(want.abs().masked_fill_(is_mask(recorded), 0).nan_to_num_(0, 0).mean())
    return _unit(part, position) * typical / 2


@functools.cache
def _noise() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, 2 * _NOISE_PERIOD))


def shaken(tensor: Tensor, amount: float, seed: int, recorded: torch.dtype) -> Tensor:
    """With relative noise on each element. A mask is a symbol, not a measurement, and is spared."""
    if not is_inexact(tensor.dtype) or not tensor.numel():
        return tensor
    start = seed * 7919 % _NOISE_PERIOD
    factors = _noise()[start : start + min(_NOISE_PERIOD, tensor.numel())] * amount + 1
    tiled = factors.repeat(-(-tensor.numel() // _NOISE_PERIOD))[: tensor.numel()].view(tensor.shape)
    if not tensor.is_complex() and not as_comparable(tensor).min() > -3e4:
        tiled = tiled.masked_fill(is_mask(tensor.to(recorded)), 1)
    return as_float64(tensor) * tiled


def _changes(part: Part, want: Outputs, inputs: dict[Value, Tensor]) -> Outputs:
    """How far the outputs move when these inputs are replaced."""
    try:
        probe = replay(part, lambda value: inputs[value] if value in inputs else value.peek())
    except CannotReplay:  # noise can leave an op's domain, as with a probability of 1
        return {}
    return {
        at: (as_float64(probe[at]) - as_float64(exact)).abs().nan_to_num_(0, 0)
        for at, exact in want.items()
        if probe[at].shape == exact.shape
    }


def _conditioning(part: Part, want: Outputs) -> Outputs:
    """How much each output element moves, on average, when the inputs move by a rounding."""
    amount = 2 * max(_unit(part, at) for at in want)
    total: Outputs = {}
    for probe in range(_PROBES):
        noisy = {
            value: shaken(value.peek(), amount, 31 * probe + 7 * place + 1, value.dtype)
            for place, value in enumerate(part.inputs)
        }
        for at, change in _changes(part, want, noisy).items():
            total[at] = total[at].add_(change) if at in total else change
    return {at: change.div_(_PROBES) for at, change in total.items()}


def _jumps(part: Part, want: Outputs) -> Outputs:
    """Random noise can miss a step that lies just beside an input, so push each way in turn."""
    amount = 2 * unit(_coarsest(part))
    coordinates = part.op.values_of(replayable.COORDINATES)
    largest: Outputs = {}
    for pushed in coordinates or [value for value in part.inputs if is_inexact(value.dtype)]:
        tensor = as_float64(pushed.peek())
        # One axis at a time, since a push along a diagonal may cancel.
        steps = 2 * torch.eye(tensor.shape[-1]).double() if coordinates else [tensor]
        for step, sign in product(steps, (-amount, amount)):
            probe = {pushed: tensor + sign * step}
            for at, change in _changes(part, want, probe).items():
                largest[at] = largest[at].maximum(change) if at in largest else change
    return largest


def as_rows(tensor: Tensor) -> Tensor:
    """With trailing dimensions merged until a row has eight elements."""
    width = 1
    for size in reversed(tensor.shape):
        width *= size if width < 8 else 1
    return tensor.reshape(-1, width)


def _pooled(change: Tensor, least: Tensor | float) -> Tensor:
    """Probes miss some elements by luck, and cancellation inside the op always."""
    rows = as_rows(change)
    floor = rows.mean(-1, keepdim=True).clamp_min(rows.mean())
    return rows.maximum(floor).view(change.shape).clamp_min_(least)


class _Sums(NamedTuple):
    """Of `ratio`, error over budget, and `own`, one rounding of the value over budget."""

    own_squares: float = 0.0
    ratio_squares: float = 0.0
    product: complex = 0.0
    nonzero: int = 0


def _excess(
    part: Part, position: int, got: Tensor, want: Tensor, spread: Tensor | float
) -> Judgement:
    if not is_inexact(got.dtype):
        error = (as_float64(got) - as_float64(want)).abs()
        wrong = (as_comparable(got) != as_comparable(want)) & (error >= 4 * spread)
        score = math.inf if wrong.any() else 0.0
        return Judgement(score, part, position, want, _index_of_largest(error * wrong))
    rounding = _unit(part, position)
    spreads = spread.reshape(-1).split(CHUNK) if isinstance(spread, Tensor) else repeat(spread)
    sums, peak = _Sums(), 0.0
    for (got_chunk, want_chunk), spread_chunk in zip(chunks(got, want), spreads, strict=False):
        ratio, own, _ = _over_budget(part.op, got_chunk, want_chunk, spread_chunk, rounding)
        if (peak := max(peak, float(ratio.abs().max()))) == math.inf:
            break
        found = norm(own) ** 2, min(norm(ratio), 1e100) ** 2, torch.vdot(own, ratio).item()
        sums = _Sums(*map(add, sums, (*found, int(own.logical_or(ratio).count_nonzero()))))
    limits = _WIDE_LIMITS if _is_wide(part) else _NARROW_LIMITS
    # The slope of error on value, and its typical size. Both are damped where elements are few.
    slope = abs(sums.product) / max(sums.own_squares + math.sqrt(sums.own_squares), 1e-300)
    rms = math.sqrt(sums.ratio_squares) / (math.sqrt(sums.nonzero) + 2)
    score = max(slope / limits.bias, rms / limits.rms, peak / limits.peak)
    if score <= 1:
        return Judgement(score)
    ratio, _, budget = _over_budget(part.op, got, want, spread, rounding)
    size = ratio.abs()
    by_peak = score == peak / limits.peak
    element = _index_of_largest(size if by_peak else size * budget * (size > min(peak / 2, 1)))
    return Judgement(score, part, position, want, element, float(budget[element]))


def _over_budget(
    op: Op, got: Tensor, want: Tensor, spread: Tensor | float, rounding: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The error and one rounding of the value, both over the budget; then the budget."""
    error = as_float64(got) - want
    if not error.sum().isfinite():
        error = _error_beside_non_finite(op, got, want, error)
        want = want.nan_to_num(0, 0, 0).masked_fill(~as_float64(got).isfinite(), 0)
    info = torch.finfo(got.dtype)
    # float16 has subnormals in earnest; the wider types may be flushed.
    underflow = info.tiny * (info.eps if info.tiny > 1e-10 else 1)
    own = want * rounding
    budget = own.abs().add_(spread).add_(underflow)
    return error.div_(budget).nan_to_num_(math.inf, math.inf, -math.inf), own.div_(budget), budget


def _error_beside_non_finite(op: Op, got: Tensor, want: Tensor, error: Tensor) -> Tensor:
    """An honest overflow is no error. A NaN or infinity on one side alone is an infinite one."""
    largest = torch.finfo(got.dtype).max
    rounded, got = as_float64(want.to(got.dtype)), as_float64(got)
    right = (got == rounded) | (got.isnan() & rounded.isnan())
    if not traits.is_pointwise(op) or got.is_complex():  # which kind depends on the order of a sum
        right |= ~got.isfinite() & ~rounded.isfinite()
    if not got.is_complex():
        right |= got.isinf() & (want * got.sign() > 0.98 * largest)
    return error.masked_fill(right, 0).masked_fill(~right & ~error.isfinite(), math.inf)


def _index_of_largest(tensor: Tensor) -> tuple[int, ...]:
    position = int(tensor.nan_to_num(math.inf, math.inf).argmax())
    return tuple(int(index) for index in np.unravel_index(position, tensor.shape))
