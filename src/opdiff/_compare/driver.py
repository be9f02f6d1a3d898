"""Compares two traces, whatever they hold: graph, check, match, blame, and then the claims."""

import dataclasses
from collections.abc import Callable

from opdiff._blame.generation import with_calls
from opdiff._blame.ledger import Ledger
from opdiff._blame.rules import Rules
from opdiff._check.kernels import Checks, check_ops
from opdiff._check.replay import plain_torch
from opdiff._compare import claims
from opdiff._compare.admitting import admit_pair
from opdiff._compare.summary import summarised
from opdiff._compare.zooming import plan_zoom
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Outcome, Progress, Side
from opdiff._graph.graph import Graph
from opdiff._match import identical
from opdiff._match.align import align
from opdiff._match.align.rows import Row
from opdiff._match.estimating import Estimator
from opdiff._match.linking import Linker
from opdiff._match.links import Links
from opdiff._match.pairing import pair_results
from opdiff._trace import Trace
from opdiff._trace.schema import KINDS, NONE, Table


def stage(progress: Progress, name: str, total: int, start: int = 0) -> Callable[[int], None]:
    progress(name, start, total)
    return lambda done: progress(name, start + done, total)


def compare_traces(
    reference: Trace, candidate: Trace, tolerance: Tolerance, progress: Progress
) -> Outcome:
    ledger = Ledger()
    admit_pair(reference, candidate, ledger)
    traces: dict[Side, Trace] = {"reference": reference, "candidate": candidate}
    with plain_torch():
        graphs = {side: Graph(side, trace) for side, trace in traces.items()}
        progress("Aligning", 0, 1)
        links = Links(graphs, align(reference, candidate))
        are_equal = identical.equal_rows(reference, candidate, links.rows)
        checks = _check(links, ~are_equal & (not tolerance.is_given), progress)

        estimator = None if links.can_be_rerun or tolerance.is_given else Estimator(links)
        linker = Linker(links, checks, tolerance, estimator)
        linker.walk(are_equal, stage(progress, "Linking ops", len(links.rows)))
        replayed = stage(progress, "Pairing results", len(reference) + len(candidate))
        pairing = pair_results(links, tolerance, estimator, replayed)

        rules = Rules(links, checks, pairing, tolerance, ledger)
        rules.apply(stage(progress, "Judging ops", len(links.rows)))
        progress("Judging results", 0, 1)
        shown = claims.harmless_rounding(links, pairing, rules, tolerance, ledger)
        claims.right_kernels(checks, ledger, estimator)
        claims.same_program(links, pairing, ledger)
        rules.compiled.finish()

        outcome = summarised(links, checks, pairing, shown, tolerance, ledger)
        if estimator and links.estimates and reference.golden is None:
            zoom = plan_zoom(traces, links.rows, outcome.findings, _least_certain(links, estimator))
            outcome = dataclasses.replace(outcome, zoom=zoom)
    reference.verify()
    candidate.verify()
    return with_calls(outcome, traces)


def _check(links: Links, rows: Table, progress: Progress) -> dict[Side, Checks]:
    """The ops in these rows, on each side alone."""
    wanted = {}
    for side, column in zip(SIDES, (links.rows.reference, links.rows.candidate), strict=True):
        graph, indices = links.graphs[side], column[rows & (column != NONE)]
        is_eager = graph.trace.columns.ops["kind"][indices] != KINDS.index("compiled")
        wanted[side] = indices[graph.have_role("compute", "move")[indices] & is_eager]
    total, starts = sum(map(len, wanted.values())), (0, len(wanted["reference"]))
    return {
        side: check_ops(
            links.graphs[side], wanted[side], stage(progress, "Checking ops", total, start)
        )
        for side, start in zip(SIDES, starts, strict=True)
    }


def _least_certain(links: Links, estimator: Estimator) -> list[Row]:
    rows = []
    for _, side, index in sorted(estimator.nearness.values(), key=lambda each: -each[0]):
        partner = int(links.partners[side][index])
        theirs = None if partner == NONE else partner
        rows.append(Row(index, theirs) if side == "reference" else Row(theirs, index))
    return list(dict.fromkeys(rows))
