"""Counts what was compared, and puts it together with what was found."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from opdiff._blame.damage import drift_per_step
from opdiff._blame.ledger import Ledger, in_order
from opdiff._blame.probabilities import log_probabilities
from opdiff._check.kernels import Checks
from opdiff._compare.claims import Shown
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Coverage, Outcome, ResultGap, Side, Unpaired
from opdiff._findings.alignment import COMPARED, IDENTICAL, UNJUDGED, UNPAIRED, Alignment
from opdiff._findings.wording import other
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._trace.schema import NONE, PHASES, Table
from opdiff._trace.sketches import SKETCHED


def coverage_of(alignment: Alignment, ledger: Ledger, not_replayed: Mapping[str, int]) -> Coverage:
    counts = np.bincount(alignment.state, minlength=len(alignment.states)).tolist()
    states = Counter(dict(zip(alignment.states, counts, strict=True)))
    identical = states.pop(IDENTICAL)
    compared = identical + states.pop(COMPARED) + ledger.compared
    del states[UNJUDGED]
    skipped = states + ledger.skipped
    return Coverage(
        compared + skipped.total(),
        compared,
        dict(skipped.most_common()),
        identical,
        dict(Counter(not_replayed).most_common()),
    )


def outcome_of(
    alignment: Alignment,
    ledger: Ledger,
    lengths: Mapping[Side, int],
    not_replayed: Mapping[str, int] | None = None,
) -> Outcome:
    rows = {side: _rows_of(np.asarray(getattr(alignment, side)), lengths[side]) for side in lengths}
    findings = in_order(ledger.findings, lambda finding: int(rows[finding.side][finding.index]))
    first = min((rows[each.side][each.index] for each in findings), default=0)
    return Outcome(
        findings,
        coverage_of(alignment, ledger, not_replayed or {}),
        lengths,
        tuple(dict.fromkeys(ledger.doubts)),
        tuple(dict.fromkeys(ledger.notes)),
        agreeing_before=int(alignment.are(COMPARED, IDENTICAL)[:first].sum()),
        inheriting=ledger.inheriting,
        alignment=alignment,
    )


def _rows_of(column: Table, count: int) -> Table:
    """Each op's row. A view has none, and counts as lying with the op before it."""
    rows = np.full(count, NONE)
    rows[column[column != NONE]] = np.flatnonzero(column != NONE)
    found: Table = rows[np.maximum.accumulate(np.where(rows != NONE, np.arange(count), 0))].clip(0)
    return found


def summarised(
    links: Links,
    checks: Mapping[Side, Checks],
    pairing: Pairing,
    shown: Shown,
    tolerance: Tolerance,
    ledger: Ledger,
) -> Outcome:
    unpaired = tuple(
        each
        for side in SIDES
        for each in _settle_unpaired(links, side, checks[side], pairing, tolerance)
    )
    traces = [graph.trace for graph in links.graphs.values()]
    computes = links.graphs["candidate"].have_role("compute")[links.rows.candidate] & (
        links.rows.candidate != NONE
    )
    if not (pairing.pairs or (computes & links.alignment.are(COMPARED, IDENTICAL)).any()):
        ledger.doubts.append("No computing op could be compared.")
    is_sketched = any(trace.level == "sketch" for trace in traces)
    ledger.notes += links.notes
    if is_sketched and links.estimates:
        ledger.notes.insert(0, _caveat(links, tolerance))
    lengths = {side: len(graph.trace) for side, graph in links.graphs.items()}
    return dataclasses.replace(
        outcome_of(links.alignment, ledger, lengths, links.not_replayed),
        unpaired=unpaired,
        differences=links.differences,
        estimates=links.estimates if is_sketched else None,
        results=tuple(
            ResultGap(r.name, r.kind, r.step, r.apart and r.gap, r.proof) for r in shown.results
        ),
        drift=drift_per_step(shown.results),
        contributions=shown.contributions,
        log_probabilities=tuple(log_probabilities(links, shown.results)),
        basis=_basis(links),
    )


def _settle_unpaired(
    links: Links, side: Side, checks: Checks, pairing: Pairing, tolerance: Tolerance
) -> Iterator[Unpaired]:
    """An unpaired op counts as compared if something that it leads to was."""
    graph, alignment = links.graphs[side], links.alignment
    column, theirs = (
        np.asarray(getattr(alignment, side)),
        np.asarray(getattr(alignment, other(side))),
    )
    rows = np.flatnonzero(
        (column != NONE) & (theirs == NONE) & graph.have_role("compute", "move")[column]
    )
    if not len(rows):
        return
    indices = column[rows]
    alignment.rate(rows, checks.errors[indices], checks.budgets[indices])
    computes = graph.have_role("compute")[indices]
    is_open = alignment.are(UNPAIRED)[rows]
    if tolerance.is_given:
        alignment.settle(rows[is_open & ~computes], "cast or copy on one side")
    else:
        is_cleared = np.isin(indices, _leading_to_a_comparison(links, side, pairing))
        is_cleared |= (checks.scores[indices] > 1) | (~computes & ~np.isnan(checks.scores[indices]))
        if any(
            result.kind == "weight" for result in pairing.pairs
        ):  # its counters act through Python
            is_cleared |= graph.trace.columns.ops["phase"][indices] == PHASES.index("optimizer")
        alignment.settle(rows[is_open & is_cleared], COMPARED)
        for index in indices[is_open & is_cleared & computes].tolist():
            if checks.obstacle(index) not in ("", "random", SKETCHED):
                links.not_replayed[graph.trace[index].name] += 1
    ops = map(graph.trace.__getitem__, indices[computes].tolist())
    counts = Counter((op.name, op.source) for op in ops)
    yield from (Unpaired(side, *key, count) for key, count in counts.items())


def _leading_to_a_comparison(links: Links, side: Side, pairing: Pairing) -> list[int]:
    graph, partners = links.graphs[side], links.partners[side]
    compared = [r.values[SIDES.index(side)] for r in pairing.pairs if side in r.sides]
    compared += (each.results[side].value for each in pairing.mismatches if side in each.results)
    readers = np.unique(graph.last_reads[:-1][partners == NONE])
    compared += (
        v
        for at in readers[partners[readers] != NONE].tolist()
        for v in graph.trace[at].input_values
    )
    return graph.upstream(compared)


def _caveat(links: Links, tolerance: Tolerance) -> str:
    sketched = [side for side, graph in links.graphs.items() if graph.trace.level == "sketch"]
    whose = f"The {sketched[0]} holds" if len(sketched) == 1 else "Both traces hold"
    if tolerance.is_given:
        return f"{whose} sketches, so the tolerance is held by estimate, for the typical element"
    return f"{whose} sketches, so distances between the sides are estimates"


def _basis(links: Links) -> str:
    if not links.by_statistics:
        return ""
    is_all = links.by_statistics == links.alignment.are(COMPARED, IDENTICAL).sum()
    return f"{'' if is_all else f'{links.by_statistics:,} of them '}compared by statistics alone"
