"""Opens traces, has them judged, and wraps the outcome in a report."""

import dataclasses
import functools
import os

from opdiff._devices.targets import parse_target
from opdiff._errors import OpdiffError
from opdiff._findings import Side
from opdiff._import import is_imported, judge_imported
from opdiff._judge import Progress, judge_one, judge_pair
from opdiff._judge.elsewhere import check_on
from opdiff._judge.kernels import check_kernel
from opdiff._judge.metrics import Tolerance
from opdiff._judge.sketched import judge_sketches
from opdiff._ops.registry import check_tolerances
from opdiff._report.estimated import EstimatedReport
from opdiff._report.report import Report
from opdiff._trace import Trace

FilePath = str | os.PathLike[str]


def no_progress(_stage: str, _done: int, _total: int) -> None:
    pass


def compare(
    reference: FilePath, candidate: FilePath, rtol: float | None = None, atol: float | None = None
) -> Report:
    """Compare two traces, and name the first op at which they part.

    With no tolerance, each op is held to what rounding can explain. With `rtol` or `atol`, the
    culprit is the first aligned op outside `torch.isclose`.

    Example:
        report = opdiff.compare("cuda.h5", "npu.h5")
        assert report.verdict == "match", report
    """
    return compare_files(reference, candidate, Tolerance(rtol, atol), no_progress)


def compare_files(
    reference: FilePath, candidate: FilePath, tolerance: Tolerance, progress: Progress
) -> Report:
    check_tolerances(*tolerance)
    with Trace(reference) as left, Trace(candidate) as right:
        traces: dict[Side, Trace] = {"reference": left, "candidate": right}
        if is_imported(left) or is_imported(right):
            return Report(judge_imported(left, right, tolerance, progress), traces, tolerance)
        if "sketch" in (left.level, right.level):
            estimated = judge_sketches(left, right, tolerance, progress)
            return EstimatedReport(estimated, traces, tolerance)
        outcome = judge_pair(left, right, tolerance, progress)
        if left.golden is not None and outcome.verdict == "match":
            found = judge_sketches(left, right, tolerance, progress).findings
            lost = tuple(finding for finding in found if "lost" in finding.details)
            outcome = dataclasses.replace(outcome, findings=lost)
        return Report(outcome, traces, tolerance)


def check(trace: FilePath, *, on: str | None = None) -> Report:
    """Judge one trace with no reference: each op against float64, from its own inputs.

    Args:
        trace: the trace to judge.
        on: a target. Each op is run there from its recorded inputs, and that result is judged.

    Example:
        print(opdiff.check("cpu.h5", on="cuda"))
    """
    return check_file(trace, on, no_progress)


def check_file(path: FilePath, on: str | None, progress: Progress) -> Report:
    replay, subject = functools.partial(check_kernel, "candidate"), "The kernel"
    if on is not None:
        target = parse_target(on)
        target.check_backend()
        if target.autocast_dtype or target.backend or "sdpa-math" in target.modifiers:
            raise OpdiffError(
                f"{target} would choose other ops, and `check` replays the recorded ones. Use a "
                "cast such as +bf16, or record the model on that target."
            )
        replay, subject = (
            functools.partial(check_on, target, target.device()),
            f"On {target}, the kernel",
        )
    with Trace(path) as trace:
        if trace.level == "sketch":
            raise OpdiffError(
                f"{path} holds sketches, and `check` replays each op from its inputs. Record it "
                "at the level 'full', or compare it with another trace."
            )
        if on is None:
            replay = functools.partial(replay, environment=trace.environment)
        return Report(judge_one(trace, replay, subject, progress), {"candidate": trace}, on=on)
