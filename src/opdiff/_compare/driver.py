"""Compares two traces, whatever they hold: graph, check, match, blame, and then the claims."""

import contextlib
import dataclasses
from collections.abc import Callable

from opdiff._blame.generation import with_calls
from opdiff._blame.ledger import Ledger
from opdiff._blame.rules import Rules
from opdiff._check.accelerating import replaying_on
from opdiff._check.replay import plain_torch
from opdiff._compare import claims
from opdiff._compare.admitting import admit_pair
from opdiff._compare.early import outcome_at
from opdiff._compare.examining import Examination
from opdiff._compare.summary import summarised
from opdiff._compare.workers import BY_DEFAULT, Means
from opdiff._compare.zooming import plan_zoom
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Outcome, Progress, Side
from opdiff._graph.graph import Graph
from opdiff._match import identical
from opdiff._match.align import align
from opdiff._match.align.rows import Row
from opdiff._match.estimating import Estimator
from opdiff._match.linking import Linker
from opdiff._match.links import Links
from opdiff._match.pairing import pair_results
from opdiff._match.walking import Walk
from opdiff._trace import Trace
from opdiff._trace.cores import one_thread
from opdiff._trace.schema import NONE, Table


def stage(progress: Progress, name: str, total: int, start: int = 0) -> Callable[[int], None]:
    progress(name, start, total)
    return lambda done: progress(name, start + done, total)


def compare_traces(
    reference: Trace,
    candidate: Trace,
    tolerance: Tolerance,
    progress: Progress,
    means: Means = BY_DEFAULT,
) -> Outcome:
    ledger = Ledger()
    admit_pair(reference, candidate, ledger)
    traces: dict[Side, Trace] = {"reference": reference, "candidate": candidate}
    with plain_torch():
        graphs = {side: Graph(side, trace) for side, trace in traces.items()}
        progress("Aligning", 0, 1)
        links = Links(graphs, rows := align(reference, candidate))
        are_equal = identical.equal_rows(reference, candidate, rows)
        columns: dict[Side, Table] = {"reference": rows.reference, "candidate": rows.candidate}
        are_passed = are_equal | identical.equal_to_sketches(reference, candidate, rows)
        examination = Examination(graphs, columns, ~are_passed, tolerance)
        checks = examination.checks
        estimator = None if links.can_be_rerun or tolerance.is_given else Estimator(links)
        walk = Walk(links, Linker(links, checks, tolerance, estimator), are_equal)

        is_awaited = bool(means.first or means.announce) and links.can_be_rerun
        frontiers = examination.run(means.executor, progress)
        with replaying_on(means.device), contextlib.closing(frontiers):
            for frontier in frontiers:
                if is_awaited and (row := examination.suspect) < frontier:
                    is_awaited = False
                    walk.on_to(row + 1, examination.figures, lambda _: None)
                    early = outcome_at(row, links, checks, tolerance, ledger)
                    if early and means.first:
                        return with_calls(early, traces)
                    if early and means.announce and examination.has_much_left:
                        means.announce(early.findings[0])
        with one_thread():
            walk.on_to(len(rows), examination.figures, stage(progress, "Linking ops", len(rows)))
        del examination, walk  # their tables are large

        replayed = stage(progress, "Pairing results", len(reference) + len(candidate))
        with replaying_on(means.device):
            pairing = pair_results(links, tolerance, estimator, replayed)
        if means.device and pairing.twins and pairing.mismatches:  # only the CPU may blame
            pairing = pair_results(links, tolerance, estimator, replayed)

        rules = Rules(links, checks, pairing, tolerance, ledger)
        rules.apply(stage(progress, "Judging ops", len(rows)))
        progress("Judging results", 0, 1)
        shown = claims.harmless_rounding(links, pairing, rules, tolerance, ledger)
        claims.right_kernels(checks, ledger, estimator)
        claims.same_program(links, pairing, ledger)
        rules.compiled.finish()

        outcome = summarised(links, checks, pairing, shown, tolerance, ledger)
        if estimator and links.estimates and reference.golden is None:
            zoom = plan_zoom(traces, rows, outcome.findings, _least_certain(links, estimator))
            outcome = dataclasses.replace(outcome, zoom=zoom)
    reference.verify()
    candidate.verify()
    return with_calls(outcome, traces)


def _least_certain(links: Links, estimator: Estimator) -> list[Row]:
    rows = []
    for _, side, index in sorted(estimator.nearness.values(), key=lambda each: -each[0]):
        partner = int(links.partners[side][index])
        theirs = None if partner == NONE else partner
        rows.append(Row(index, theirs) if side == "reference" else Row(theirs, index))
    return list(dict.fromkeys(rows))
