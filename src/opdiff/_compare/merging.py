"""Adds the ranks' outcomes up to one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from opdiff._findings import Coverage, Drift, Finding, Outcome, Side, Unpaired
from opdiff._findings.alignment import COMPARED, IDENTICAL
from opdiff._graph.jobs import listed
from opdiff._trace import Frame


def _total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()).most_common())


def _coverage(each: list[Coverage]) -> Coverage:
    return Coverage(
        ops=sum(coverage.ops for coverage in each),
        compared=sum(coverage.compared for coverage in each),
        skipped=_total(coverage.skipped for coverage in each),
        identical=sum(coverage.identical for coverage in each),
        not_replayed=_total(coverage.not_replayed for coverage in each),
    )


def _sentences(
    outcomes: Mapping[int, Outcome], of: Callable[[Outcome], Iterable[str]], always: bool
) -> list[str]:
    """Each once, with its ranks unless all of them say so."""
    ranks = defaultdict(list)
    for rank, outcome in outcomes.items():
        for sentence in dict.fromkeys(of(outcome)):
            ranks[sentence].append(rank)
    return [
        text if len(some) == len(outcomes) and not always else f"On {listed(some)}: {text}"
        for text, some in ranks.items()
    ]


def _worst_drift(outcomes: Iterable[Outcome]) -> tuple[Drift, ...]:
    steps = defaultdict(list)
    for drift in (drift for outcome in outcomes for drift in outcome.drift):
        steps[drift.step].append((drift.output, drift.gradients))

    def largest(gaps: Iterable[float | None]) -> float | None:
        return max((gap for gap in gaps if gap is not None), default=None)

    return tuple(
        Drift(step, *map(largest, zip(*steps[step], strict=True))) for step in sorted(steps)
    )


def _unpaired(outcomes: Iterable[Outcome]) -> tuple[Unpaired, ...]:
    counts: Counter[tuple[Side, str, Frame | None]] = Counter()
    for group in (group for outcome in outcomes for group in outcome.unpaired):
        counts[group.side, group.op, group.source] += group.count
    return tuple(Unpaired(*key, count) for key, count in counts.items())


def _agreeing_before(outcome: Outcome, culprit: Finding) -> int:
    """The culprit need not be the first finding that its rank's own judge knew of."""
    rows = outcome.alignment
    column = getattr(rows, culprit.side)
    if culprit.index not in column:
        return outcome.agreeing_before
    before = rows.state[: column.index(culprit.index)]
    return sum(before.count(rows.states[state]) for state in (COMPARED, IDENTICAL))


def merged(
    outcomes: Mapping[int, Outcome],
    findings: tuple[Finding, ...],
    doubts: list[str],
    notes: list[str],
) -> Outcome:
    """What is about one op's position, such as the traces' lengths, is the culprit's rank's."""
    every = list(outcomes.values())
    blamed = findings[0].rank if findings else None
    lead = (
        outcomes[blamed] if blamed in outcomes and blamed is not None else next(iter(every), None)
    )
    return Outcome(
        findings=findings,
        coverage=_coverage([outcome.coverage for outcome in every]),
        trace_lengths=lead.trace_lengths if lead else {},
        doubts=(*doubts, *_sentences(outcomes, lambda each: each.doubts, always=True)),
        notes=(*notes, *_sentences(outcomes, lambda each: each.notes, always=False)),
        unpaired=_unpaired(every),
        results=tuple(result for outcome in every for result in outcome.results),
        drift=_worst_drift(every),
        contributions=lead.contributions if lead and not findings else (),
        agreeing_before=_agreeing_before(lead, findings[0]) if lead and findings else 0,
        inheriting=lead.inheriting if lead else 0,
        token=lead.token if lead else None,
        basis=lead.basis if lead else "",
    )
