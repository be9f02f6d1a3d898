"""Has each rank judged, by one process or by several, and makes one outcome of them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opdiff._blame import ranks as blame
from opdiff._blame.collectives import with_collectives, with_own_collectives
from opdiff._compare.alone import check_trace
from opdiff._compare.driver import compare_traces
from opdiff._compare.joined import is_split_by_hand, judge_joined
from opdiff._compare.launched import Launched
from opdiff._compare.merging import merged
from opdiff._compare.mirroring import mirrored, swapped
from opdiff._compare.shards import judge_sharded
from opdiff._compare.workers import Executor, Local, Means
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Outcome, Progress, Side
from opdiff._graph.jobs import Job, identity, listed
from opdiff._trace import Trace
from opdiff._trace.folders import is_folder

Outcomes = dict[int, Outcome]
_SINGLE = -1  # among the ranks to judge, the single process


class JobOutcome(NamedTuple):
    """`ranks` has each one's outcome and files. `paths` are folders, but for a single process."""

    outcome: Outcome
    ranks: dict[int, tuple[Outcome, dict[Side, Path]]]
    paths: dict[Side, Path]
    environments: dict[Side, dict[str, Any]]


def _of_rank(progress: Progress, rank: int) -> Progress:
    whose = "Reference" if rank == _SINGLE else f"Rank {rank}"
    return lambda stage, done, total: progress(f"{whose}: {stage.lower()}", done, total)


def _each_rank(
    ranks: Sequence[int], judge: Callable[[int, Means], Outcome | None], means: Means
) -> Outcomes:
    """Under torchrun the processes share the ranks. Otherwise workers share each rank's ops."""
    outer: Executor = Local(1)
    inner = Means(means.executor, means.device)
    if isinstance(means.executor, Launched):
        outer, inner = means.executor, Means(Local(1), means.device)
    answers = outer.map(lambda task: judge(ranks[task], inner), [1] * len(ranks))
    return {rank: each for each, rank in zip(answers, ranks, strict=True) if each}


def compare_jobs(
    reference: Path, candidate: Path, tolerance: Tolerance, progress: Progress, means: Means
) -> JobOutcome:
    if is_folder(reference) and is_folder(candidate):
        with Job.in_folder(candidate) as right, Job.in_folder(reference) as left:
            jobs: dict[Side, Job] = {"reference": left, "candidate": right}
            return _rank_by_rank(jobs, tolerance, progress, means)
    if is_folder(candidate):
        return _against_single(reference, candidate, tolerance, progress, means)
    if tolerance.is_given:
        Trace(candidate).close()
        raise OpdiffError(
            f"{reference} is a folder of ranks and {candidate} is one trace. Give the single "
            "process first, as the reference that the tolerance is relative to."
        )
    return _turned_round(_against_single(candidate, reference, tolerance, progress, means))


def _turned_round(job: JobOutcome) -> JobOutcome:
    """The job is what is under test, whichever side it was given as."""
    single = job.paths["reference"]
    ranks: dict[int, tuple[Outcome, dict[Side, Path]]] = {
        rank: (mirrored(outcome), {"reference": files["candidate"], "candidate": single})
        for rank, (outcome, files) in job.ranks.items()
    }
    return JobOutcome(mirrored(job.outcome), ranks, swapped(job.paths), swapped(job.environments))


def _rank_by_rank(
    jobs: Mapping[Side, Job], tolerance: Tolerance, progress: Progress, means: Means
) -> JobOutcome:
    def judge(rank: int, own: Means) -> Outcome | None:
        left, right = (jobs[side].trace(rank) for side in SIDES)
        if not (left and right):
            return None
        traces: dict[Side, Trace] = {"reference": left, "candidate": right}
        outcome = compare_traces(left, right, tolerance, _of_rank(progress, rank), own)
        return outcome if tolerance.is_given else with_collectives(outcome, jobs, rank, traces)

    sizes = [jobs[side].world_size for side in SIDES]
    if sizes[0] != sizes[1] and all(job.states_its_size for job in jobs.values()):
        raise OpdiffError(
            f"{jobs['reference'].path} is a job of {sizes[0]} ranks, and {jobs['candidate'].path} "
            f"one of {sizes[1]}. Compare each with the trace of a single process."
        )
    outcomes = _each_rank(list(jobs["candidate"].files), judge, means)
    found = (each for rank, outcome in outcomes.items() for each in blame.placed(rank, outcome))
    findings = blame.ordered(jobs["candidate"], found)
    return _gathered(jobs, outcomes, merged(outcomes, findings, *_gaps(jobs)))


def _judge_alone(
    job: Job, on: str | None, progress: Progress, rank: int, means: Means, is_alone: bool = True
) -> Outcome | None:
    if not (trace := job.trace(rank)):
        return None
    outcome = check_trace(trace, on, _of_rank(progress, rank), means, is_alone=is_alone)
    return outcome if on else with_own_collectives(outcome, job, trace)


def check_job(folder: Path, on: str | None, progress: Progress, means: Means) -> JobOutcome:
    with Job.in_folder(folder) as job:
        jobs: dict[Side, Job] = {"candidate": job}
        gaps = _gaps(jobs)
        outcomes = _each_rank(
            list(job.files), functools.partial(_judge_alone, job, on, progress), means
        )
        found = (each for rank, outcome in outcomes.items() for each in blame.placed(rank, outcome))
        outcome = merged(outcomes, blame.ordered(job, found), *gaps)
        return _gathered(jobs, outcomes, outcome)


def _against_single(
    file: Path, folder: Path, tolerance: Tolerance, progress: Progress, means: Means
) -> JobOutcome:
    def judge(rank: int, own: Means) -> Outcome | None:
        if rank == _SINGLE:
            return check_trace(single, None, _of_rank(progress, rank), own, is_alone=False)
        return _judge_alone(job, None, progress, rank, own, is_alone=False)

    with Job.in_folder(folder) as job, Trace(file) as single:
        _check_single(single, job)
        jobs: dict[Side, Job] = {"candidate": job}
        doubts, notes = _gaps(jobs)
        is_joined = not tolerance.is_given and is_split_by_hand(job)
        alone = [] if tolerance.is_given or is_joined else [*job.files, _SINGLE]
        checked = _each_rank(alone, judge, means)
        if is_joined:
            outcome, outcomes = judge_joined(single, job, progress)
        else:
            own = checked.pop(_SINGLE, None)
            outcome, outcomes = judge_sharded(single, own, job, checked, tolerance, progress)
        outcome = dataclasses.replace(
            outcome, doubts=(*doubts, *outcome.doubts), notes=(*notes, *outcome.notes)
        )
        return _gathered(jobs, outcomes, outcome, single)


def _check_single(single: Trace, job: Job) -> None:
    single.require_ops()
    if identity(single).get("world_size", 1) > 1:
        raise OpdiffError(
            f"{single.path} is one rank of a job, and {job.path} is a folder of ranks. Give two "
            "folders, or the trace of a single process and a folder."
        )
    for trace in (single, *job.traces.values()):
        if trace.level == "sketch":
            raise OpdiffError(
                f"{trace.path} holds sketches, which cannot be cut into shards. To compare a job "
                "with a single process, record both at the level 'full'."
            )


def _gaps(jobs: Mapping[Side, Job]) -> tuple[list[str], list[str]]:
    """Doubts about the ranks that are missing, and notes of those that were left out."""
    size = max(job.world_size for job in jobs.values())
    names = {side: side if len(jobs) == 2 else "job" for side in jobs}
    doubts = [doubt for side, job in jobs.items() for doubt in job.doubts(names[side], size)]
    notes = [
        f"The {names[side]}'s filter left out {listed(job.left_out)}."
        for side, job in jobs.items()
        if job.left_out
    ]
    if not set.intersection(*(set(job.traces) for job in jobs.values())):
        doubts.append("No rank could be compared.")
    return doubts, notes


def _gathered(
    jobs: Mapping[Side, Job], outcomes: Outcomes, outcome: Outcome, single: Trace | None = None
) -> JobOutcome:
    ranks = {
        rank: (
            dataclasses.replace(
                each, findings=tuple(f for f in outcome.findings if f.rank == rank)
            ),
            {side: job.files[rank] for side, job in jobs.items()},
        )
        for rank, each in outcomes.items()
    }
    shown = next((f.rank for f in outcome.findings[:1] if f.rank is not None), None)
    shown = next(iter(outcomes), 0) if shown is None else shown
    traces = {"reference": single} | {side: job.trace(shown) for side, job in jobs.items()}
    sides = [side for side in SIDES if side in jobs or single]
    environments: dict[Side, dict[str, Any]] = {
        side: trace.environment if (trace := traces[side]) else {} for side in sides
    }
    paths = {side: jobs[side].path if side in jobs or not single else single.path for side in sides}
    return JobOutcome(outcome, ranks, paths, environments)
