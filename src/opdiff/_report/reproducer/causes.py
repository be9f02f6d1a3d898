"""The script for each cause of a divergence, or the reason why there is none."""

import dataclasses
import math

import torch

from opdiff._check.rating import judge_op
from opdiff._check.replay import CannotReplay, is_formula
from opdiff._errors import OpdiffError
from opdiff._evidence.constants import same_data
from opdiff._evidence.metrics import Tolerance, value_gap
from opdiff._findings import SIDES
from opdiff._match.pairs import Pair, ValuePair
from opdiff._match.results import named_results
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._report.remedies import remedy
from opdiff._report.reproducer import criteria
from opdiff._report.reproducer.criteria import Criterion, common_dtype
from opdiff._report.reproducer.culprit import Culprit
from opdiff._report.reproducer.rounding import rounding_script
from opdiff._report.reproducer.script import Script, callable_kernel
from opdiff._report.reproducer.shrinking import Shrinker, reduction, smallest_failure
from opdiff._report.reproducer.values import (
    device_of,
)
from opdiff._trace import Op
from opdiff._trace.arguments import positions

_NOW = 'f"now, with torch {torch.__version__} on {device}"'
_WHOLE = "The inputs are whole."


def script_for(culprit: Culprit, shrinker: Shrinker) -> Script:
    match culprit.finding.cause:
        case "kernel":
            try:
                return _kernel(culprit, shrinker)
            except CannotReplay as reason:
                raise _nothing(culprit, f"the op cannot be replayed ({reason})") from None
        case "precision":
            # With no harm from its own inputs, the op amplifies a difference, as a near tie does.
            harm = rounding_script(culprit, shrinker)
            return harm or _both_sides(culprit)
        case "argument":
            return _argument(culprit)
        case "input":
            return _input(culprit)
        case "tolerance":
            return _both_sides(culprit)
        case "random":
            raise _nothing(culprit, "the op is not wrong, it only draws other numbers")
    raise _nothing(culprit, "the runs do different things, and no single op fails")


def _nothing(culprit: Culprit, reason: str) -> OpdiffError:
    finding = culprit.finding
    return OpdiffError(
        f"There is nothing to reproduce: {reason}. The culprit is {finding.op} at "
        f"{finding.source} ({finding.cause}). {finding.message} {remedy(finding)}"
    )


def _is_callable(op: Op) -> bool:
    """Raises where `--import` would make it so."""
    if op.kind == "op" and callable_kernel(op) is None:
        if not op.name.startswith(("aten.", "prims.")) or is_formula(op):
            raise OpdiffError(
                f"A script cannot call {op.name}: it is not both defined and registered in this "
                "process. Give --import a file that imports its library and calls "
                "opdiff.register_op for it."
            )
        return False
    is_stored = not any(value.skipped for value in traits.read_inputs(op).values())
    return op.kind == "op" and op.rng is None and is_stored


def _kernel(culprit: Culprit, shrinker: Shrinker) -> Script:
    if not _is_callable(culprit.op):
        raise _nothing(culprit, "this torch has no such op")
    if judge_op(culprit.op).broken_identity:
        raise _nothing(culprit, "a factorisation has no single right result to store")
    op, not_live = smallest_failure(culprit.op, culprit.trace.environment, shrinker)
    judgement = judge_op(op)
    expected, criterion = criteria.for_kernel(judgement)
    recorded = op.output_values[judgement.position].peek()
    script = Script(device_of(op))
    script.summary += [
        f"torch.ops.{callable_kernel(op)} gives a wrong result.",
        f"{_origin_of_expected(op)} The script exits with 1 while the op is off, and otherwise 0.",
        _how_shrunk(reduction(culprit.op, op), not_live),
    ]
    script.define_call("run", op, judgement.position)
    script.define_test(criterion, common_dtype(recorded.dtype, expected.dtype))
    script.show_recorded(recorded, expected)
    script.steps.append(f"sys.exit(1 if differs({_NOW}, run(), expected) else 0)")
    return script


def _origin_of_expected(op: Op) -> str:
    if traits.is_exact(op) and not is_formula(op):
        return "`expected` is the same op on a CPU. It does no arithmetic, so it has one answer."
    source = "the op's formula" if is_formula(op) else "the same op"
    return (
        f"`expected` is {source} in float64, on a CPU, from contiguous copies of the same inputs. "
        "The tolerance allows for rounding."
    )


def _how_shrunk(shrunk: str | None, not_live: str | None) -> str:
    if not_live is None:
        if shrunk:
            return f"The inputs were shrunk {shrunk}, running the op at each step."
        return f"{_WHOLE} The op failed again when this script was written."
    unseen = f"The op failed in the recording, but {not_live} where this script was written."
    if not shrunk:
        return f"{_WHOLE} {unseen}"
    return (
        f"{unseen} So the inputs were cut {shrunk} along with the recorded output, without running "
        "it. A fault that depends on sizes may need the whole inputs: use opdiff repro --no-shrink."
    )


def _argument(culprit: Culprit) -> Script:
    pair = culprit.pair
    if pair is None or not pair.all_outputs or not all(map(_is_callable, pair.ops)):
        raise _nothing(culprit, "the op is not wrong, it is only given another argument")
    reference, candidate = pair.ops
    shown = max(pair.all_outputs, key=_distance)  # a momentum changes only the running statistics
    places = [op.output_values.index(value) for op, value in zip(pair.ops, shown, strict=True)]
    script = Script(device_of(candidate))
    # With the same tensors on both sides, any difference comes from the argument alone.
    name = culprit.finding.details["argument"]
    if shares_inputs := not positions([op.arguments.get(name) for op in pair.ops]):
        arguments = {**candidate.arguments, name: reference.arguments[name]}
        reference, places[0] = dataclasses.replace(candidate, arguments=arguments), places[1]
    script.summary += [
        f"torch.ops.{callable_kernel(candidate)} is called with different arguments.",
        f"Both calls get {'the same' if shares_inputs else 'their own'} tensors. The script exits "
        "with 1 while their results differ.",
        _WHOLE,
    ]
    script.define_call("run_reference", reference, places[0], "" if shares_inputs else "reference_")
    script.define_call("run_candidate", candidate, places[1])
    script.define_test(criteria.unequal(), common_dtype(*(v.dtype for v in shown)))
    script.require_device()
    script.steps.append(
        'sys.exit(1 if differs("candidate", run_candidate(), run_reference()) else 0)'
    )
    return script


def _distance(values: ValuePair) -> float:
    if any(value.skipped for value in values):
        return -1
    return value_gap(*values) if values[0].shape == values[1].shape else math.inf


def _input(culprit: Culprit) -> Script:
    values = next(
        (values for values in culprit.outside_data(culprit.pair) if not same_data(*values, 0)), None
    )
    if values is None:
        raise _nothing(culprit, "the op is not wrong, it is only given other data")
    reference, candidate = values
    coarsest = max(reference.dtype, candidate.dtype, key=unit)
    criterion = criteria.unequal()
    if reference.dtype != candidate.dtype and is_inexact(coarsest):
        lenient = criteria.not_close(2 * unit(coarsest), torch.finfo(coarsest).tiny)
        criterion = (
            lenient if lenient.is_failed_by(candidate.peek(), reference.peek()) else criterion
        )
    return _two_tensors(values, criterion, "A tensor differs before any op touches it.")


def _two_tensors(values: ValuePair, criterion: Criterion, title: str) -> Script:
    script, dtype = Script("cpu"), common_dtype(*(value.dtype for value in values))
    script.summary += [
        title,
        "The script runs no op. It compares the two recorded tensors, and exits with 1.",
        "The tensors are whole.",
    ]
    script.define_test(criterion, dtype)
    script.steps += [
        f"reference = {script.store('reference', values[0].peek(), dtype)}",
        f"candidate = {script.store('candidate', values[1].peek(), dtype)}",
        'sys.exit(1 if differs("candidate", candidate, reference) else 0)',
    ]
    return script


def _first_apart(culprit: Culprit, pairs: list[ValuePair]) -> tuple[ValuePair, Criterion] | None:
    details = culprit.finding.details
    tolerance = Tolerance(details.get("rtol"), details.get("atol"))
    for values in pairs:
        if any(value.skipped for value in values):
            continue
        criterion = criteria.not_close(*tolerance.resolved(*(value.dtype for value in values)))
        if not any(is_inexact(value.dtype) for value in values) and not tolerance.is_given:
            criterion = criteria.unequal()
        if criterion.is_failed_by(values[1].peek(), values[0].peek()):
            return values, criterion
    return None


def _both_sides(culprit: Culprit) -> Script:
    pair, is_callable = culprit.pair, _is_callable(culprit.op)
    found = _first_apart(culprit, pair.all_outputs) if pair else None
    if pair and found and is_callable and all(map(_is_callable, pair.ops)):
        return _two_calls(pair, *found)
    results = named_results(culprit.traces["reference"], culprit.traces["candidate"])
    written = [r.values for r in results if r.values[1].writer == culprit.finding.index]
    if found := found or _first_apart(culprit, written):
        return _two_tensors(*found, "An op that a script cannot run gives different results.")
    raise _nothing(culprit, "the op has no output that the other side has too")


def _two_calls(pair: Pair, values: ValuePair, criterion: Criterion) -> Script:
    script = Script(device_of(pair.candidate))
    script.summary += [
        f"torch.ops.{callable_kernel(pair.candidate)} gives different results on the two sides.",
        "`expected` is the reference's recorded output. Each side's call runs on its own recorded "
        "inputs, which may already differ. The script exits with 1 while the candidate's is off.",
        _WHOLE,
    ]
    for side, op, value in zip(SIDES, pair.ops, values, strict=True):
        script.define_call(f"run_{side}", op, op.output_values.index(value), f"{side}_")
    script.define_test(criterion, common_dtype(*(value.dtype for value in values)))
    script.show_recorded(values[1].peek(), values[0].peek())
    script.steps += [
        'failed = differs(f"candidate\'s call, now on {device}", run_candidate(), expected)',
        'differs(f"reference\'s call, now on {device}", run_reference(), expected)',
        "sys.exit(1 if failed else 0)",
    ]
    return script
