"""Judges one op: replays it, and holds each output to the standard that fits the op."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from opdiff._check.budget import (
    Outputs,
    conditioning,
    inner_slack,
    is_elementary,
    is_wide,
    jumps,
    least_spread,
    may_jump,
    pooled,
)
from opdiff._check.projecting import screen_matmul
from opdiff._check.replay import TOO_LARGE, CannotReplay, bind, is_formula, obstacle, replay, run
from opdiff._check.scoring import (
    PLAINLY_RIGHT,
    Judgement,
    Sums,
    excess,
    index_of_largest,
    sums_of,
    total,
)
from opdiff._check.screens import rows_looked_up, screen_convolution, screen_narrow
from opdiff._check.slabs import Cut, Slab, cut_of
from opdiff._evidence.metrics import Tolerance, gap, is_bitwise_equal, outside
from opdiff._evidence.rounding import output_unit, working_unit
from opdiff._findings.wording import number, percent
from opdiff._graph.parts import Part, parts_of
from opdiff._ops import dropout, replayable, traits
from opdiff._ops.choices import picked
from opdiff._ops.factorisations import IDENTITIES, UNIQUE_OUTPUTS
from opdiff._ops.numbers import as_float64, is_inexact, unit
from opdiff._trace import Op, Value

_SCREENED = 1 << 17  # elements in a slab that stays in cache
_LARGEST_WHOLE, _SLAB = 1 << 25, 1 << 21  # a replay holds up to ten float64 copies
# Below these scores, an op may be three times as wrong as torch's own CPU kernel.
_STOCK_EXCUSES = 16
_STOCK_EXCUSES_NARROW = 1.5
_MISROUNDED_SHARE = 0.1
_FLAWLESS = Judgement(0.0, error=0.0)


def judge_op(op: Op) -> Judgement:
    """Replay the op from its own inputs. Raises `CannotReplay`."""
    if op.name in dropout.DRAWING and op.rng is not None:
        judgement = _judge_dropout(dataclasses.replace(op, rng=None))
        if judgement.is_wrong:  # otherwise its draw has still to be compared with the other side's
            return judgement
    if (reason := obstacle(op)) == TOO_LARGE and all(map(cut_of, parts_of(op))):
        reason = obstacle(op, in_slabs=True)
    if reason:
        raise CannotReplay(reason)
    judged: Iterable[Judgement] = (_judge_by_size(part) for part in parts_of(op) if part.outputs)
    if op.name in IDENTITIES and not is_formula(op):
        judged = _judge_factors(parts_of(op)[0])
    return _worst(judged)


def _worst(judged: Iterable[Judgement]) -> Judgement:
    return max(judged, key=lambda judgement: judgement.score, default=_FLAWLESS)


def _size(part: Part) -> int:
    return max(value.numel for value in (*part.inputs, *part.output_values))


def slabs_of(part: Part) -> list[Slab]:
    """Those that a replay works in: none, if it takes the part whole."""
    cut = cut_of(part) if _size(part) > _LARGEST_WHOLE else None
    return list(cut.slabs(_SLAB)) if cut else []


def _judge_by_size(part: Part) -> Judgement:
    """A screen can only clear an op. Blame always comes from a replay."""
    size = _size(part)
    if size <= _SCREENED // 4:
        return judge_part(part)
    registration = traits.registration(part.op)
    has_budget = registration.rtol is registration.atol is None and not traits.is_exact(part.op)
    if has_budget and registration.reference is None and (cleared := _cleared(part)):
        return cleared
    if (cut := cut_of(part)) is None:
        return judge_part(part)
    if size > _SCREENED and not cut.terms:
        screened = _screen(cut) if has_budget else _in_slabs(cut, _SCREENED)
        if screened and not screened.is_wrong:
            return screened
    return judge_part(part) if size <= _LARGEST_WHOLE else _in_slabs(cut, _SLAB)


def _cleared(part: Part) -> Judgement | None:
    try:
        if (rows := rows_looked_up(part)) and (found := judge_part(rows)).score <= PLAINLY_RIGHT:
            return found
        narrow = screen_narrow(part) if _size(part) <= _LARGEST_WHOLE else None
        return narrow or screen_matmul(part) or screen_convolution(part)
    except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError):
        return None  # a malformed call, of which the replay will say so


def _in_slabs(cut: Cut, size: int) -> Judgement:
    judged = ((slab, judge_part(slab.part)) for slab in cut.slabs(size))
    slab, worst = max(judged, key=lambda entry: (entry[1].score, entry[1].error or 0))
    return dataclasses.replace(worst, part=cut.part, slab=slab) if worst.part else worst


def _screen(cut: Cut) -> Judgement | None:
    """Replays slab by slab, in cache, under a budget that is at most that of a whole replay."""
    if not all(value.dtype.is_floating_point for value in cut.part.output_values):
        return None
    found: dict[int, list[Sums]] = {at: [] for at in cut.part.outputs}
    for part, _ in cut.slabs(_SCREENED):
        want = {at: _widened(exact) for at, exact in replay(part).items()}
        got = {at: part.op.output_values[at].peek() for at in part.outputs}
        if any(at not in want or want[at].shape != got[at].shape for at in got):
            return None
        # One slab is enough to tell how large the error of correct rounding is.
        if all(found[at] and found[at][-1].apart and _is_rounded(got[at], want[at]) for at in got):
            continue
        for at, sums in _slab_sums(part, got, want).items():
            if sums.peak == math.inf:
                return None
            found[at].append(sums)
    worst = _worst(total(pieces).judgement(cut.part) for pieces in found.values())
    return worst if worst.score <= PLAINLY_RIGHT else None


def _is_rounded(got: Tensor, want: Tensor) -> bool:
    """Correctly, or in float32 and wider, by a quarter of the least budget."""
    if is_bitwise_equal(got, rounded := want.to(got.dtype)):
        return True
    if got.dtype.itemsize < 4:
        return False
    allowed = rounded.abs().mul_(working_unit(got.dtype) / 4)
    return bool(allowed.sub_((got - rounded).abs_()).min() >= 0)


def _slab_sums(part: Part, got: Outputs, want: Outputs) -> dict[int, Sums]:
    spread = {at: least_spread(part, at, want[at]) for at in want}
    found = {at: sums_of(part, at, got[at], want[at], spread[at]) for at in want}
    if _worst(sums.judgement(part) for sums in found.values()).score > PLAINLY_RIGHT:
        for at, change in conditioning(part, want).items():
            if not is_elementary(part.op):
                change = pooled(change, spread[at], across_rows=False)
            found[at] = sums_of(part, at, got[at], want[at], change)
    return found


def _judge_dropout(op: Op) -> Judgement:
    """Whatever it drew, it must apply that mask, and the mask must keep about the right share."""
    if (
        obstacle(op)
        or len(op.output_values) != 2
        or type(op.arguments.get("p")) not in (int, float)
    ):
        return Judgement(0.0)
    part, (out, mask) = Part(op, None, (0,)), op.output_values
    if (judgement := judge_part(part)).is_wrong or not out.numel:
        return judgement
    share, wanted = (
        float(dropout.kept(mask.peek(), out.shape).double().mean()),
        1 - op.arguments["p"],
    )
    # Eight standard errors, a few elements, and the probability's own rounding.
    allowed = (
        8 * math.sqrt(abs(wanted * (1 - wanted)) / out.numel) + 12 / out.numel + unit(out.dtype)
    )
    text = f"It should keep about {percent(wanted)} of the elements, but keeps {percent(share)}."
    return Judgement(abs(share - wanted) / allowed, part, 0, out.peek(), broken_identity=text)


def _judge_factors(part: Part) -> Iterator[Judgement]:
    op = part.op
    if unique := UNIQUE_OUTPUTS.get(op.name):
        yield judge_part(Part(op, None, unique))
    factors = [as_float64(value.peek()) for value in op.output_values]
    size = max(op.input_values[0].shape[-2:])
    allowed = output_unit(part, 0) * (4 + math.sqrt(size))
    arguments = bind(part, Value.peek, wide=True)
    try:
        identities = list(IDENTITIES[op.name](arguments, *factors))
    except (IndexError, KeyError, RuntimeError, TypeError):
        raise CannotReplay("malformed arguments") from None
    for position, rule, got, want in identities:
        if (error := gap(want, got)) > allowed and want.isfinite().all():
            text = (
                f"From its own inputs, {rule}, but that is off by {number(error)} in relative L2."
            )
            yield Judgement(error / allowed, part, position, want, broken_identity=text)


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
        return _worst(scored)
    return _with_budget(part, {at: got[at] for at in live}, {at: _widened(want[at]) for at in live})


def _are_equal(got: Tensor, want: Tensor) -> bool:
    return got.dtype == want.dtype and is_bitwise_equal(got, want)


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
        return Judgement(0.0, error=gap(want, got))
    error = (as_float64(got) - as_float64(want)).abs().nan_to_num(math.inf, math.inf)
    element = index_of_largest((error + 1e-300).masked_fill(~wrong, 0))
    allowed = atol + rtol * float(as_float64(want[element]).abs().nan_to_num(0, 0))
    allowed = allowed if rtol else 0.0
    return Judgement(math.inf, part, position, want, element, allowed, error=gap(want, got))


def _with_budget(part: Part, got: Outputs, want: Outputs) -> Judgement:
    """Tries cheaper and stricter budgets first: nearly every op passes the first."""
    spread: dict[int, Tensor | float] = {at: least_spread(part, at, want[at]) for at in want}

    def rate(outputs: Outputs) -> Judgement:
        return _worst(excess(part, at, outputs[at], want[at], spread[at]) for at in want)

    if (judgement := rate(got)).score <= PLAINLY_RIGHT:
        return judgement
    for at, change in conditioning(part, want).items():
        spread[at] = (
            change.clamp_min(spread[at]) if is_elementary(part.op) else pooled(change, spread[at])
        )
    if (judgement := rate(got)).is_wrong and may_jump(part.op):
        for at, change in jumps(part, want).items():
            spread[at] = change.clamp_min(spread[at])
        judgement = rate(got)
    if judgement.is_wrong and (slack := inner_slack(part, want)):
        judgement = rate(got | {at: _drawn_in(got[at], want[at], by) for at, by in slack.items()})
    if 1 < judgement.score < _excusable_score(part):
        try:
            stock = replay(part, wide=False)
        except CannotReplay:
            return judgement
        if all(at in stock and stock[at].shape == want[at].shape for at in want):
            excuse = 3 * min(rate(stock).score, _STOCK_EXCUSES)
            if excuse >= judgement.score:
                return Judgement(judgement.score / excuse, error=judgement.error)
    return judgement


def _drawn_in(got: Tensor, want: Tensor, slack: Tensor) -> Tensor:
    """Moved towards `want`, by up to `slack`."""
    error = (as_float64(got) - want).nan_to_num(0, 0, 0)
    return (as_float64(got) - error.clamp(-slack, slack)).to(got.dtype)


def _excusable_score(part: Part) -> float:
    """In 16 bits a high score is several percent, which only a known habit can excuse."""
    if is_formula(part.op):
        return 0
    is_habit = traits.functional_name(part.op.name) in replayable.NARROW_THROUGHOUT
    return _STOCK_EXCUSES if is_habit or is_wide(part) else _STOCK_EXCUSES_NARROW
