"""`kernel`: given its own inputs, the op's result is wrong."""

import dataclasses
import math
from collections.abc import Sequence
from operator import add
from typing import Any

from opdiff._blame.ledger import Ledger
from opdiff._check.kernels import Check
from opdiff._check.replay import replay
from opdiff._check.scoring import Judgement
from opdiff._evidence.metrics import Tolerance, measure
from opdiff._evidence.rounding import working_unit
from opdiff._findings import Finding, Metrics
from opdiff._findings.wording import distinguished, number, other, percent
from opdiff._match.pairs import Pair
from opdiff._ops import traits
from opdiff._ops.choices import CHOICES
from opdiff._ops.numbers import as_comparable, unit
from opdiff._trace.sketches import SKETCHED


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
        error = dataclasses.replace(  # the worst for its budget, which the message names
            error,
            worst_index=_in_whole(judgement, judgement.element),
            worst_reference=as_comparable(exact[judgement.element]).item(),
            worst_candidate=as_comparable(got[judgement.element]).item(),
        )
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


def wrong_kernel(checks: Sequence[Check], pair: Pair | None, ledger: Ledger) -> Finding | None:
    """For the worst of the sides that are wrong, unless both are wrong in one way."""
    check = max((c for c in reversed(checks) if c.is_wrong), key=lambda each: each.score)
    subject, rival = f"The {check.side}'s kernel", other(check.side)
    if pair is None:
        return kernel_finding(check, subject, f"The {rival} does not run this op.")
    theirs = next(each for each in checks if each is not check)
    closing = f"The {rival} is right." if theirs.judgement else f"The {rival}'s cannot be replayed."
    closing = f"The {rival}'s is wrong too, in another way." if theirs.is_wrong else closing
    if pair.worst and not pair.worst[1].is_exact and pair.gap < math.inf:
        closing = f"The two sides' outputs are {pair.worst[1]}."
    found = kernel_finding(check, subject, closing, metrics=pair.metrics)
    could_be_wrong = theirs.is_wrong or theirs.obstacle == SKETCHED
    if could_be_wrong and _is_shared(found.error, pair):
        where = f"{check.op.name} at {check.op.source}"
        ledger.notes.append(f"{where} is inaccurate on both sides, in the same way.")
        return None
    return dataclasses.replace(found, details={**found.details, **pair.estimate})


def _is_shared(error: Metrics | None, pair: Pair) -> bool:
    """Whether the sides are so much closer to each other than to the truth that both are off."""
    if error is None or pair.worst is None or pair.gap == math.inf:
        return False
    values, apart = pair.worst
    is_closer = apart.relative < error.relative_l2 / 2
    if apart.is_exact:
        return is_closer
    if apart.relative * apart.rms * math.sqrt(error.elements) < error.max_abs_error / 2:
        return True
    # Otherwise one wrong element would hide behind the honest rounding of all the others.
    return is_closer and error.relative_l2 > 2 * max(unit(value.dtype) for value in values)
