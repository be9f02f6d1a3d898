"""Records both sides, each in a fresh process, and compares them."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opdiff._capture.extent import Extent
from opdiff._compare.workers import BY_DEFAULT, Means
from opdiff._devices.targets import Target, parse_target
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Confirmation, Finding, Progress, Side
from opdiff._narrow.conclusion import SECONDS, lead_from, sharpened
from opdiff._ops.registry import check_tolerances
from opdiff._report import Report
from opdiff._report.comparing import compare_files, means_of, no_progress
from opdiff._report.report import replace_culprit, zoom_of
from opdiff._run import confirming
from opdiff._run.calling import Call, check_returns
from opdiff._run.compiling import Compiling, mistraced
from opdiff._run.cotangents import check_cotangent
from opdiff._run.job import Job, Program
from opdiff._run.keeping import kept_unless_matching
from opdiff._run.loading import as_function
from opdiff._run.narrowing import narrow
from opdiff._run.processes import start_worker
from opdiff._run.scripts import Script
from opdiff._run.sending import pack
from opdiff._trace import Trace
from opdiff._trace.filters import Filter, GivenNames, GivenNumbers, Numbers

_MOST_ZOOMS = 2


@dataclass(frozen=True, slots=True)
class Options:
    backward: bool = False
    cotangent: str | None = None
    tolerance: Tolerance = Tolerance()  # noqa: RUF009
    keep: Path | None = None
    overwrite: bool = False
    confirm: bool = False
    imports: tuple[str, ...] = ()
    compiling: Compiling = Compiling()  # noqa: RUF009
    narrow_seconds: float = SECONDS
    sync_rng: bool = False
    extent: Extent = Extent()  # noqa: RUF009
    means: Means = BY_DEFAULT


def run(
    build: Callable[[], Any] | str | os.PathLike[str],
    reference: str = "cpu",
    candidate: str = "cpu",
    backward: bool = False,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    cotangent: str | None = None,
    keep: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    confirm: bool = False,
    sync_rng: bool = False,
    compile_mode: str | None = None,
    dynamic: bool = False,
    narrow_seconds: float = SECONDS,
    zoom: bool = False,
    steps: GivenNumbers = None,
    modules: GivenNames = None,
    ops: GivenNames = None,
    phases: GivenNames = None,
    max_size: int | str | None = None,
    first: bool = False,
    workers: int | None = None,
    judge_on: str | None = None,
) -> Report:
    """Run one model on two targets, each in a fresh process, and compare.

    Args:
        build: returns `(model, args)` or `(model, args, kwargs)`. A closure will do, as will
            `"FILE.py:FUNCTION"` or the path of a script.
        reference: a target, such as `"cpu+fp64"`.
        candidate: a target, such as `"cuda+autocast-bf16"`.
        backward: also differentiate the output's `.loss`, or else the sum of the outputs.
        cotangent: `"ones"` for that plain sum alone, or `"random"` for one with fixed
            pseudo-random weights. By default the second is added where the first has no gradient.
        keep: a folder for both traces. Without it, they are kept only if the runs do not match.
        overwrite: replace traces that are already in `keep`.
        confirm: rerun with only the culprit corrected, to see whether the divergence goes.
        sync_rng: draw the same random numbers on any device and in any dtype.
        compile_mode: `torch.compile`'s mode, for a target with `+inductor`.
        dynamic: compile with dynamic shapes.
        narrow_seconds: how long to recompile pieces of a wrong graph. With 0, the finding is the
            first wrong buffer.
        zoom: sketch both sides, then record only the suspects in full. Without it, that happens
            only where a full trace would pass `max_size`.
        steps, modules, ops, phases, max_size: as in `record`.
        first, workers, judge_on: as in `compare`.

    Example:
        report = opdiff.run(lambda: (nn.GELU(), (torch.randn(8),)), "cpu+fp64", "cpu")
    """
    folder = None if keep is None else Path(keep)
    settings = backward, cotangent, Tolerance(rtol, atol), folder, overwrite, confirm, ()
    chosen = Filter.parse(steps, modules, ops, phases)
    extent = Extent.parse("sketch" if zoom else "full", chosen, max_size)
    compiling = Compiling(compile_mode, dynamic or None)
    means = means_of(workers, judge_on, first)
    options = Options(*settings, compiling, narrow_seconds, sync_rng, extent, means)
    program = build if callable(build) else find_program(os.fspath(build), ())
    return run_program(program, reference, candidate, options, no_progress)


def find_program(text: str, arguments: Sequence[str]) -> Program:
    if (function := as_function(text)) is None:
        return Script(text, tuple(arguments))
    if arguments:
        raise OpdiffError(
            f"{text} is a function, and takes no arguments, but got: {' '.join(arguments)}"
        )
    return function


def check_program(
    program: Program, target: Target | None, backward: bool, cotangent: str | None
) -> None:
    check_cotangent(cotangent, backward)
    if isinstance(program, Script):
        program.check(target)
        if backward:
            raise OpdiffError(
                "--backward needs FILE.py:FUNCTION. A script runs its own backward pass."
            )
    elif isinstance(program, Call) and target and (target.dtype or target.channels_last):
        raise OpdiffError(
            f"The target {target} casts a model and its inputs, which {program.function} keeps to "
            "itself. Cast them there, or use an autocast target."
        )
    elif hasattr(program, "forward"):
        raise OpdiffError("Pass a function that returns (model, args), not the model itself.")


def run_program(
    program: Program, reference: str, candidate: str, options: Options, progress: Progress
) -> Report:
    return run_programs(dict.fromkeys(SIDES, program), reference, candidate, options, progress)


def run_programs(
    programs: Mapping[Side, Program],
    reference: str,
    candidate: str,
    options: Options,
    progress: Progress,
) -> Report:
    check_tolerances(*options.tolerance)
    targets = dict(zip(SIDES, map(parse_target, (reference, candidate)), strict=True))
    options.compiling.check(list(targets.values()), isinstance(programs["candidate"], Script))
    if not (isinstance(options.narrow_seconds, int | float) and 0 <= options.narrow_seconds < 1e9):
        raise OpdiffError(f"Give narrowing 0 or more seconds, not {options.narrow_seconds!r}.")
    for side, target in targets.items():
        check_program(programs[side], target, options.backward, options.cotangent)

    def compare(traces: dict[Side, Path]) -> Report:
        settings = options.overwrite, options.backward, options.cotangent, options.imports
        jobs = {
            side: Job(
                programs[side],
                targets[side],
                traces[side].absolute(),
                *settings,
                extent=options.extent,
                sync_rng=options.sync_rng,
                compiling=compiling,
            )
            for side, compiling in options.compiling.by_side(targets).items()
        }
        report = _record_and_compare(jobs, traces, options, progress)
        _sharpen(report, jobs, options.narrow_seconds, progress)
        if options.confirm and report.culprit:
            report.confirmation = _confirm(report.culprit, jobs, options.tolerance, progress)
        return report

    return kept_unless_matching(options.keep, options.overwrite, compare)


def _record_and_compare(
    jobs: dict[Side, Job], traces: dict[Side, Path], options: Options, progress: Progress
) -> Report:
    """Where that leaves only sketches of the suspects, again, and `jobs` are then the new ones."""
    pending = list(jobs.values())
    for zooms in range(_MOST_ZOOMS + 1):
        # A target that may well be absent goes first, so that its error comes first.
        _record(sorted(pending, key=lambda job: _is_present(job.target)))
        if isinstance(jobs["candidate"].program, Call):
            check_returns(traces)
        paths = traces["reference"], traces["candidate"]
        report = compare_files(*paths, options.tolerance, progress, options.means)
        windows = zoom_of(report)
        is_open = report.culprit is not None and report.culprit.is_unsettled
        if zooms == _MOST_ZOOMS or not (windows and (is_open or not (zooms or report.culprit))):
            break
        for side, ops in windows.items():
            extent = dataclasses.replace(
                jobs[side].extent, level="sketch", zoom=Numbers.parse(ops, "Ops")
            )
            jobs[side] = dataclasses.replace(jobs[side], extent=extent, overwrite=True)
        pending = [jobs[side] for side in windows]
    return report


def _is_present(target: Target | None) -> bool:
    try:
        if target:
            target.device()
            target.check_backend()
        return True
    except OpdiffError:
        return False


def _sharpen(report: Report, jobs: dict[Side, Job], seconds: float, progress: Progress) -> None:
    """Says more of a compiled culprit than two traces can."""
    if (culprit := report.culprit) is None:
        return
    if culprit.cause == "compiler" and "graph_record" in culprit.details and seconds:
        with Trace(jobs[culprit.side].trace) as trace:
            found = narrow(jobs[culprit.side], lead_from(culprit, trace), seconds, progress)
            replace_culprit(report, sharpened(culprit, found, trace))
    elif jobs["reference"].program != jobs["candidate"].program:
        return
    elif traced := mistraced(culprit, {side: job.target for side, job in jobs.items()}):
        replace_culprit(report, traced)


def _confirm(
    culprit: Finding, jobs: dict[Side, Job], tolerance: Tolerance, progress: Progress
) -> Confirmation:
    traces = {side: job.trace for side, job in jobs.items()}
    if (plan := confirming.plan_correction(culprit, traces)) is None:
        return confirming.cannot_confirm(culprit)
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        traces[culprit.side] = Path(folder, "corrected.h5")
        _record([dataclasses.replace(jobs[culprit.side], trace=traces[culprit.side], plan=plan)])
        if culprit.cause == "precision":
            return confirming.from_results(culprit, traces)
        rerun = compare_files(traces["reference"], traces["candidate"], tolerance, progress)
        return confirming.from_report(culprit, rerun)


def _record(jobs: list[Job]) -> None:
    """The processes start together, to import torch in parallel, but take turns on the device."""
    messages = [pack(job, job.program) for job in jobs]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start_worker()) for _ in jobs]
        for job, message, (process, complaint) in zip(jobs, messages, workers, strict=True):
            process.communicate(message)
            if complaint.exists():
                raise OpdiffError(complaint.read_text(encoding="utf-8"))
            if not job.trace.exists():
                raise OpdiffError(
                    f"The process for {job.target} ended with status {process.returncode} "
                    "before it recorded anything."
                )
