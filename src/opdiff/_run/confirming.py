"""Plans a rerun with the culprit corrected, and says what it showed."""

from pathlib import Path

from opdiff._blame.damage import damage_between_sides
from opdiff._check.replay import plain_torch
from opdiff._findings import SIDES, Confirmation, Finding, Side
from opdiff._findings.wording import number, other
from opdiff._match.align import align
from opdiff._match.results import named_results
from opdiff._report import Report
from opdiff._run.correction import Plan
from opdiff._thresholds import RUINED
from opdiff._trace import Op, Trace
from opdiff._trace.arguments import positions

_CORRECTIONS = {
    "kernel": "this op computed in float64",
    "precision": "this op's result passed on unrounded",
    "argument": "the reference's argument",
    "input": "the reference's data",
    "random": "the reference's random numbers",
    "tolerance": "the reference's result for this op",
}


def plan_correction(culprit: Finding, traces: dict[Side, Path]) -> Plan | None:
    """None where the culprit is no single thing to replace."""
    was_cast_before = culprit.cause == "precision" and "tensor" in culprit.details
    if culprit.cause not in _CORRECTIONS or was_cast_before:
        return None
    argument = culprit.details.get("argument")

    def is_repeat(op: Op) -> bool:
        if culprit.cause == "random":
            return op.rng is not None
        if culprit.cause == "input":
            return op.source == culprit.source
        if argument:  # the backward op repeats the forward op's argument
            is_same = op.name in (culprit.op, f"{culprit.op}_backward")
            return is_same and op.source == culprit.source and argument in op.arguments
        in_step = culprit.cause != "precision" or op.step == culprit.step
        return in_step and (op.name, op.source, op.phase) == (
            culprit.op,
            culprit.source,
            culprit.phase,
        )

    with (
        Trace(traces["reference"]) as reference,
        Trace(traces["candidate"]) as candidate,
        plain_torch(),
    ):
        mine = SIDES.index(culprit.side)
        own, theirs = (reference, candidate)[mine], (candidate, reference)[mine]
        twins = {row[mine]: row[1 - mine] for row in align(reference, candidate)}
        ops = {op.index: twins.get(op.index) for op in own if is_repeat(op)}
        if culprit.cause not in ("kernel", "precision"):
            if (twin := ops.get(culprit.index)) is None:
                return None
            if argument and positions(
                [own[culprit.index].arguments[argument], theirs[twin].arguments[argument]]
            ):
                return None
    return Plan(culprit.cause, traces[culprit.side], traces[other(culprit.side)], ops, argument)


def cannot_confirm(culprit: Finding) -> Confirmation:
    return Confirmation(
        None, f"Not confirmed: this {culprit.cause} finding has no single thing to correct."
    )


def from_report(culprit: Finding, rerun: Report) -> Confirmation:
    opening = f"Rerun with {_CORRECTIONS[culprit.cause]}"
    if rerun.verdict == "match":
        return Confirmation(True, f"Confirmed. {opening}, the divergence is gone.")
    if left := rerun.culprit:
        where = f"{left.op} at {left.source}" if left.source else left.op
        return Confirmation(
            False, f"{opening}, the sides still diverge, now at {where} ({left.cause})."
        )
    return Confirmation(None, f"Not confirmed. {opening}, the program ended early.")


def from_results(culprit: Finding, traces: dict[Side, Path]) -> Confirmation:
    """For `precision`: ops that pass on unrounded values no longer follow from their inputs."""
    name = culprit.details.get("result")
    with (
        Trace(traces["reference"]) as reference,
        Trace(traces["candidate"]) as candidate,
        plain_torch(),
    ):
        results = [
            r
            for r in named_results(reference, candidate)
            if (r.name, r.step) == (name, culprit.step)
        ]
        left = [damage_between_sides(result) for result in results]
    if not left:
        return cannot_confirm(culprit)
    opening, gap = f"Rerun with {_CORRECTIONS['precision']}", number(max(left))
    if max(left) <= RUINED:
        return Confirmation(
            True, f"Confirmed. {opening}, the divergence is gone: the {name} differs by {gap}."
        )
    return Confirmation(False, f"{opening}, the sides still diverge: the {name} differs by {gap}.")
