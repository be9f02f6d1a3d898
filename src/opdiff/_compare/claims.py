"""The three claims of a match. Each is shown, refuted by a finding, or left as a doubt.

`Outcome.verdict` then says "match" only where there is neither.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opdiff._blame.detours import detour
from opdiff._blame.explanations import outside_tolerance
from opdiff._blame.growth import harm_by_estimate
from opdiff._blame.ledger import Ledger
from opdiff._blame.precision import Precision
from opdiff._blame.rules import Rules
from opdiff._blame.shares import contributions
from opdiff._blame.steering import Steered
from opdiff._blame.symptoms import ACCUMULATED
from opdiff._check.kernels import Checks
from opdiff._check.replay import ReplayFailed
from opdiff._compare.admitting import unlike_dumps
from opdiff._compare.beside import beside_the_results
from opdiff._evidence.distances import is_close
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Contribution, Finding, Side
from opdiff._findings.wording import number, other
from opdiff._graph.results import Result
from opdiff._graph.versions import Inputs, on_sides
from opdiff._match.estimating import Estimator
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._match.results import ResultPair, paired
from opdiff._match.twins import Twins
from opdiff._thresholds import BLUR, RUINED, SAME_PROGRAM
from opdiff._trace.schema import NONE


class Shown(NamedTuple):
    """The results that were held against each other, and whose rounding moved them apart."""

    results: list[ResultPair]
    contributions: tuple[Contribution, ...] = ()


def right_kernels(
    checks: Mapping[Side, Checks], ledger: Ledger, estimator: Estimator | None = None
) -> None:
    """The rules have reported the wrong ones. What is left is what could have hidden one."""
    for own in checks.values():
        ledger.notes += own.notes
        for name, why in own.failures.items():
            ledger.doubts.append(f"{name} could not be checked: {why}")
    if estimator and len(estimator.bounds) and not ledger.findings:
        usual, most = np.percentile(estimator.bounds, [50, 100]).tolist()
        ledger.notes.append(
            f"A fault under about {number(usual, 1)} of an op's output could go unseen, and "
            f"{'any' if most >= 1 else f'one under {number(most, 1)}'} in the least certain op"
        )


def same_program(links: Links, pairing: Pairing, ledger: Ledger) -> None:
    """Every result must be paired, or be an aside. No mismatch may go without a finding."""
    for side, result, why in pairing.unknown[:3]:
        ledger.doubts.append(f"The {side}'s {result.name} could not be compared: {why}")
    if pairing.mismatches and not (ledger.findings or ledger.doubts):
        side, result = next(reversed(pairing.mismatches[0].results.items()))
        ledger.doubts.append(
            f"The {side}'s {result.name} has no equal on the {other(side)}, and no op could be "
            "named as the reason"
        )
    if links.graphs["candidate"].has_gaps:
        pairs = int((links.partners["candidate"] != NONE).sum())
        if unlike := unlike_dumps(*links.traces, pairs):
            ledger.doubts += unlike
            ledger.findings[:] = [each for each in ledger.findings if each.cause == "kernel"]
    elif not (pairing.pairs or pairing.mismatches or pairing.unknown or pairing.is_one_run):
        ledger.doubts.append("No result of one run could be paired with a result of the other")
    if pairing.twins:
        _weigh_twins(links, pairing.twins, pairing.pairs, ledger)
    ledger.notes += () if ledger.findings else beside_the_results(links, pairing.pairs)
    for side in SIDES:
        if note := _what_is_quantised(links, side):
            ledger.notes.append(note)
        names = list(dict.fromkeys(result.name for own, result in pairing.asides if own == side))
        more = f" and {len(names) - 1:,} more" * (len(names) > 1)
        if names:
            ledger.notes.append(
                f"Only the {side} gives the {names[0]}{more}, which was not compared"
            )


def _what_is_quantised(links: Links, side: Side) -> str:
    weights = sum(each.restored is not None for each in links.leaves.quantised[side])
    first = min(links.leaves.quantisers[side], default=None)
    facts = [f"{weights:,} of the {other(side)}'s weights"] * bool(weights)
    facts += [] if first is None else [f"tensors at {links.graphs[side].trace[first].source}"]
    return f"The {side} quantises {' and '.join(facts)}, which counts as rounding" * bool(facts)


def _weigh_twins(links: Links, twins: Twins, pairs: list[ResultPair], ledger: Ledger) -> None:
    """Equal twins show no more than what they were computed from allows."""
    for side, own in twins.as_recorded.items():
        failed = ((at, why) for at, why in own.items() if isinstance(why, ReplayFailed))
        for index, why in itertools.islice(failed, 1):
            name = links.graphs[side].trace[index].name
            ledger.doubts.append(f"The {side}'s twin broke down at {name}: {why}")
    if (blur := twins.blur(value for pair in pairs for value in pair.values)) > SAME_PROGRAM:
        (ledger.doubts if blur > RUINED / BLUR else ledger.notes).append(
            f"The twins rest on recorded numbers that may be {number(blur, 1)} off, from ops that "
            "cannot be replayed or data that only one side has. A smaller difference between the "
            "programs could go unseen"
        )


def harmless_rounding(
    links: Links,
    pairing: Pairing,
    rules: Rules,
    tolerance: Tolerance,
    ledger: Ledger,
) -> Shown:
    if tolerance.is_given:
        _hold_to(tolerance, links, pairing, rules, ledger)
        return Shown(pairing.pairs)
    results = [r for r in pairing.pairs if not rules.faulty.reaches(_own_values(r))]
    if steered := rules.steered:
        last = steered.finding.step
        results = [r for r in results if r.step <= last] + _rivals(links, pairing, last)
    if not links.can_be_rerun:
        found = [] if ledger.findings else harm_by_estimate(links, results, ledger)
        ledger.findings += _with_steering(found, steered, ledger)
        return Shown(pairing.pairs)
    precision = Precision(links, results, ledger)
    found = precision.blame(_as_result(links, steered)) if steered and steered.values else []
    found = found or precision.findings(explains_drift=not (ledger.findings or steered))
    found = [detour(links, f) if f.details["how"] == ACCUMULATED else f for f in found]
    ledger.findings += map(rules.compiled.revise, _with_steering(found, steered, ledger))
    shown = [result for result in pairing.pairs if result not in precision.zeros]
    return Shown(shown, () if ledger.findings else contributions(precision.shares))


def _own_values(result: ResultPair) -> Inputs:
    return [(side, value) for side, value in on_sides(result.values) if side in result.sides]


def _hold_to(
    tolerance: Tolerance, links: Links, pairing: Pairing, rules: Rules, ledger: Ledger
) -> None:
    """A cast on one side may follow the last pair of ops."""
    for result in pairing.pairs:
        apart, op = result.apart, links.graphs["candidate"].writer(result.values[1])
        if not (apart and op and result.scales[0] == result.scales[1] and result.sides == SIDES):
            continue
        is_inherited = rules.faulty.reaches(_own_values(result))
        if not (is_inherited or is_close(result.values, apart, tolerance)):
            found = outside_tolerance(op, result.values, apart, tolerance)
            ledger.findings.append(rules.compiled.revise(found))


def _rivals(links: Links, pairing: Pairing, step: int) -> list[ResultPair]:
    """Results that would be one quantity, had rounding not steered the runs apart."""
    both = (list(each.results.values()) for each in pairing.mismatches if len(each.results) == 2)
    alike = ((a, b) for a, b in both if a.value.shape == b.value.shape and b.step <= step)
    return [paired(links.graphs, a, b, "values") for a, b in alike if b.kind != "state"]


def _as_result(links: Links, steered: Steered) -> ResultPair:
    assert steered.values is not None
    a, b = (
        Result("choice of a branch", "tensor", steered.finding.step, value)
        for value in steered.values
    )
    return paired(links.graphs, a, b, "same ops")


def _with_steering(found: list[Finding], steered: Steered | None, ledger: Ledger) -> list[Finding]:
    """The steering itself is the finding, unless the rounding behind it has been found."""
    if steered is None:
        return found
    event, is_skip = steered.finding, "skipped_step" in steered.finding.details
    if not found or (event.details["how"] == "overflow" and not is_skip):
        return [] if ledger.findings else [event]
    first, *rest = found
    if not is_skip or (first.side, first.step) != (event.side, event.step):
        return found
    skip = f"GradScaler therefore skips step {event.step} on the {event.side} only."
    details = {**first.details, "skipped_step": event.step}
    return [dataclasses.replace(first, message=f"{first.message} {skip}", details=details), *rest]
