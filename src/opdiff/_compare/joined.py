"""Holds a job against a single process as two implementations, by joining its ranks' traces."""

import dataclasses
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opdiff._blame.collectives import wrong_collectives
from opdiff._blame.generation import with_calls
from opdiff._blame.ledger import Ledger, culprit_first
from opdiff._blame.terms import with_terms
from opdiff._check.replay import plain_torch
from opdiff._compare.admitting import admit_pair
from opdiff._compare.driver import compare_traces
from opdiff._compare.summary import coverage_of
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Coverage, Finding, Outcome, Progress, Side
from opdiff._findings.alignment import Alignment
from opdiff._graph.graph import Graph
from opdiff._graph.jobs import Job
from opdiff._graph.joining import Joined, Plan, join
from opdiff._graph.results import are_named
from opdiff._match.shards.leaving import Leaving
from opdiff._match.shards.wholes import by_names
from opdiff._ops.collectives import RECEIVED, REDUCED
from opdiff._trace import Op, Result, Trace
from opdiff._trace.model import NAMED
from opdiff._trace.schema import BESIDE_NAMES, NONE, Table

_WRAPPERS = ("torch/nn/parallel/distributed.py", "torch/distributed/fsdp/")


class _Single(Trace):
    """With other results than it was recorded with."""

    def __init__(self, path: Path, results: list[Result], settings: dict[str, Any]) -> None:
        super().__init__(path)
        self._given, self._settings = results, settings

    @property
    def results(self) -> list[Result]:
        return [dataclasses.replace(r, value=self.value(r.value.serial)) for r in self._given]

    @property
    def environment(self) -> dict[str, Any]:
        return super().environment | self._settings


def is_split_by_hand(job: Job) -> bool:
    """And not by DDP, FSDP or DTensor, whose ranks run the single process's own lines."""
    for trace in job.traces.values():
        firsts = np.unique(trace.columns.ops["stack"], return_index=True)[1].tolist()
        files = {frame.file for index in firsts for frame in trace[index].stack}
        is_wrapped = any(file.startswith(_WRAPPERS) for file in files)
        if is_wrapped or trace.notes("placements") or trace.is_imported:
            return False
    return bool(job.traces)


def judge_joined(single: Trace, job: Job, progress: Progress) -> tuple[Outcome, dict[int, Outcome]]:
    """Returns the job's outcome, and each rank's."""
    for trace in job.traces.values():  # so that a refusal names the user's own files
        admit_pair(single, trace, Ledger())
    progress("Joining the ranks", 0, 1)
    with plain_torch():
        own = Graph("reference", single)
        ranks = {rank: Graph("candidate", trace) for rank, trace in job.traces.items()}
        is_named, leaving = (
            are_named(single) and any(map(are_named, job.traces.values())),
            Leaving(own, ranks),
        )
        asked = list(by_names(own, ranks) if is_named else leaving.in_need_of_names())
        results = [result for result in single.results if result.root != NAMED]
        results += (result for each in asked for result in each.single)
        gatherings = [*leaving.gatherings(), *(each.gathering for each in asked)]
        settings = {BESIDE_NAMES: "all"} if asked and not is_named else {}
        with _Single(single.path, results, settings) as one:
            outcome, joined = _compared(
                one, job, Plan(gatherings, leaving.copies, settings), progress
            )
        if not is_named and outcome.verdict == "match":
            outcome = dataclasses.replace(outcome, doubts=tuple(_unjudged(leaving, outcome)))
        return _ByRank(single, job, ranks, joined).outcomes(outcome)


def _compared(single: Trace, job: Job, plan: Plan, progress: Progress) -> tuple[Outcome, Joined]:
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        try:
            joined = join(job, plan, path := Path(folder, "job.h5"))
        except OSError as error:
            raise OpdiffError(
                f"The ranks' traces cannot be joined in {folder}: {error.strerror}. Set TMPDIR to "
                "a folder with room for them."
            ) from None
        for trace in job.traces.values():
            trace.verify()
        with Trace(path) as whole:
            return compare_traces(single, whole, Tolerance(), progress), joined


def _unjudged(leaving: Leaving, outcome: Outcome) -> Iterator[str]:
    gaps = {result.relative_l2 for result in outcome.results}
    for rank, result in itertools.islice(leaving.unjudged(gaps), 1):
        yield (
            f"Rank {rank} ends with the {result.name}, which has the shape of a result but is "
            "none of the reference's. Name what each rank is meant to give with opdiff.result."
        )


@dataclasses.dataclass(frozen=True)
class _ByRank:
    """Gives what was found in the joined trace back to the ranks."""

    single: Trace
    job: Job
    ranks: Mapping[int, Graph]
    joined: Joined

    def outcomes(self, outcome: Outcome) -> tuple[Outcome, dict[int, Outcome]]:
        doubts = list(self._doubts())
        findings = self._with_collectives(list(map(self._finding, outcome.findings)))
        if doubts or len(self.ranks) < self.job.world_size:
            findings = [each for each in findings if each.cause == "kernel"]
        ranks = {rank: self._of_rank(outcome.alignment, rank) for rank in self.ranks}
        culprit = next(iter(ordered := culprit_first(findings)), None)
        shown = min(ranks) if culprit is None or culprit.rank is None else culprit.rank
        return dataclasses.replace(
            outcome,
            findings=ordered,
            coverage=self._coverage(outcome),
            trace_lengths=ranks[shown].trace_lengths,
            doubts=(*doubts, *map(_worded, outcome.doubts)),
            notes=tuple(map(_worded, outcome.notes)),
            results=tuple(dataclasses.replace(r, name=_worded(r.name)) for r in outcome.results),
            contributions=tuple(
                dataclasses.replace(c, op=_worded(c.op)) for c in outcome.contributions
            ),
            unpaired=tuple(each for each in outcome.unpaired if each.op not in (RECEIVED, REDUCED)),
            differences=(),
            token=None,
            alignment=Alignment(),
        ), ranks

    def _doubts(self) -> Iterator[str]:
        """Where a part of the program is missing, a result may differ for that reason alone."""
        for rank, op in self.joined.unfollowed[:1]:
            yield f"On rank {rank}, the traces do not show what {op.name} at {op.source} was sent."
        if self.job.left_out:
            yield "The single process can only be compared with all of the job's ranks."
        for rank, trace in self.job.traces.items():
            if trace.ended_early:
                yield f"Rank {rank} did not finish, so the job's results may be incomplete."

    def _with_collectives(self, findings: list[Finding]) -> list[Finding]:
        """Their own check is exact where they only move numbers, and so it has the last word."""
        wrong = [
            dataclasses.replace(finding, rank=rank)
            for rank, trace in self.job.traces.items()
            for finding in wrong_collectives(self.job, trace)[:1]
        ]
        own = {(each.op, each.source, each.cause): each for each in reversed(wrong)}
        found = [own.pop((each.op, each.source, each.cause), each) for each in findings]
        return [*own.values(), *found]

    def _finding(self, finding: Finding) -> Finding:
        message, places = _worded(finding.message), dict[str, Any]()
        details = {n: _worded(x) if isinstance(x, str) else x for n, x in finding.details.items()}
        for name, place in (("counterpart", finding.counterpart), ("origin", finding.origin)):
            if place and place.side == "candidate":
                rank, op = self._op(place.index)
                places[name] = dataclasses.replace(place, op=op.name, index=op.index)
                details[f"{name}_rank"] = rank
        if finding.side == "reference" and "counterpart_rank" in details:
            message += f" The candidate's line is that of rank {details['counterpart_rank']}."
        finding = dataclasses.replace(finding, message=message, details=details, **places)
        if finding.side == "reference":
            return finding
        rank, op = self._op(finding.index)
        finding = dataclasses.replace(
            finding, op=op.name, overload=op.overload, index=op.index, rank=rank
        )
        finding = with_terms(finding, self.single, self.ranks)
        # The joined trace has every rank's calls of the model.
        alone = Outcome((finding,), Coverage(0, 0, {}, 0, {}), {})
        return with_calls(alone, {"candidate": self.job.traces[finding.rank or 0]}).findings[0]

    def _op(self, index: int) -> tuple[int, Op]:
        rank, own = self.joined.origins[index]
        return rank, self.job.traces[rank][own]

    def _coverage(self, outcome: Outcome) -> Coverage:
        """Of the ops that were run."""
        every, rows = outcome.coverage, np.isin(outcome.alignment.candidate, self.joined.added)
        added = coverage_of(
            _rows_of(outcome.alignment, rows, np.arange(len(self.joined.origins))), Ledger(), {}
        )
        skipped = dict(Counter(every.skipped) - Counter(added.skipped))
        compared, identical = every.compared - added.compared, every.identical - added.identical
        return Coverage(every.ops - added.ops, compared, skipped, identical, every.not_replayed)

    def _of_rank(self, every: Alignment, rank: int) -> Outcome:
        ranks, indices = np.array([*self.joined.origins, (NONE, NONE)]).T
        ranks[self.joined.added] = NONE
        alignment = _rows_of(every, ranks[np.asarray(every.candidate)] == rank, indices)
        lengths: dict[Side, int] = {
            "reference": len(self.single),
            "candidate": len(self.job.traces[rank]),
        }
        return Outcome((), coverage_of(alignment, Ledger(), {}), lengths, alignment=alignment)


def _worded(text: str) -> str:
    return text.replace(RECEIVED, "a collective").replace(REDUCED, "a reduction")


def _rows_of(every: Alignment, rows: Table, indices: Table) -> Alignment:
    """The job's side of some rows, with these indices for its ops."""
    own = indices[np.asarray(every.candidate)[rows]]
    alignment = Alignment.of(np.full(len(own), NONE), own)
    for state, number in every.states.items():
        alignment.settle(np.asarray(every.state)[rows] == number, state)
    return alignment
