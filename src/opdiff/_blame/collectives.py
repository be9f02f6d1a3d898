"""Judges one rank's collectives, which the judge of a pair of traces takes on trust."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opdiff._blame.ledger import culprit_first
from opdiff._blame.ranks import differing_pairs
from opdiff._check.collectives import error_of
from opdiff._check.replay import CannotReplay
from opdiff._evidence.distances import SPREAD, Distance, distance, rms_of, sketched_source
from opdiff._evidence.metrics import same_bytes
from opdiff._findings import SIDES, Finding, Metrics, Outcome, Side
from opdiff._findings.wording import distinguished, other, percent
from opdiff._graph.exchanges import exchange_of
from opdiff._graph.jobs import Job, listed
from opdiff._ops.numbers import is_inexact, is_precise, unit
from opdiff._trace import Op, Trace, Value
from opdiff._trace.folders import collectives

_AMPLIFICATION = 16
_LARGEST_DRIFT = 0.3


def _replayed(job: Job, op: Op) -> Metrics | bool:
    """Whether it is right, or else how it is wrong. False means that there is no telling."""
    if (exchange := exchange_of(op)) is None or op.raised:
        return False
    if not (exchange.senders and any(value.numel for value in op.output_values)):
        return True
    try:
        return error_of(op, exchange, list(job.senders(exchange).values())) or True
    except CannotReplay:
        return False


def _wrong_result(op: Op, side: Side, error: Metrics) -> Finding:
    has, should = distinguished(error.worst_candidate, error.worst_reference)
    message = (
        f"The {side}'s collective is wrong. From what the ranks sent, element "
        f"{list(error.worst_index)} should be {should}, but is {has}. "
        f"{percent(error.share_off)} of elements are off."
    )
    return Finding.at(op, side, "kernel", message, error=error)


def _is_identical(left: Op, right: Op | None) -> bool:
    if right is None or len(left.output_values) != len(right.output_values):
        return False
    return all(map(same_bytes, left.output_values, right.output_values))


def _length(apart: Distance, value: Value) -> float:
    if apart.relative == math.inf:
        return math.inf
    return apart.relative * apart.rms * math.sqrt(value.numel)


class _Judge:
    """By replay where the tensors are stored, and otherwise by what the ranks sent on each side."""

    def __init__(self, jobs: Mapping[Side, Job], rank: int, traces: Mapping[Side, Trace]) -> None:
        self._jobs, self._rank, self._traces = jobs, rank, traces
        self.replayed: set[tuple[Side, int]] = set()

    def findings(self, outcome: Outcome) -> Iterator[Finding]:
        records = {side: collectives(trace) for side, trace in self._traces.items()}
        if not any(records.values()):
            return
        for side in SIDES:
            yield from filter(None, (self._replay(side, op) for op in records[side]))
        drift, indices = 0.0, {op.index for op in records["candidate"]}
        for row in differing_pairs(outcome):
            if row.candidate_index in indices:
                pair = row.reference_index, row.candidate_index
                if not self.replayed.issuperset(zip(SIDES, pair, strict=True)):
                    ops = (self._traces[side][at] for side, at in zip(SIDES, pair, strict=True))
                    yield from self._by_sides(*ops, drift=drift)
            elif row.phase == "forward":
                gap = getattr(row, "metrics", row).relative_l2
                drift = max(drift, gap) if gap < _LARGEST_DRIFT else drift

    def _replay(self, side: Side, op: Op) -> Finding | None:
        exchange, rival = exchange_of(op), self._jobs[other(side)]
        twin = rival.record(self._rank, exchange.key) if exchange else None
        if _is_identical(op, twin) or not (verdict := _replayed(self._jobs[side], op)):
            return None
        # Wrong on both sides suggests ranks that began recording at different collectives.
        if verdict is not True and twin and isinstance(_replayed(rival, twin), Metrics):
            return None
        self.replayed.add((side, op.index))
        return None if isinstance(verdict, bool) else _wrong_result(op, side, verdict)

    def _by_sides(self, reference: Op, candidate: Op, *, drift: float) -> Iterator[Finding]:
        exchange = exchange_of(candidate)
        if exchange and not exchange.senders:
            return
        outputs = list(zip(reference.output_values, candidate.output_values, strict=False))
        found = [(values, apart) for values in outputs if (apart := distance(*values))]
        if not found:
            return
        values, worst = max(found, key=lambda each: each[1].relative)
        coarsest = max((value.dtype for value in values), key=unit)
        sent, absent = self._sent(reference, candidate, unit(coarsest))
        if sent is None:
            inputs = zip(reference.values_of("input"), candidate.values_of("input"), strict=False)
            own = max((d.relative for v in inputs if (d := distance(*v))), default=0.0)
            slack = (1024 if is_precise(coarsest) else 16) * unit(coarsest)
            if worst.relative <= _AMPLIFICATION * max(own, drift) + slack + worst.floor:
                return
            whose = listed(absent) if absent else "another rank"
            why = f"That came from {whose}, whose part in this collective is not in the traces."
        elif _length(worst, values[1]) <= sent:
            return
        else:
            why = "What the ranks sent does not explain that."
        extent = f"are {worst}" if is_inexact(coarsest) and worst.relative < math.inf else "differ"
        details = {"estimate": worst.to_dict()} if worst.floor else {}
        details |= {"absent_ranks": absent} if sent is None else {}
        message = f"Its results {extent}. {why}"
        yield Finding.at(candidate, "candidate", "tolerance", message, details=details)

    def _sent(self, reference: Op, candidate: Op, rounding: float) -> tuple[float | None, Any]:
        """The L2 distance that the senders' inputs explain, or else the ranks that are unknown."""
        exchanges = exchange_of(reference), exchange_of(candidate)
        if exchanges[0] is None or exchanges[1] is None:
            return None, []
        left, right = (self._jobs[s].senders(e) for s, e in zip(SIDES, exchanges, strict=True) if e)
        absent = [rank for rank in right if not (left.get(rank) and right[rank])]
        if absent:
            return None, [
                rank for rank in absent if rank != exchanges[1].ranks[exchanges[1].member]
            ]
        total = sum(self._explained(rank, left[rank], right[rank], rounding) for rank in right)
        is_linear = candidate.arguments.get("reduce_op") != "product"
        return (2 * SPREAD**2 * total if is_linear else math.inf), []

    def _explained(self, rank: int, left: Op | None, right: Op | None, rounding: float) -> float:
        traces = [self._jobs[side].trace(rank) for side in SIDES]
        assert left and right and traces[0] and traces[1]
        total, members = 0.0, len(self._jobs["candidate"].files)
        for a, b in zip(left.values_of("input"), right.values_of("input"), strict=False):
            a, b = sketched_source(traces[0], a), sketched_source(traces[1], b)
            if (apart := distance(a, b)) is None:
                return math.inf
            size = rms_of(traces[1], b) * math.sqrt(b.numel)
            floor = apart.floor if is_inexact(b.dtype) else 0.0
            total += _length(apart, b) + (math.sqrt(members) * rounding + floor) * size
        return total


def _with_findings(outcome: Outcome, found: Iterable[Finding]) -> Outcome:
    """Each line's first only. Their order among the others is settled with the other ranks'."""
    firsts: dict[object, Finding] = {}
    for finding in found:
        firsts.setdefault((finding.cause, finding.side, finding.source, finding.op), finding)
    return dataclasses.replace(outcome, findings=(*outcome.findings, *firsts.values()))


def _without(counts: Mapping[str, int], done: Iterable[str]) -> dict[str, int]:
    return dict(Counter(counts) - Counter(done))


def with_collectives(
    outcome: Outcome, jobs: Mapping[Side, Job], rank: int, traces: Mapping[Side, Trace]
) -> Outcome:
    judge = _Judge(jobs, rank, traces)
    outcome = _with_findings(outcome, judge.findings(outcome))
    names = (traces[side][index].name for side, index in judge.replayed if side == "candidate")
    left = _without(outcome.coverage.not_replayed, names)
    coverage = dataclasses.replace(outcome.coverage, not_replayed=left)
    return dataclasses.replace(outcome, coverage=coverage)


def with_lone_collectives(outcome: Outcome, traces: Mapping[Side, Trace]) -> Outcome:
    """For one rank's files, compared without the folders around them."""
    jobs = {side: Job(trace.path, {}) for side, trace in traces.items()}
    found = list(_Judge(jobs, 0, traces).findings(outcome))[:1]
    if not found or any(each.index <= found[0].index for each in outcome.findings[:1]):
        return outcome
    return dataclasses.replace(outcome, findings=culprit_first([*found, *outcome.findings]))


def with_own_collectives(outcome: Outcome, job: Job, trace: Trace) -> Outcome:
    """For a rank that is judged with no reference."""
    verdicts = [(op, _replayed(job, op)) for op in collectives(trace) if op.output_values]
    errors = ((op, verdict) for op, verdict in verdicts if isinstance(verdict, Metrics))
    outcome = _with_findings(outcome, (_wrong_result(op, "candidate", e) for op, e in errors))
    before, done = outcome.coverage, [op.kind for op, verdict in verdicts if verdict]
    skipped = _without(before.skipped, done)
    compared = before.ops - sum(skipped.values())
    coverage = dataclasses.replace(before, compared=compared, skipped=skipped)
    return dataclasses.replace(outcome, coverage=coverage)


def wrong_collectives(job: Job, trace: Trace) -> list[Finding]:
    verdicts = ((op, _replayed(job, op)) for op in collectives(trace))
    return [
        _wrong_result(op, "candidate", each) for op, each in verdicts if isinstance(each, Metrics)
    ]
