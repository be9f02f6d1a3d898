"""What a report says, as sentences that the screen and the page each lay out in their own way."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opdiff._evidence.metrics import Tolerance
from opdiff._findings import (
    SIDES,
    Confirmation,
    Contribution,
    Finding,
    Metrics,
    Outcome,
    Place,
    ResultGap,
    Side,
    Token,
    Unpaired,
)
from opdiff._findings.wording import distinguished, number
from opdiff._printable import printable
from opdiff._report.environments import Differences, bearing_on
from opdiff._report.text import counted
from opdiff._trace.model import GRAPH_OUTPUTS

_UNPAIRED_NAMES = 3
_SETTINGS = 5
_KINDS = {
    "output": "output",
    "gradient": "gradient",
    "weight": "updated weight",
    "tensor": "unnamed tensor",
}
_ORIGINS = {
    "number": "Its number comes from here, for",
    "backward": "In the backward itself",
    "detached": "The gradient is cut at",
    "stale": "The update that it misses",
}
_PROOFS = {  # the weakest first
    "values": "Where other ops made them, they are as close as is allowed.",
    "twins": "Where other ops made them, they are equal in exact arithmetic.",
    "same ops": "The same ops made them from the same data.",
}


class Context(NamedTuple):
    traces: Mapping[Side, Path]
    tolerance: Tolerance
    on: str | None
    confirmation: Confirmation | None
    environments: Differences
    advice: Sequence[str] = ()  # an indented sentence, then the commands that it introduces


def headline(outcome: Outcome, context: Context) -> str:
    if outcome.findings:
        return _divergence_headline(outcome.findings[0], outcome)
    return _quiet_headline(outcome, context)


def _divergence_headline(culprit: Finding, outcome: Outcome) -> str:
    total = outcome.trace_lengths[culprit.side]
    where = " of the reference" if culprit.side == "reference" else ""
    call = "" if culprit.call is None else f", call {culprit.call} of the model"
    when = f"step {culprit.step}, {culprit.phase}{call}"
    where += "" if culprit.rank is None else f" on rank {culprit.rank}"
    return f"DIVERGED at op {culprit.index:,} of {total:,}{where} ({when}): {culprit.cause}"


def _quiet_headline(outcome: Outcome, context: Context) -> str:
    coverage = outcome.coverage
    ops = counted(coverage.compared, "op")
    if outcome.doubts:
        return f"INCONCLUSIVE: no finding in the {ops} compared, but that shows too little"
    if len(outcome.trace_lengths) == 1:
        where = f" on {printable(context.on)}" if context.on else ""
        return f"MATCH: {ops}{where} checked against float64, all within rounding"
    if outcome.basis:
        return f"MATCH: no finding in {ops}, {outcome.basis}"
    if coverage.identical == coverage.compared:
        return f"MATCH: {ops} compared, all identical"
    if _are_identical(outcome.results):
        return (
            f"MATCH: the results are identical ({ops} compared, {coverage.identical:,} identical)"
        )
    given = (
        f"{name}={number(x, 3)}" for name, x in context.tolerance._asdict().items() if x is not None
    )
    within = ", ".join(given) or "rounding"
    return f"MATCH: {ops} compared, {coverage.identical:,} identical, the rest within {within}"


def _are_identical(results: Sequence[ResultGap]) -> bool:
    return bool(results) and all(each.shown_by == "identical" for each in results)


def results(outcome: Outcome) -> str:
    """Which were compared, why they are the same quantities, and how far apart they are."""
    if not outcome.results:
        return ""
    kinds = Counter(each.kind for each in outcome.results)
    listed = ", ".join(counted(count, _KINDS[kind]) for kind, count in kinds.items())
    if _are_identical(outcome.results):
        return f"Results compared: {listed}. All are identical."
    proofs = {each.shown_by for each in outcome.results}
    proof = next(text for name, text in _PROOFS.items() if name in proofs)
    worst = max(outcome.results, key=lambda each: each.relative_l2 or 0)
    furthest = f" The furthest apart is `{worst.name}`, by {number(worst.relative_l2 or 0)}."
    return f"Results compared: {listed}. {proof}{furthest * bool(worst.relative_l2)}"


def log_probabilities(outcome: Outcome) -> str:
    return " ".join(
        f"As log-probabilities, `{each.name}` differs by {number(each.mean_gap)} a token, over "
        f"{counted(each.tokens, 'token')}, and by {number(each.largest_gap)} at token "
        f"{each.worst_token}. The KL divergence is {'about ' * each.is_estimate}{number(each.kl)}."
        for each in outcome.log_probabilities
    )


def rounding_of(share: Contribution) -> tuple[str, str]:
    """What rounds, and where."""
    if share.quantised:
        return "quantising", share.quantised
    return "compiled code" if share.op == GRAPH_OUTPUTS else share.op, str(share.source or "")


def whose(finding: Finding) -> str:
    return finding.side if finding.rank is None else f"{finding.side}, rank {finding.rank}"


def places(finding: Finding) -> list[tuple[str, Place]]:
    """The other lines to read, each with its title."""
    counterpart, origin = finding.counterpart, finding.origin
    found = [(f"Instead, on the {counterpart.side}", counterpart)] if counterpart else []
    if counterpart and (counterpart.op, counterpart.source) == (finding.op, finding.source):
        found = []
    title = _ORIGINS.get(finding.details.get("origin", ""), "Its operand comes from")
    return found + ([(title, origin)] if origin else [])


def explanation(finding: Finding) -> list[str]:
    if finding.metrics and finding.cause != "kernel":
        return [finding.message, _between_sides(finding.metrics)]
    return [finding.message]


def _between_sides(metrics: Metrics) -> str:
    candidate, reference = distinguished(metrics.worst_candidate, metrics.worst_reference)
    facts = [
        f"Worst element {list(metrics.worst_index)}: {candidate} against the reference's",
        f"{reference}.",
        f"Largest error: {number(metrics.max_abs_error)} absolute, {number(metrics.max_rel_error)} "
        f"relative, {number(metrics.max_ulps, 3)} ULPs.",
    ]
    if metrics.cosine is not None:
        facts.append(f"Cosine {metrics.cosine:.6f}.")
    for kind, found in (
        ("NaNs", (metrics.candidate_nans, metrics.reference_nans)),
        ("Infinities", (metrics.candidate_infinities, metrics.reference_infinities)),
    ):
        if any(found):
            facts.append(f"{kind}: {found[0]:,} against {found[1]:,}.")
    return " ".join(facts)


def repeats(finding: Finding) -> str:
    if finding.count == 1:
        return ""
    spread = f", in {len(finding.modules)} modules" if len(finding.modules) > 1 else ""
    where = "" if finding.cause == "random" else " at this line"
    return f"This happens {finding.count:,} times{where}{spread}."


def settings_behind(finding: Finding, context: Context) -> str:
    def shown(setting: object) -> str:
        return "unset" if setting is None else str(setting)[:60]

    found = list(bearing_on(finding, context.environments).items())[:_SETTINGS]
    listed = (f"{name} {shown(mine)} against {shown(theirs)}" for name, (theirs, mine) in found)
    return f"The candidate's environment differs: {'; '.join(listed)}." if found else ""


def first_token(token: Token | None) -> str:
    if token is None:
        return ""
    row = f" in batch row {token.row}" * bool(token.row)
    text = (
        f"First differing token: number {token.call}{row}, counting the model's calls from 0. The "
        f"reference picks {token.reference} and the candidate {token.candidate}"
    )
    if token.reference_margin is not None and token.candidate_margin is not None:
        margins = number(token.reference_margin), number(token.candidate_margin)
        text += f", by logit margins of {margins[0]} and {margins[1]}"
    return f"{text}. `record --follow` keeps later tokens comparable."


def counts(outcome: Outcome) -> str:
    return f"{progress(outcome)} {left_out(outcome)}".strip()


def progress(outcome: Outcome) -> str:
    if not outcome.findings:
        return ""
    inheriting = f" Ops that inherit an error: {outcome.inheriting:,}." * bool(outcome.inheriting)
    return f"Ops that agree before it: {outcome.agreeing_before:,}.{inheriting}"


def left_out(outcome: Outcome) -> str:
    coverage, facts = outcome.coverage, []
    if coverage.skipped:
        reasons = (f"{count:,} ({reason})" for reason, count in coverage.skipped.items())
        facts.append(f"Not compared: {', '.join(reasons)}.")
    if coverage.not_replayed:
        names = ", ".join(list(coverage.not_replayed)[:_UNPAIRED_NAMES])
        total = sum(coverage.not_replayed.values())
        facts.append(
            f"Compared only with the other side, having no float64 reference: {total:,} ({names})."
        )
    return " ".join(facts)


def unpaired(outcome: Outcome) -> list[str]:
    by_side = {side: [group for group in outcome.unpaired if group.side == side] for side in SIDES}
    return [_unpaired(side, groups) for side, groups in by_side.items() if groups]


def _unpaired(side: Side, groups: list[Unpaired]) -> str:
    names: Counter[str] = Counter()
    for group in groups:
        names[group.op] += group.count
    listed = [name + f" x{n:,}" * (n > 1) for name, n in names.most_common(_UNPAIRED_NAMES)]
    listed += ["..."] * (len(names) > _UNPAIRED_NAMES)
    start = f", from {groups[0].source}" if groups[0].source else ""
    return f"Unpaired, only in the {side}: {names.total():,} ({', '.join(listed)}){start}."


def finished(text: str) -> str:
    return text if text.endswith(".") else f"{text}."


def next_command(culprit: Finding, context: Context) -> str:
    if culprit.side not in context.traces:
        return ""
    command = ["show", str(context.traces[culprit.side]), "--op", str(culprit.index)]
    is_reproducible = culprit.cause == "kernel" or (
        culprit.cause == "compiler" and "fused_ops" in culprit.details
    )
    if is_reproducible and "launch" not in culprit.details and len(context.traces) == 2:
        command = ["repro", *map(str, context.traces.values()), "-o", "repro.py"]
    return f"opdiff {shlex.join(command)}"
