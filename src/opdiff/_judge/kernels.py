"""Turns a failed replay into a `kernel` finding."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import add
from typing import Any

from opdiff._findings import Finding, Side
from opdiff._judge.budget import working_unit
from opdiff._judge.metrics import Tolerance, is_all_finite, measure
from opdiff._judge.modes import review
from opdiff._judge.rating import judge_op
from opdiff._judge.replay import CannotReplay, replay
from opdiff._judge.scoring import Judgement
from opdiff._judge.wording import distinguished, number, percent
from opdiff._ops import traits
from opdiff._ops.choices import CHOICES
from opdiff._ops.numbers import as_comparable
from opdiff._trace import Op


@dataclass(frozen=True, slots=True)
class Check:
    """What replay says of one op on one side: a judgement, or why there is none.

    `notes` names a mode of the device, such as TF32, that bears on the judgement.
    """

    side: Side
    op: Op
    judgement: Judgement | None
    obstacle: str = ""
    notes: tuple[str, ...] = ()

    @property
    def is_wrong(self) -> bool:
        return self.judgement is not None and self.judgement.is_wrong

    @property
    def score(self) -> float:
        return self.judgement.score if self.judgement else 0.0


def check_kernel(side: Side, op: Op, environment: Mapping[str, Any] | None = None) -> Check:
    """Given the environment that the op ran in, its device's modes are no fault."""
    try:
        judgement, note = judge_op(op), ""
        if judgement.is_wrong and environment is not None:
            judgement, note = review(op, judgement, environment)
        return Check(side, op, judgement, notes=(note,) if note else ())
    except CannotReplay as reason:
        return Check(side, op, None, str(reason))


def has_non_finite_input(op: Op) -> bool:
    inputs = traits.read_inputs(op).values()
    return not all(is_all_finite(value) for value in inputs if not value.skipped)


def kernel_finding(check: Check, subject: str, closing: str = "", **extras: Any) -> Finding:
    """`subject` names the wrong kernel, such as "The candidate's kernel"."""
    judgement, op = check.judgement, check.op
    assert judgement is not None and judgement.part is not None and judgement.exact is not None
    slab = judgement.slab
    value = (slab.part.op if slab else op).output_values[judgement.position]
    got, exact = value.peek(), judgement.exact
    details = {"output": judgement.position, "score": judgement.score}
    error = None
    if judgement.broken_identity:
        evidence = judgement.broken_identity
    elif got.shape != exact.shape:
        evidence = f"Its result should have shape {list(exact.shape)}, not {list(got.shape)}."
    elif traits.functional_name(op.name) in CHOICES and not value.dtype.is_floating_point:
        right = replay(judgement.part, wide=False)[judgement.position][judgement.element].item()
        evidence = (
            f"At {list(judgement.element)} it chose index {got[judgement.element].item()}, where "
            f"its own inputs give {right}."
        )
    else:
        rtol = 2 * working_unit(value.dtype)
        error = measure(exact, got, Tolerance(rtol, judgement.allowed if rtol else 0.0))
        evidence = _evidence(judgement, got, error.share_off)
        error = dataclasses.replace(error, worst_index=_in_whole(judgement, error.worst_index))
    if len(op.output_values) > 1:
        subject += f" (output {judgement.position})"
    message = f"{subject} is wrong. {evidence} {closing}".rstrip()
    return Finding.at(op, check.side, "kernel", message, error=error, details=details, **extras)


def _evidence(judgement: Judgement, got: Any, share_off: float) -> str:
    assert judgement.exact is not None
    element = judgement.element
    has, should = (as_comparable(tensor[element]).item() for tensor in (got, judgement.exact))
    is_text, should_text = distinguished(has, should)
    where = list(_in_whole(judgement, element))
    text = f"From its own inputs, element {where} should be {should_text}, but is {is_text}"
    if judgement.allowed and math.isfinite(apart := abs(has - should)):
        allowed = number(judgement.allowed, 1)
        text += f": off by {number(apart)}, where rounding explains about {allowed}"
    count = round(share_off * got.numel())
    extent = f"{percent(share_off)} of elements are" if count > 1 else "One element is"
    block = f" in the block of {list(got.shape)} around it" if judgement.slab else ""
    return f"{text}. {extent} off{block}."


def _in_whole(judgement: Judgement, element: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(add, judgement.slab.origin, element)) if judgement.slab else element
