"""Opens traces, has them judged, and wraps the outcome in a report."""

import os
import sys
from pathlib import Path

from opdiff._errors import OpdiffError
from opdiff._findings import Side
from opdiff._import import is_imported
from opdiff._judge import Progress
from opdiff._judge.metrics import Tolerance
from opdiff._judge.ranks.collectives import with_lone_collectives
from opdiff._judge.sketched import SketchedOutcome
from opdiff._ops.registry import check_tolerances
from opdiff._report.estimated import EstimatedReport
from opdiff._report.judging import judge_alone, judge_traces
from opdiff._report.ranks import workers
from opdiff._report.ranks.comparing import check_job, compare_jobs
from opdiff._report.report import Report
from opdiff._trace import Trace
from opdiff._trace.folders import is_folder

FilePath = str | os.PathLike[str]


def no_progress(_stage: str, _done: int, _total: int) -> None:
    pass


def compare(
    reference: FilePath, candidate: FilePath, rtol: float | None = None, atol: float | None = None
) -> Report:
    """Compare two traces, and name the first op at which they part.

    With no tolerance, each op is held to what rounding can explain. With `rtol` or `atol`, the
    culprit is the first aligned op outside `torch.isclose`. The candidate may be a folder of ranks,
    and the reference another, or the trace of a single process.

    Example:
        report = opdiff.compare("cuda.h5", "npu.h5")
        assert report.verdict == "match", report
    """
    return compare_files(reference, candidate, Tolerance(rtol, atol), no_progress)


def compare_files(
    reference: FilePath, candidate: FilePath, tolerance: Tolerance, progress: Progress
) -> Report:
    check_tolerances(*tolerance)
    if is_folder(reference) or is_folder(candidate):
        report = compare_jobs(Path(reference), Path(candidate), tolerance, progress, workers.alone)
        assert report is not None
        return report
    with Trace(reference) as left, Trace(candidate) as right:
        traces: dict[Side, Trace] = {"reference": left, "candidate": right}
        outcome = judge_traces(left, right, tolerance, progress)
        if not (tolerance.is_given or is_imported(left) or is_imported(right)):
            outcome = with_lone_collectives(outcome, traces)
        kind = EstimatedReport if isinstance(outcome, SketchedOutcome) else Report
        return kind(outcome, traces, tolerance)


def compare_as_command(
    reference: Path, candidate: Path, tolerance: Tolerance, progress: Progress
) -> Report:
    """Under torchrun the processes share the ranks, and all but the first exit here, silently."""
    if not workers.is_launched():
        return compare_files(reference, candidate, tolerance, progress)
    is_first, report = os.environ.get("RANK") == "0", None
    try:
        check_tolerances(*tolerance)
        if is_folder(reference) or is_folder(candidate):
            shown = progress if is_first else no_progress
            report = compare_jobs(reference, candidate, tolerance, shown, workers.shared)
        elif is_first:
            return compare_files(reference, candidate, tolerance, progress)
    except OpdiffError as error:
        if is_first:
            raise
        workers.give_up(error)
    if report is None:
        sys.exit(0)
    return report


def check(trace: FilePath, *, on: str | None = None) -> Report:
    """Judge one trace with no reference: each op against float64, from its own inputs.

    Args:
        trace: the trace to judge, or a folder of ranks.
        on: a target. Each op is run there from its recorded inputs, and that result is judged.

    Example:
        print(opdiff.check("cpu.h5", on="cuda"))
    """
    return check_file(trace, on, no_progress)


def check_file(path: FilePath, on: str | None, progress: Progress) -> Report:
    if is_folder(path):
        return check_job(Path(path), on, progress)
    with Trace(path) as trace:
        return Report(judge_alone(trace, on, progress), {"candidate": trace}, on=on)
