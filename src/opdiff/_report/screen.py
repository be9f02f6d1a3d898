"""The one-screen report."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opdiff._findings import (
    SIDES,
    Confirmation,
    Drift,
    Finding,
    Metrics,
    Outcome,
    Side,
    Token,
    Unpaired,
)
from opdiff._judge.metrics import Tolerance
from opdiff._judge.wording import distinguished, number, percent
from opdiff._report.compiled import compiled_facts
from opdiff._report.environments import Differences, bearing_on
from opdiff._report.remedies import remedy
from opdiff._report.text import counted, paragraph, printable, table
from opdiff._trace import Frame

_OTHER_FINDINGS = 5
_UNPAIRED_NAMES = 3
_DRIFT_STEPS = 6
_SETTINGS = 5


class Context(NamedTuple):
    traces: Mapping[Side, Path]
    tolerance: Tolerance
    on: str | None
    confirmation: Confirmation | None
    environments: Differences


def render(outcome: Outcome, context: Context) -> str:
    if outcome.findings:
        culprit = outcome.findings[0]
        blocks = [
            [_divergence_headline(culprit, outcome)],
            _place(culprit),
            _explanation(culprit, context.confirmation) + _environments(culprit, context),
            _token(outcome.token),
            _other_findings(outcome.findings[1:]),
            _coverage(outcome) + _caveats(outcome) + _next(culprit, context),
        ]
    else:
        blocks = [
            [_quiet_headline(outcome, context)],
            _drift(outcome),
            _token(outcome.token),
            _coverage(outcome) + _caveats(outcome),
        ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _divergence_headline(culprit: Finding, outcome: Outcome) -> str:
    total = outcome.trace_lengths[culprit.side]
    whose = " of the reference" if culprit.side == "reference" else ""
    call = "" if culprit.call is None else f", call {culprit.call} of the model"
    when = f"step {culprit.step}, {culprit.phase}{call}"
    return f"DIVERGED at op {culprit.index:,} of {total:,}{whose} ({when}): {culprit.cause}"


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
    given = (
        f"{name}={number(x, 3)}" for name, x in context.tolerance._asdict().items() if x is not None
    )
    within = ", ".join(given) or "rounding"
    return f"MATCH: {ops} compared, {coverage.identical:,} identical, the rest within {within}"


def _line(frame: Frame) -> str:
    return printable(f"{frame}   {frame.code}".rstrip())


def _place(finding: Finding) -> list[str]:
    module = f"  in {finding.module}" if finding.module else ""
    lines = ["  " + printable(f"{finding.op}{module}")]
    lines.append("  " + (_line(finding.source) if finding.source else "(no line outside torch)"))
    if finding.user_source:
        lines.append(f"  called from {_line(finding.user_source)}")
    return lines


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
    for kind, counts in (
        ("NaNs", (metrics.candidate_nans, metrics.reference_nans)),
        ("Infinities", (metrics.candidate_infinities, metrics.reference_infinities)),
    ):
        if any(counts):
            facts.append(f"{kind}: {counts[0]:,} against {counts[1]:,}.")
    return " ".join(facts)


def _explanation(finding: Finding, confirmation: Confirmation | None) -> list[str]:
    lines = paragraph(finding.message)
    if finding.metrics and finding.cause != "kernel":
        lines += paragraph(_between_sides(finding.metrics))
    lines += compiled_facts(finding)
    if finding.count > 1:
        spread = f", in {len(finding.modules)} modules" if len(finding.modules) > 1 else ""
        where = "" if finding.cause == "random" else " at this line"
        lines += paragraph(f"This happens {finding.count:,} times{where}{spread}.")
    lines += paragraph(f"Remedy: {remedy(finding)}")
    return lines + (paragraph(confirmation.message) if confirmation else [])


def _environments(finding: Finding, context: Context) -> list[str]:
    def shown(setting: object) -> str:
        return "unset" if setting is None else str(setting)[:60]

    found = list(bearing_on(finding, context.environments).items())[:_SETTINGS]
    listed = (f"{name} {shown(mine)} against {shown(theirs)}" for name, (theirs, mine) in found)
    return paragraph(f"The candidate's environment differs: {'; '.join(listed)}.") if found else []


def _token(token: Token | None) -> list[str]:
    if token is None:
        return []
    row = f" in batch row {token.row}" * bool(token.row)
    text = (
        f"First differing token: number {token.call}{row}, counting the model's calls from 0. The "
        f"reference picks {token.reference} and the candidate {token.candidate}"
    )
    if token.reference_margin is not None and token.candidate_margin is not None:
        margins = number(token.reference_margin), number(token.candidate_margin)
        text += f", by logit margins of {margins[0]} and {margins[1]}"
    return paragraph(f"{text}. `record --follow` keeps later tokens comparable.")


def _other_findings(findings: Sequence[Finding]) -> list[str]:
    if not findings:
        return []
    rows = [
        [
            finding.cause,
            finding.op + (f" x{finding.count:,}" if finding.count > 1 else ""),
            finding.module,
            str(finding.source or ""),
            f"({finding.side}, step {finding.step}, {finding.phase})",
        ]
        for finding in findings[:_OTHER_FINDINGS]
    ]
    rest = len(findings) - len(rows)
    more = [f"    and {rest:,} more, which --json lists"] if rest else []
    return [f"  {counted(len(findings), 'other finding')}:", *table(rows, "    "), *more]


def _drift_of(drift: Drift) -> str:
    named = (("outputs", drift.output), ("gradients", drift.gradients))
    return ", ".join(f"{name} {number(gap)}" for name, gap in named if gap is not None)


def _drift(outcome: Outcome) -> list[str]:
    steps = outcome.drift
    if not any(drift.output or drift.gradients for drift in steps):
        return []
    if len(steps) == 1:
        lines = [f"  The results drifted, in relative L2: {_drift_of(steps[0])}."]
    else:
        shown = sorted(
            {round(n * (len(steps) - 1) / (_DRIFT_STEPS - 1)) for n in range(_DRIFT_STEPS)}
        )
        rows = [[f"step {steps[at].step}", _drift_of(steps[at])] for at in shown]
        lines = ["  The results drifted, in relative L2:", *table(rows, "    ")]
    if shares := outcome.contributions[:3]:
        rows = [[f"{100 * s.share:3.0f}%", s.op, str(s.source or "")] for s in shares]
        lines += ["  The rounding that adds most to the outputs' drift:", *table(rows, "    ")]
    return lines


def _coverage(outcome: Outcome) -> list[str]:
    coverage, facts = outcome.coverage, []
    if outcome.findings:
        facts.append(f"Ops that agree before it: {outcome.agreeing_before:,}.")
        if outcome.inheriting:
            facts.append(f"Ops that inherit an error: {outcome.inheriting:,}.")
    if coverage.skipped:
        reasons = (f"{count:,} ({reason})" for reason, count in coverage.skipped.items())
        facts.append(f"Not compared: {', '.join(reasons)}.")
    if coverage.not_replayed:
        names = ", ".join(list(coverage.not_replayed)[:_UNPAIRED_NAMES])
        total = sum(coverage.not_replayed.values())
        facts.append(
            f"Compared only with the other side, having no float64 reference: {total:,} ({names})."
        )
    lines = paragraph(" ".join(facts))
    for side in SIDES:
        if groups := [group for group in outcome.unpaired if group.side == side]:
            lines += paragraph(_unpaired(side, groups), hanging="  ")
    return lines


def _unpaired(side: Side, groups: list[Unpaired]) -> str:
    counts: Counter[str] = Counter()
    for group in groups:
        counts[group.op] += group.count
    listed = [name + f" x{n:,}" * (n > 1) for name, n in counts.most_common(_UNPAIRED_NAMES)]
    listed += ["..."] * (len(counts) > _UNPAIRED_NAMES)
    start = f", from {groups[0].source}" if groups[0].source else ""
    return f"Unpaired, only in the {side}: {counts.total():,} ({', '.join(listed)}){start}."


def _caveats(outcome: Outcome) -> list[str]:
    notes = [f"Note: {note}" for note in outcome.notes[:4]]
    sentences = (text if text.endswith(".") else f"{text}." for text in (*outcome.doubts, *notes))
    return [line for sentence in sentences for line in paragraph(sentence, hanging="  ")]


def _next(culprit: Finding, context: Context) -> list[str]:
    if culprit.side not in context.traces:
        return []
    command = ["show", str(context.traces[culprit.side]), "--op", str(culprit.index)]
    is_reproducible = culprit.cause == "kernel" or (
        culprit.cause == "compiler" and "fused_ops" in culprit.details
    )
    if is_reproducible and len(context.traces) == 2:
        command = ["repro", *map(str, context.traces.values()), "-o", "repro.py"]
    return [printable(f"  Next: opdiff {shlex.join(command)}")]


def difference_table(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Every pair that is not identical, from the `differences` of `Report.to_dict()`."""
    cells = [["op", "name", "module", "abs", "rel", "ULPs", "1-cosine", "off", "NaN", "inf"]]
    for row in rows:
        metrics: dict[str, float] = row["metrics"]  # type: ignore[assignment]
        errors = (
            number(float(metrics[name])) for name in ("max_abs_error", "max_rel_error", "max_ulps")
        )
        cells.append([
            str(row["candidate_index"]),
            str(row["op"]),
            str(row["module"]),
            *errors,
            "" if metrics["cosine"] is None else number(1 - metrics["cosine"]),
            percent(metrics["share_off"]),
            f"{metrics['reference_nans']}/{metrics['candidate_nans']}",
            f"{metrics['reference_infinities']}/{metrics['candidate_infinities']}",
        ])  # fmt: skip
    return table(cells, "")
