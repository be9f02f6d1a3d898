"""The public result of a comparison."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opdiff._destinations import write_text
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Confirmation, Coverage, Finding, Outcome, Side, Verdict
from opdiff._report import environments
from opdiff._report.parts import Part
from opdiff._report.remedies import remedy
from opdiff._report.screen import render
from opdiff._report.sentences import Context
from opdiff._report.spreadsheet import csv_text
from opdiff._report.subject import Subject
from opdiff._report.zoom import zoom_advice
from opdiff._trace import Frame, Trace

SCHEMA = 1


class Report:
    """What a comparison found. `print(report)` gives one screen; `to_dict()` gives everything.

    Attributes:
        traces: the path of each side's trace. Those that `run` has deleted are left out.
        confirmation: what a rerun with the culprit corrected showed, if there was one.

    Example:
        if report.verdict == "diverged":
            print(report.culprit.op, report.culprit.source.line)
    """

    def __init__(
        self,
        outcome: Outcome,
        traces: Mapping[Side, Trace],
        tolerance: Tolerance = Tolerance(),  # noqa: B008
        on: str | None = None,
    ) -> None:
        self.traces: dict[Side, Path] = {side: trace.path for side, trace in traces.items()}
        self.confirmation: Confirmation | None = None
        self._outcome, self._tolerance, self._on = outcome, tolerance, on
        self._environments = {side: trace.environment for side, trace in traces.items()}
        self._parts = [Part.of(self._outcome, traces)]
        self._figures: Sequence[Any] = ()

    @property
    def verdict(self) -> Verdict:
        """ "match", "diverged" or "inconclusive"."""
        return self._outcome.verdict

    @property
    def findings(self) -> list[Finding]:
        """Every independent finding, the culprit first."""
        return list(self._outcome.findings)

    @property
    def culprit(self) -> Finding | None:
        return next(iter(self._outcome.findings), None)

    @property
    def coverage(self) -> Coverage:
        return self._outcome.coverage

    def to_text(self, *, verbose: bool = False) -> str:
        """The screen. `verbose` adds the counts, the unpaired ops, and every finding and note.

        Example:
            print(report.to_text(verbose=True))
        """
        return render(self._outcome, self._context, verbose)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data: NaN and the infinities are the strings "nan", "inf" and "-inf"."""
        outcome = self._outcome
        findings = [plain(finding) | {"remedy": remedy(finding)} for finding in outcome.findings]
        return {
            "schema": SCHEMA,
            "verdict": self.verdict,
            "culprit": findings[0] if findings else None,
            "findings": findings,
            **plain(
                {
                    "coverage": outcome.coverage,
                    "results": outcome.results,
                    "unpaired": outcome.unpaired,
                    "doubts": outcome.doubts,
                    "notes": outcome.notes,
                    "drift": outcome.drift,
                    "contributions": outcome.contributions,
                    "log_probabilities": outcome.log_probabilities,
                    "first_differing_token": outcome.token,
                    "confirmation": self.confirmation,
                    "tolerance": self._tolerance._asdict() if self._tolerance.is_given else None,
                    "traces": self.traces,
                    "environments": self._environments,
                    "environment_differences": environments.differences(self._environments),
                    "differences": list(outcome.differences),
                }
            ),
            **({} if outcome.estimates is None else self._estimated()),
        }

    def _estimated(self) -> dict[str, Any]:
        return {"estimates": list(map(plain, self._outcome.estimates or ())), "zoom": zoom_of(self)}

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, to read offline or attach to a ticket.

        Its heat maps need the traces. If they are gone by now, the page says so.

        Example:
            opdiff.compare("cuda.h5", "npu.h5").write_html("report.html")
        """
        write_text(Path(path), "html", as_text(self, "html"))

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write every op as a row, with both sides aligned. It is safe to open in a spreadsheet.

        Example:
            opdiff.compare("cuda.h5", "npu.h5").write_csv("ops.csv")
        """
        write_text(Path(path), "csv", as_text(self, "csv"))

    def _repr_html_(self) -> str:
        from opdiff._report.page import notebook_html

        return notebook_html(self._subject)

    @property
    def _subject(self) -> Subject:
        known = self._outcome, self._context, self._environments, self._parts
        return Subject(*known, self._figures)

    @property
    def _context(self) -> Context:
        differing = environments.differences(self._environments)
        advice = zoom_advice(self._outcome, self.traces)
        return Context(self.traces, self._tolerance, self._on, self.confirmation, differing, advice)

    def __str__(self) -> str:
        return self.to_text()

    __repr__ = __str__


def as_text(report: Report, kind: str) -> Iterator[str]:
    """The pieces of its "json", "csv" or "html" file."""
    if kind == "json":
        yield json.dumps(report.to_dict(), indent=1, allow_nan=False) + "\n"
    elif kind == "csv":
        yield from csv_text(report._parts, report._outcome.findings)
    else:
        from opdiff._report.page import page_html

        yield page_html(report._subject)


def zoom_of(report: Report) -> dict[Side, str]:
    """For each side that should be recorded again, the ops to store."""
    return {side: zoom.ops for side, zoom in report._outcome.zoom.items()}


def keep_figures(report: Report) -> None:
    """For a runner that is about to delete the traces."""
    from opdiff._report.page.sightings import compiled_gaps

    report._parts = [
        dataclasses.replace(part, compiled_gaps=compiled_gaps(part, report.traces))
        for part in report._parts
    ]
    if report.culprit:
        from opdiff._report.page import figures_of

        report._figures = figures_of(report._subject)


def replace_culprit(report: Report, culprit: Finding) -> None:
    """For opdiff's own runners, which may learn more by running the program again."""
    findings = (
        dataclasses.replace(culprit, call=report.findings[0].call),
        *report._outcome.findings[1:],
    )
    report._outcome = dataclasses.replace(report._outcome, findings=findings)


def plain(item: Any) -> Any:
    if isinstance(item, Frame):
        return {"file": item.file, "line": item.line, "code": item.code}
    if dataclasses.is_dataclass(item):
        return {field.name: plain(getattr(item, field.name)) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        return {key: plain(member) for key, member in item.items()}
    if isinstance(item, list | tuple):
        return [plain(member) for member in item]
    is_json = (
        item is None
        or isinstance(item, int | str)
        or (isinstance(item, float) and math.isfinite(item))
    )
    return item if is_json else str(item)
