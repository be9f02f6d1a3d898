"""The report of a comparison of several ranks."""

from pathlib import Path
from typing import Any

from opdiff._compare.jobs import JobOutcome
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Side
from opdiff._ops.collectives import COLLECTIVES
from opdiff._report.parts import Part
from opdiff._report.report import Report, plain
from opdiff._report.sentences import Context
from opdiff._trace.folders import is_folder


class RanksReport(Report):
    """Its `traces` are folders. `to_dict()` adds `ranks`, and the rank of each difference."""

    def __init__(self, job: JobOutcome, tolerance: Tolerance, on: str | None = None) -> None:
        super().__init__(job.outcome, {}, tolerance, on)
        self.traces, self._environments = job.paths, job.environments
        self._parts = [Part(outcome, files, rank) for rank, (outcome, files) in job.ranks.items()]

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
        return context._replace(traces={culprit.side: _culprit_files(self)[culprit.side]})


def _culprit_files(report: RanksReport) -> dict[Side, Path]:
    rank = report.culprit.rank if report.culprit else None
    paths = next((part.paths for part in report._parts if part.rank == rank), {})
    return {**report.traces, **paths}


def files_to_reproduce(report: Report) -> list[Path]:
    """The reference's and the candidate's trace in which the culprit was found."""
    if not (isinstance(report, RanksReport) and (culprit := report.culprit)):
        return [report.traces[side] for side in SIDES]
    files = _culprit_files(report)
    shown = f"See it with `opdiff show {files[culprit.side]} --op {culprit.index}`."
    if culprit.op in COLLECTIVES:
        raise OpdiffError(f"The culprit is {culprit.op}, which one process cannot run. {shown}")
    if all(map(is_folder, report.traces.values())):
        return [files[side] for side in SIDES]
    if culprit.cause != "kernel":
        raise OpdiffError(f"Against a single process, only a wrong kernel is reproduced. {shown}")
    return [files[culprit.side]] * 2
