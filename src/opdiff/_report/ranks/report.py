"""The report of a comparison of several ranks."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opdiff._findings import Outcome, Side
from opdiff._judge.metrics import Tolerance
from opdiff._ops.collectives import COLLECTIVES
from opdiff._report.parts import Part
from opdiff._report.report import Report, plain
from opdiff._report.sentences import Context


class RanksReport(Report):
    """Its `traces` are folders. `to_dict()` adds `ranks`, and the rank of each difference."""

    def __init__(
        self,
        outcome: Outcome,
        parts: list[Part],
        paths: Mapping[Side, Path],
        environments: Mapping[Side, dict[str, Any]],
        tolerance: Tolerance,
        on: str | None = None,
    ) -> None:
        super().__init__(dataclasses.replace(outcome, findings=()), {}, tolerance, on)
        self.traces, self._environments = dict(paths), dict(environments)
        self._outcome, self._parts = outcome, parts

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict() | {"ranks": [self._summary(part) for part in self._parts]}
        for part in self._parts:
            for name in ("differences", "estimates"):
                if (rows := getattr(part.outcome, name, None)) is not None:
                    data.setdefault(name, []).extend(plain(r) | {"rank": part.rank} for r in rows)
        return data

    def _summary(self, part: Part) -> Any:
        outcome = part.outcome
        return plain(
            {
                "rank": part.rank,
                "traces": part.paths,
                "findings": len(outcome.findings),
                "doubts": outcome.doubts,
                "coverage": outcome.coverage,
            }
        )

    @property
    def _context(self) -> Context:
        """`repro` takes the folders, and `show` the one file."""
        context, culprit = super()._context, self.culprit
        if culprit is None:
            return context
        if culprit.cause == "kernel" and culprit.op not in COLLECTIVES and len(self.traces) == 2:
            return context
        return context._replace(traces={culprit.side: culprit_traces(self)[culprit.side]})


def culprit_traces(report: Report) -> Mapping[Side, Path]:
    """The files that the culprit was found in."""
    rank = report.culprit.rank if report.culprit else None
    paths = next((part.paths for part in report._parts if part.rank == rank), {})
    return {**report.traces, **paths} if isinstance(report, RanksReport) else report.traces
