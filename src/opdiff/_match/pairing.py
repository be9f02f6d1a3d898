"""Accounts for every result of either run: it is paired, it is a mismatch, or it is an aside."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from opdiff._evidence.distances import IDENTICAL, distance, is_measurable
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Side
from opdiff._graph.graph import UNINITIALISED, Graph
from opdiff._graph.results import Kind, Result, are_named, results_of
from opdiff._graph.versions import on_sides
from opdiff._match.estimating import Estimator
from opdiff._match.identical import are_one_run
from opdiff._match.leftovers import Leftovers, Mismatch
from opdiff._match.links import Links
from opdiff._match.named import CANNOT_CUT, by_names, may_be_chance
from opdiff._match.pairs import ValuePair
from opdiff._match.pieces import by_numbers, by_rows, by_totals
from opdiff._match.recorded import Recorded
from opdiff._match.rejoining import Rejoining
from opdiff._match.results import Pool, ResultPair
from opdiff._match.twins import Twins
from opdiff._ops.numbers import is_inexact
from opdiff._trace.model import NAMED
from opdiff._trace.schema import BESIDE_NAMES

_UNBOUNDED = "it is far from the other side's, and only full traces can show if that is rounding"


@dataclass(frozen=True)
class Pairing:
    """Attributes:
    asides: what only one side gives, and does not bear on the rest, such as a line for a log.
    unknown: results that could be neither paired nor told apart, each with the reason.
    unshared: for each side, the ops that lead to a mismatch and make numbers of their own.
    is_one_run: every op is identical, so results without a name were not even looked for.
    """

    pairs: list[ResultPair]
    mismatches: list[Mismatch] = field(default_factory=list)
    asides: list[tuple[Side, Result]] = field(default_factory=list)
    unknown: list[tuple[Side, Result, str]] = field(default_factory=list)
    unshared: Mapping[Side, Collection[int]] = field(
        default_factory=lambda: dict.fromkeys(SIDES, ())
    )
    twins: Twins | None = None
    is_one_run: bool = False


def pair_results(
    links: Links, tolerance: Tolerance, estimator: Estimator | None, progress: Callable[[int], None]
) -> Pairing:
    rows = links.rows
    if len(naming := [side for side, g in links.graphs.items() if are_named(g.trace)]) == 1:
        links.notes.append(f"Only the {naming[0]} names its results, so the names play no part")
    computes = links.graphs["candidate"].have_role("compute", "move")[rows.candidate]
    if are_one_run(*links.traces, rows, links.identical[rows.candidate[computes]]):
        return Pairing(_as_named(links), is_one_run=True)
    pool = Pool(links, {side: _results_of(graph, links) for side, graph in links.graphs.items()})
    pool.by_links()
    unknown = _set_aside(pool)
    scales = {r.value: r.scale for own in pool.left.values() for r in own if r.scale != 1}
    recorded = Recorded(links, scales, tolerance, estimator)
    if tolerance.is_given or estimator:
        found = _by_values(pool, recorded, tolerance, unknown)
        for pair in (pair for pair in found.pairs if pair.proof == "values"):
            if estimator and estimator.is_excused_blindly(pair.values, pair.gap):
                found.unknown.append(("candidate", pair.result, _UNBOUNDED))
        return found
    if not all(pool.left.values()):  # twins could then only show that an aside is no news
        only_links = _OnlyLinks(links, scales, tolerance, None)
        quick = _by_values(pool.copy(), only_links, tolerance, unknown)
        if not quick.mismatches:
            return quick
    _reopen_lucky(pool)
    if local := _by_rejoining(pool):
        return local
    wanted = {side: [r for r in own if r.value.numel] for side, own in pool.left.items()}
    found = _by_values(pool.copy(), Twins(links, wanted, progress), tolerance, unknown)
    if found.mismatches and found.twins and found.twins.has_chosen:
        # One side may have been given the other's choices, as a trainer is a sampler's tokens.
        twins = Twins(links, wanted, progress, keeps_choices=True)
        found = _by_values(pool, twins, tolerance, unknown)
    return found


def _reopen_lucky(pool: Pool) -> None:
    lone = (pair for pair in pool.pairs if pair.result.is_named and may_be_chance(pair.values))
    pool.reopen([pair for pair in lone if not pool.links.are_linked(*pair.values)])


def _by_rejoining(before: Pool) -> Pairing | None:
    """None unless every result pairs up, once twins have run where the sides differ."""
    left = {side: [result.value for result in own] for side, own in before.left.items()}
    if not (local := Rejoining(before.links, left)).run():
        return None
    pool = Pool(local.links, before.results)
    pool.by_links()
    unknown = _set_aside(pool)
    _reopen_lucky(pool)
    for a, b in pool.counterparts():
        if pool.may_pair(a, b) and local.agree((a.value, b.value)):
            pool.add(a, b, "twins")
    if any(pool.left.values()):
        return None
    shown = {pair.result for pair in before.pairs}
    pairs = [
        dataclasses.replace(pair, proof="twins")
        if pair.proof == "same ops" and pair.result not in shown
        else pair
        for pair in pool.pairs
    ]
    return Pairing(pairs, unknown=unknown)


def _as_named(links: Links) -> list[ResultPair]:
    reference, candidate = links.traces
    found, by_name = {}, are_named(reference, candidate)
    beside = candidate.environment.get(BESIDE_NAMES)
    for a, b in zip(reference.results, candidate.results, strict=True):
        if by_name and not (b.root == NAMED or (b.parameter and beside) or beside == "all"):
            continue
        kind: Kind = "gradient" if b.parameter else "output"
        result = Result(b.name, kind, candidate.step_before(b.after), b.value, b.root)
        found[b.value.serial] = ResultPair(result, (a.value, b.value), IDENTICAL, "identical")
    return list(found.values())


class _OnlyLinks(Recorded):
    def agree(self, values: ValuePair) -> bool:
        return False


def _results_of(graph: Graph, links: Links) -> list[Result]:
    found = results_of(graph, by_name=are_named(*links.traces))
    if cut := [t.steps - 1 for t in links.traces if t.ended_early]:  # the rest is unfinished
        return [
            r for r in found if r.kind == "output" or (r.kind != "weight" and r.step < min(cut))
        ]
    if graph.has_gaps:  # what looks like an end may have been read by an op that is missing
        return [dataclasses.replace(result, kind="state") for result in found]
    if all(result.kind == "state" for result in found):  # as where a filter cut the run short
        return [dataclasses.replace(result, kind="tensor") for result in found]
    return found


def _set_aside(pool: Pool) -> list[tuple[Side, Result, str]]:
    """Drops what need not pair. Returns the results that cannot be read."""
    unknown = []
    aligned = {result for both in pool.counterparts() for result in both}
    for side, graph in pool.graphs.items():
        inner = _inner_outputs(graph, pool.results[side]) if pool.left[side] else set()
        for result in list(pool.left[side]):
            value = result.value
            is_inner = result.kind == "output" and not result.is_end and value.writer in inner
            is_unread = not (is_measurable(value) or value.is_sketched)
            if is_unread and not graph.has_gaps:
                unknown.append((side, result, str(value.skipped)))
            is_spare = result.kind == "state" and result not in aligned
            if is_inner or is_unread or is_spare:
                del pool.left[side][result]
    for pair in pool.pairs:
        if pair.apart is None and not any(value.is_sketched for value in pair.values):
            reason = pair.values[0].skipped or pair.values[1].skipped
            if reason and reason != UNINITIALISED:
                unknown.append(("candidate", pair.result, reason))
    return unknown


def _inner_outputs(graph: Graph, results: Sequence[Result]) -> set[int]:
    """The ops that lead to a module's output. Where layers are called one by one, only the last
    one's output is a result: those before it may be scaled, folded or laid out in any way."""
    outputs = (result.value for result in results if result.kind == "output")
    inputs = [v for out in outputs for part in graph.writing_parts(out) for v in part.dependencies]
    phases = graph.trace.columns.ops["phase"]
    return set(graph.upstream(inputs, lambda v: is_inexact(v.dtype) and not phases[v.writer]))


def _by_values(
    pool: Pool,
    oracle: Twins | Recorded,
    tolerance: Tolerance,
    unknown: list[tuple[Side, Result, str]],
) -> Pairing:
    twins = oracle if isinstance(oracle, Twins) else None
    unknown = list(unknown)
    mismatches = by_names(pool, oracle, tolerance, unknown)
    if all(pool.left.values()):
        pool.by_values(oracle, "twins" if twins else "values")
        _drop_spares(pool)
        mismatches += _rivals(pool, oracle)
        by_rows(pool, twins, tolerance)
        if twins:
            by_numbers(pool, twins)
            by_totals(pool, twins)
    for values in twins.obligations if twins else ():
        if twins and not twins.agree(values):
            given = {side: Result("input", "state", 0, value) for side, value in on_sides(values)}
            mismatches.append(Mismatch(given))
    mismatches += _uneven_outputs(pool)
    if twins is None and _may_be_pieces(pool):
        unknown.append(("candidate", next(iter(pool.left["candidate"])), CANNOT_CUT))
        return Pairing(pool.pairs, mismatches, [], unknown, _unshared(pool, mismatches, oracle))
    rest = Leftovers(pool, oracle, has_mismatches=bool(mismatches))
    if not any(trace.ended_early for trace in pool.links.traces):
        mismatches += rest.mismatches
    unshared = _unshared(pool, mismatches, oracle)
    return Pairing(pool.pairs, mismatches, rest.asides, unknown, unshared, twins)


def _drop_spares(pool: Pool) -> None:
    """A gradient need not pair where a step was skipped, nor again once it has been clipped."""
    for left in pool.left.values():
        for result in [r for r in left if r.kind == "gradient" and not r.is_end]:
            del left[result]


def _rivals(pool: Pool, oracle: Twins | Recorded) -> list[Mismatch]:
    found = []
    for a, b in pool.counterparts():
        values, is_alike = (a.value, b.value), a.value.shape == b.value.shape
        apart = distance(*values) if is_alike else None
        if (apart and apart.is_identical) or (is_alike and oracle.agree(values)):
            pool.add(a, b, "twins" if isinstance(oracle, Twins) else "values")
        elif a.value.numel > 1 or not _is_a_share_of_a_batch(pool, a, b):
            found.append(Mismatch({"reference": a, "candidate": b}))
            del pool.left["reference"][a], pool.left["candidate"][b]
    return found


def _is_a_share_of_a_batch(pool: Pool, a: Result, b: Result) -> bool:
    """Whether one side computes this number more often, as it does a loss over micro-batches."""
    counts = (
        sum(r.name == own.name and pool.step_of(r) == pool.step_of(own) for r in pool.results[side])
        for side, own in zip(SIDES, (a, b), strict=True)
    )
    return len(set(counts)) > 1


def _uneven_outputs(pool: Pool) -> list[Mismatch]:
    """Outputs that later ops read may hold more, such as padding, but only on one side."""
    found = []
    unmet: dict[Side, dict[Hashable, Result]] = {side: {} for side in SIDES}
    for side, left in pool.left.items():
        for result in [r for r in left if not r.is_end]:
            del left[result]
            if result.kind == "output" and not result.value.skipped:
                unmet[side].setdefault((result.root, result.name, result.value.shape[-1:]), result)
    for key, b in unmet["candidate"].items():
        if (a := unmet["reference"].get(key)) and a.value.numel > 1 and b.value.numel > 1:
            found.append(Mismatch({"reference": a, "candidate": b}))
    return found


def _may_be_pieces(pool: Pool) -> bool:
    left, right = ([r.value for r in own if r.value.shape] for own in pool.left.values())
    return len(left) != len(right) and sum(v.numel for v in left) == sum(v.numel for v in right)


def _unshared(
    pool: Pool, mismatches: list[Mismatch], oracle: Twins | Recorded
) -> dict[Side, set[int]]:
    def on(side: Side) -> set[int]:
        wrong = [each.results[side].value for each in mismatches if side in each.results]
        linked = pool.links.linked[side]
        own = {v.version for v in wrong if v.writer is not None and not linked[v.writer]}
        graph = pool.graphs[side]
        return set(
            graph.upstream(wrong, lambda v: v.version in own or not oracle.is_shared(side, v))
        )

    return {side: on(side) for side in SIDES}
