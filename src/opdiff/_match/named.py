"""Pairs the results that the user has named. Each must equal the one of the same name."""

from collections import defaultdict

from opdiff._evidence.distances import distance
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.results import Result
from opdiff._match.leftovers import Mismatch
from opdiff._match.pieces import by_numbers, by_rows, by_totals
from opdiff._match.recorded import Recorded
from opdiff._match.results import Pool
from opdiff._match.twins import Twins

CANNOT_CUT = "its pieces lie otherwise on the other side, and what was recorded cannot be cut"


def by_names(
    pool: Pool,
    oracle: Twins | Recorded,
    tolerance: Tolerance,
    unknown: list[tuple[Side, Result, str]],
) -> list[Mismatch]:
    """Takes all of them out of the pool."""
    groups: defaultdict[str, dict[Side, list[Result]]] = defaultdict(lambda: {s: [] for s in SIDES})
    for side in SIDES:
        for result in [each for each in pool.left[side] if each.is_named]:
            groups[result.name][side].append(result)
            del pool.left[side][result]
    found = []
    for name, group in groups.items():
        if pool.is_named_as_often(name):
            found += _one_by_one(pool, oracle, group)
            continue
        twins = oracle if isinstance(oracle, Twins) else None
        sizes = {sum(result.value.numel for result in own) for own in group.values()}
        rest = _in_pieces(pool.holding(group), twins, tolerance) if all(group.values()) else group
        if twins is None and len(sizes) == 1 and not tolerance.is_given:
            unknown.append(("candidate", group["candidate"][0], CANNOT_CUT))
        elif all(rest.values()):
            found.append(Mismatch({side: own[0] for side, own in rest.items()}))
        else:
            found += (m for side, own in rest.items() for r in own if (m := _lone(pool, side, r)))
    return found


def _one_by_one(
    pool: Pool, oracle: Twins | Recorded, group: dict[Side, list[Result]]
) -> list[Mismatch]:
    found, theirs = [], {result.call: result for result in group["reference"]}
    for a, b in ((theirs[b.call], b) for b in group["candidate"] if b.call in theirs):
        values, is_alike = (a.value, b.value), a.value.shape == b.value.shape
        apart = distance(*values) if is_alike else None
        if (apart and apart.is_identical) or (is_alike and oracle.agree(values)):
            pool.add(a, b, "twins" if isinstance(oracle, Twins) else "values")
        else:
            found.append(Mismatch({"reference": a, "candidate": b}))
    return found


def _in_pieces(pool: Pool, twins: Twins | None, tolerance: Tolerance) -> dict[Side, list[Result]]:
    """One side names a batch, say, and the other each of its samples. Returns what is left."""
    by_rows(pool, twins, tolerance)
    if twins:
        by_numbers(pool, twins)
        by_totals(pool, twins)
    return {side: list(left) for side, left in pool.left.items()}


def _lone(pool: Pool, side: Side, result: Result) -> Mismatch | None:
    counts = pool.name_counts
    if counts[other(side)][result.name]:
        return Mismatch({side: result}, "repeated" if result.call else "lone")
    if pool.graphs[other(side)].trace.has_compiled_code:  # where `result` does nothing
        pool.links.notes.append(f"Only the {side} names `{result.name}`, which was not compared")
        return None
    return Mismatch({side: result}, "unnamed")
