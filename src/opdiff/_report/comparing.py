"""The public entries: they open the traces, call the driver, and wrap its outcome in a report."""

import dataclasses
import os
import sys
from pathlib import Path

from opdiff._blame.collectives import with_lone_collectives
from opdiff._check.accelerating import self_test
from opdiff._compare.alone import check_trace
from opdiff._compare.driver import compare_traces
from opdiff._compare.jobs import check_job, compare_jobs
from opdiff._compare.launched import Helped, Launched, is_launched
from opdiff._compare.workers import BY_DEFAULT, Local, Means
from opdiff._devices.targets import parse_target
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


def means_of(workers: int | None, judge_on: str | None, first: bool = False) -> Means:
    if workers is not None and not (type(workers) is int and workers > 0):
        raise OpdiffError(f"workers must be a whole number from 1 up, but is {workers!r}.")
    target = None if judge_on is None else parse_target(judge_on)
    if target and target.modifiers:
        raise OpdiffError(f"Judging is in float64, so give a plain device, not {target}.")
    if target is None or (device := target.device("By default, the CPU judges.")).type == "cpu":
        return Means(Local(workers), first=first)
    if (workers or 1) > 1:
        raise OpdiffError(f"Forked workers cannot use {device}. Spread the work with torchrun.")
    self_test(device)
    return Means(Local(1), device, first)


def compare(
    reference: FilePath,
    candidate: FilePath,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    first: bool = False,
    workers: int | None = None,
    judge_on: str | None = None,
) -> Report:
    """Compare two traces, and name the first op at which they part.

    With no tolerance, each op is held to what rounding can explain. With `rtol` or `atol`, the
    culprit is the first aligned op outside `torch.isclose`. Either may be a folder of ranks.

    Args:
        first: stop at the culprit, as soon as nothing earlier can replace it.
        workers: how many processes check ops. By default one for each core, on large traces.
        judge_on: a device for the heavy float64 work. The CPU confirms each finding.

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
    means = means_of(workers, judge_on, first)
    return compare_files(reference, candidate, Tolerance(rtol, atol), no_progress, means)


def compare_files(
    reference: FilePath,
    candidate: FilePath,
    tolerance: Tolerance,
    progress: Progress,
    means: Means = BY_DEFAULT,
) -> Report:
    check_tolerances(*tolerance)
    if is_folder(reference) or is_folder(candidate):
        job = compare_jobs(Path(reference), Path(candidate), tolerance, progress, means)
        return RanksReport(job, tolerance)
    with Trace(reference) as left, Trace(candidate) as right:
        traces: dict[Side, Trace] = {"reference": left, "candidate": right}
        if left.is_imported != right.is_imported:
            return Report(compare_with_dump(traces, tolerance, progress, means), traces, tolerance)
        outcome = compare_traces(left, right, tolerance, progress, means)
        if not (tolerance.is_given or left.is_imported):
            outcome = with_lone_collectives(outcome, traces)
        return Report(outcome, traces, tolerance)


def compare_as_command(
    reference: Path, candidate: Path, tolerance: Tolerance, progress: Progress, means: Means
) -> Report:
    """Under torchrun the processes share the work, and all but the first exit here, silently."""
    if not is_launched():
        return compare_files(reference, candidate, tolerance, progress, means)
    means = dataclasses.replace(means, executor=(launched := Launched()))
    if not launched.place:
        return compare_files(reference, candidate, tolerance, progress, means)
    try:
        compare_files(reference, candidate, tolerance, no_progress, means)
    except OpdiffError as error:
        launched.give_up(error)
    except Helped:
        pass
    sys.exit(0)


def check(
    trace: FilePath,
    *,
    on: str | None = None,
    workers: int | None = None,
    judge_on: str | None = None,
) -> Report:
    """Judge one trace with no reference: each op against float64, from its own inputs.

    Args:
        trace: the trace to judge, or a folder of ranks.
        on: a target. Each op is run there from its recorded inputs, and that result is judged.
        workers, judge_on: as in `compare`.

    Example:
        print(opdiff.check("cpu.h5", on="cuda"))
    """
    return check_file(trace, on, no_progress, means_of(workers, judge_on))


def check_file(path: FilePath, on: str | None, progress: Progress, means: Means) -> Report:
    if is_folder(path):
        return RanksReport(check_job(Path(path), on, progress, means), Tolerance(), on)
    with Trace(path) as trace:
        return Report(check_trace(trace, on, progress, means), {"candidate": trace}, on=on)
