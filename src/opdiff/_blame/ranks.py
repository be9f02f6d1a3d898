"""Orders the ranks' findings by dataflow, and drops those that only echo another rank's."""

import dataclasses
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opdiff._blame.ledger import culprit_first
from opdiff._check.kernels import has_non_finite_input
from opdiff._findings import Finding, Outcome
from opdiff._graph.exchanges import exchange_of
from opdiff._graph.jobs import Job, listed
from opdiff._graph.parts import parts_of
from opdiff._trace import Op, Version

_FROM_HERE, _FROM_ELSEWHERE = 1, 2


def differing_pairs(outcome: Outcome) -> Sequence[Any]:
    """The differences of full traces, or the estimates of sketches."""
    return outcome.estimates or outcome.differences


class Placed(NamedTuple):
    """A finding, with the op that it belongs to in the job whose dataflow is followed."""

    finding: Finding
    rank: int
    at: int

    @classmethod
    def on(cls, rank: int, finding: Finding) -> "Placed":
        return cls(dataclasses.replace(finding, rank=rank), rank, finding.index)


def placed(rank: int, outcome: Outcome) -> Iterator[Placed]:
    """A finding on the reference shows at the next pair of ops that differs."""
    for finding in outcome.findings:
        index = finding.index
        if finding.side == "reference":
            later = (row for row in differing_pairs(outcome) if row.reference_index >= index)
            row = min(later, key=lambda row: row.reference_index, default=None)
            index = row.candidate_index if row else outcome.trace_lengths["candidate"] - 1
        yield Placed(dataclasses.replace(finding, rank=rank), rank, index)


class _Flow:
    """Walks all ranks' ops in an order that the data allows, as far as the last finding.

    An op's time is one more than that of the op before it, or of any op whose result it received.
    """

    def __init__(self, job: Job, found: list[Placed]) -> None:
        self.times = {rank: array("q") for rank in job.traces}
        self.reached: dict[tuple[int, int], int] = {}
        self._job = job
        self._faults = {(each.rank, each.at) for each in found}
        self._taint: defaultdict[int, dict[Version, int]] = defaultdict(dict)
        while len(self.reached) < len(self._faults):
            moved = [self._advance(rank, must=False) for rank in self.times]
            # Ranks that wait for each other have records that do not belong together.
            if not (any(moved) or any(self._advance(rank, must=True) for rank in self.times)):
                break

    def _advance(self, rank: int, *, must: bool) -> bool:
        trace, times = self._job.traces[rank], self.times[rank]
        start = len(times)
        while len(times) < len(trace) and len(self.reached) < len(self._faults):
            op = trace[len(times)]
            senders = self._senders(rank, op)
            ready = [self._sent_at(peer, sender) for peer, sender in senders]
            if None in ready and not (must and len(times) == start):
                break
            times.append(max([*times[-1:], *filter(None, ready)], default=0) + 1)
            self._pass_on(rank, op, any(self._is_tainted(*each) for each in senders))
        return len(times) > start

    def _senders(self, rank: int, op: Op) -> list[tuple[int, Op]]:
        exchange = exchange_of(op) if op.kind == "collective" else None
        senders = self._job.senders(exchange).items() if exchange else ()
        return [(peer, sender) for peer, sender in senders if sender and peer != rank]

    def _sent_at(self, rank: int, sender: Op) -> int | None:
        last = max((value.version[1] for value in sender.values_of("input")), default=-1)
        times = self.times[rank]
        return None if last >= len(times) else times[last] if last >= 0 else 0

    def _is_tainted(self, rank: int, sender: Op) -> bool:
        """A collective with other arguments spoils what every member gets."""
        if (rank, sender.index) in self._faults and "reduce_op" in sender.arguments:
            return True
        return any(value.version in self._taint[rank] for value in sender.values_of("input"))

    def _pass_on(self, rank: int, op: Op, has_received: bool) -> None:
        taint, is_fault = self._taint[rank], (rank, op.index) in self._faults
        reached = _FROM_ELSEWHERE * has_received
        for part in parts_of(op) if taint or reached else ():
            level = max((taint.get(value.version, 0) for value in part.dependencies), default=0)
            if level := max(level, _FROM_ELSEWHERE * has_received):
                taint |= {value.version: level for value in part.output_values}
                reached = max(reached, level)
        if is_fault:
            self.reached[rank, op.index] = reached
            for value in op.output_values:
                taint.setdefault(value.version, _FROM_HERE)


def _stands_alone(finding: Finding, op: Op) -> bool:
    """Whether it would be a fault whatever the op had been given."""
    if finding.cause == "kernel":
        return op.kind == "collective" or not has_non_finite_input(op)
    if finding.cause == "compiler" and op.kind == "collective":  # it shows what a peer sent
        return False
    is_weight = finding.cause == "input" and bool(finding.details.get("tensor"))
    return is_weight or finding.cause in ("argument", "compiler", "random")


def _has_unknown_sender(finding: Finding) -> bool:
    """Graph cannot be followed into a receive from any source, so any rank may explain it."""
    return finding.details.get("absent_ranks") == []


def ordered(job: Job, found: Iterable[Placed], *, are_sifted: bool = True) -> tuple[Finding, ...]:
    """The culprit first. Unless they `are_sifted`, findings may echo others of their own rank."""
    every = [each for each in found if each.rank in job.traces]
    origins = {each.rank for each in every if not _has_unknown_sender(each.finding)}
    every = [e for e in every if not (_has_unknown_sender(e.finding) and origins - {e.rank})]
    if len(every) < 2:
        return tuple(each.finding for each in every)
    flow, bar = _Flow(job, every), _FROM_ELSEWHERE if are_sifted else _FROM_HERE
    every.sort(key=lambda each: (flow.times[each.rank][each.at], each.rank))
    alone = [e for e in every if _stands_alone(e.finding, job.traces[e.rank][e.at])]
    explained = {each[1:] for each in alone}
    kept = [
        each.finding
        for each in every
        if (flow.reached[each.rank, each.at] < bar and each[1:] not in explained) or each in alone
    ]
    return culprit_first(_merged(kept or [each.finding for each in every]))


def _merged(findings: list[Finding]) -> Iterator[Finding]:
    """Ranks that run one program may all have the same fault."""
    groups: defaultdict[Hashable, list[Finding]] = defaultdict(list)
    for each in findings:
        groups[each.cause, each.op, each.side, each.source, each.phase].append(each)
    for first, *rest in groups.values():
        ranks = {each.rank for each in (first, *rest) if each.rank is not None}
        if not (others := ranks - {first.rank}):
            yield first
            continue
        message = f"{first.message} The same is found on {listed(others)}."
        details: Mapping[str, object] = {**first.details, "ranks": sorted(ranks)}
        yield dataclasses.replace(first, message=message, details=details)
