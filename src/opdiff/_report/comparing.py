"""The public entries: they open the traces, call the driver, and wrap its outcome in a report."""

import os
import sys
from pathlib import Path

from opdiff._blame.collectives import with_lone_collectives
from opdiff._compare import workers
from opdiff._compare.alone import check_trace
from opdiff._compare.driver import compare_traces
from opdiff._compare.jobs import check_job, compare_jobs
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Progress, Side
from opdiff._import.comparing import compare_with_dump
from opdiff._ops.registry import check_tolerances
from opdiff._report.ranks.report import RanksReport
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
    culprit is the first aligned op outside `torch.isclose`. Either may be a folder of ranks.

    Example:
        report = opdiff.compare("cuda.h5", "npu.h5")
        assert report.verdict == "match", report
    """
    for path in (reference, candidate):
        if not isinstance(path, str | os.PathLike):
            raise OpdiffError(
                f"compare takes the paths of two traces, not a {type(path).__name__}. To compare "
                "what two functions compute, use opdiff.diff."
            )
    return compare_files(reference, candidate, Tolerance(rtol, atol), no_progress)


def compare_files(
    reference: FilePath, candidate: FilePath, tolerance: Tolerance, progress: Progress
) -> Report:
    check_tolerances(*tolerance)
    if is_folder(reference) or is_folder(candidate):
        job = compare_jobs(Path(reference), Path(candidate), tolerance, progress, workers.alone)
        assert job is not None
        return RanksReport(job, tolerance)
    with Trace(reference) as left, Trace(candidate) as right:
        traces: dict[Side, Trace] = {"reference": left, "candidate": right}
        if left.is_imported != right.is_imported:
            return Report(compare_with_dump(traces, tolerance, progress), traces, tolerance)
        outcome = compare_traces(left, right, tolerance, progress)
        if not (tolerance.is_given or left.is_imported):
            outcome = with_lone_collectives(outcome, traces)
        return Report(outcome, traces, tolerance)


def compare_as_command(
    reference: Path, candidate: Path, tolerance: Tolerance, progress: Progress
) -> Report:
    """Under torchrun the processes share the ranks, and all but the first exit here, silently."""
    if not workers.is_launched():
        return compare_files(reference, candidate, tolerance, progress)
    is_first, job = os.environ.get("RANK") == "0", None
    try:
        check_tolerances(*tolerance)
        if is_folder(reference) or is_folder(candidate):
            shown = progress if is_first else no_progress
            job = compare_jobs(reference, candidate, tolerance, shown, workers.shared)
        elif is_first:
            return compare_files(reference, candidate, tolerance, progress)
    except OpdiffError as error:
        if is_first:
            raise
        workers.give_up(error)
    if job is None:
        sys.exit(0)
    return RanksReport(job, tolerance)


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
        return RanksReport(check_job(Path(path), on, progress), Tolerance(), on)
    with Trace(path) as trace:
        return Report(check_trace(trace, on, progress), {"candidate": trace}, on=on)
