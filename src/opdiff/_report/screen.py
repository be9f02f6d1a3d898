"""The one-screen report."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdiff._findings import Drift, Finding, Outcome, Place
from opdiff._findings.wording import number, percent
from opdiff._printable import printable
from opdiff._report import compiled, sentences
from opdiff._report.remedies import remedy
from opdiff._report.sentences import Context
from opdiff._report.text import counted, paragraph, table
from opdiff._trace import Frame

_OTHER_FINDINGS = 5
_DRIFT_STEPS = 6
_COMPILED_OPS = 8
_NOTES = 4


def render(outcome: Outcome, context: Context, verbose: bool = False) -> str:
    token = _paragraphs(
        [sentences.log_probabilities(outcome), sentences.first_token(outcome.token)]
    )
    blocks = [[sentences.headline(outcome, context)]]
    if outcome.findings:
        culprit = outcome.findings[0]
        command = sentences.next_command(culprit, context)
        blocks += [
            _place(culprit),
            _explanation(culprit, context),
            token,
            _other_findings(outcome.findings[1:], verbose),
            _coverage(outcome, verbose) + [printable(f"  Next: {command}")] * bool(command),
        ]
    else:
        blocks += [
            paragraph(sentences.results(outcome)) + _drift(outcome),
            token,
            _coverage(outcome, verbose),
        ]
    blocks.append(list(context.advice))
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _line(frame: Frame) -> str:
    return printable(f"{frame}   {frame.code}".rstrip())


def _place(finding: Finding) -> list[str]:
    lines = _op_at(finding, "")
    for title, place in sentences.places(finding):
        lines += ["", *_op_at(place, f"{title}: ")]
    return lines


def _op_at(place: Finding | Place, title: str) -> list[str]:
    module = f"  in {place.module}" if place.module else ""
    lines = ["  " + printable(f"{title}{place.op}{module}")]
    lines.append("  " + (_line(place.source) if place.source else "(no line outside torch)"))
    if place.user_source:
        lines.append(f"  called from {_line(place.user_source)}")
    return lines


def _explanation(finding: Finding, context: Context) -> list[str]:
    opening = [*sentences.explanation(finding), *compiled.facts(finding)]
    closing = [
        sentences.repeats(finding),
        f"Remedy: {remedy(finding)}",
        context.confirmation.message if context.confirmation else "",
        sentences.settings_behind(finding, context),
    ]
    return _paragraphs(opening) + _compiled_ops(finding) + _paragraphs(closing)


def _paragraphs(texts: Sequence[str], hanging: str = "") -> list[str]:
    return [line for text in texts for line in paragraph(text, hanging=hanging)]


def _compiled_ops(finding: Finding) -> list[str]:
    opening, ops = compiled.ops_involved(finding)
    rows = [
        [
            op["op"],
            str(op["source"] or op["module"]),
            op["source"].code[:50] if op["source"] else "",
        ]
        for op in ops[-_COMPILED_OPS:]
    ]
    rest = len(ops) - len(rows)
    more = [f"    {rest:,} before these, which --json lists"] * (rest > 0)
    return paragraph(opening) + more + table(rows, "    ")


def _other_findings(findings: Sequence[Finding], verbose: bool) -> list[str]:
    if not findings:
        return []
    rows = [
        [
            finding.cause,
            finding.op + (f" x{finding.count:,}" if finding.count > 1 else ""),
            finding.module,
            str(finding.source or ""),
            f"({sentences.whose(finding)}, step {finding.step}, {finding.phase})",
        ]
        for finding in findings[: None if verbose else _OTHER_FINDINGS]
    ]
    rest = len(findings) - len(rows)
    more = [f"    and {rest:,} more, which --verbose lists"] if rest else []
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
        rows = [[f"{int(100 * s.share + 1e-6):3}%", *sentences.rounding_of(s)] for s in shares]
        lines += ["  The rounding that adds most to the drift:", *table(rows, "    ")]
    return lines


def _coverage(outcome: Outcome, verbose: bool) -> list[str]:
    """By default, only what bears on the verdict: what a match leaves out, and any doubt."""
    culprit = next(iter(outcome.findings), None)
    counts = [sentences.progress(outcome)] * verbose
    counts += [sentences.left_out(outcome)] * (verbose or not culprit)
    has_no_partner = (
        culprit is not None and culprit.cause == "structure" and not culprit.counterpart
    )
    is_open = verbose or has_no_partner or outcome.verdict == "inconclusive"
    notes = [f"Note: {note}" for note in outcome.notes[: None if verbose else _NOTES]]
    if rest := len(outcome.notes) - len(notes):
        notes.append(f"--verbose has {counted(rest, 'more note')}")
    caveats = sentences.unpaired(outcome) * is_open
    caveats += map(sentences.finished, (*outcome.doubts, *notes))
    return paragraph(" ".join(counts).strip()) + _paragraphs(caveats, hanging="  ")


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


def estimate_table(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Every pair that is not identical, from the `estimates` of `to_dict()`."""
    cells = [["op", "name", "module", "relative L2, estimated", "at least", "at most"]]
    for row in rows:
        figures = (number(float(row[name])) for name in ("relative_l2", "low", "high"))
        cells.append([str(row["candidate_index"]), row["op"], row["module"], *figures])
    return table(cells, "")
