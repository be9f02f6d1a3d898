"""Pairs the results that the user has named. Each must equal the one of the same name."""

from collections import defaultdict

from opdiff._evidence.distances import distance
from opdiff._evidence.metrics import Tolerance
from opdiff._evidence.rounding import working_unit
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.results import Result
from opdiff._match.leftovers import Mismatch
from opdiff._match.pairs import ValuePair
from opdiff._match.pieces import Group, by_joining, by_totals
from opdiff._match.recorded import Recorded
from opdiff._match.results import Pool
from opdiff._match.twins import Twins
from opdiff._ops.numbers import is_inexact, unit
from opdiff._thresholds import BLUR, SAME_PROGRAM

CANNOT_CUT = "its pieces lie otherwise on the other side, and what was recorded cannot be cut"


def by_names(
    pool: Pool,
    oracle: Twins | Recorded,
    tolerance: Tolerance,
    unknown: list[tuple[Side, Result, str]],
) -> list[Mismatch]:
    """Takes all of them out of the pool."""
    groups: defaultdict[str, Group] = defaultdict(lambda: {side: [] for side in SIDES})
    for side in SIDES:
        for result in [each for each in pool.left[side] if each.is_named]:
            groups[result.name][side].append(result)
            del pool.left[side][result]
    found, twins = [], oracle if isinstance(oracle, Twins) else None
    for name, group in groups.items():
        is_split = len({sum(r.value.numel for r in own) for own in group.values()}) == 1
        is_stored = not any(result.value.skipped for own in group.values() for result in own)
        if pool.is_named_as_often(name):
            found += _one_by_one(pool, oracle, group)
        elif not all(group.values()):
            found += (m for side, own in group.items() for r in own if (m := _lone(pool, side, r)))
        elif is_split and not (twins or (tolerance.is_given and is_stored)):
            unknown.append(("candidate", group["candidate"][0], CANNOT_CUT))
        elif not (is_split and by_joining(pool, group, twins, tolerance)):
            rest = pool.holding(group)
            if twins:
                by_totals(rest, twins)
            if any(rest.left.values()):
                found.append(Mismatch({side: own[0] for side, own in group.items()}))
    return found


def _one_by_one(
    pool: Pool, oracle: Twins | Recorded, group: dict[Side, list[Result]]
) -> list[Mismatch]:
    found, theirs = [], {result.call: result for result in group["reference"]}
    for a, b in ((theirs[b.call], b) for b in group["candidate"] if b.call in theirs):
        values, is_alike = (a.value, b.value), a.value.shape == b.value.shape
        apart = distance(*values) if is_alike else None
        if isinstance(oracle, Twins) and may_be_chance(values):
            apart = None
        if (apart and apart.is_identical) or (is_alike and oracle.agree(values)):
            pool.add(a, b, "twins" if isinstance(oracle, Twins) else "values")
        elif apart and isinstance(oracle, Twins) and apart.relative <= _in_python(pool, values):
            pool.add(a, b, "values")
        else:
            found.append(Mismatch({"reference": a, "candidate": b}))
    return found


def may_be_chance(values: ValuePair) -> bool:
    """Lone 16-bit numbers are often equal although their programs are not."""
    return all(
        v.numel == 1 and unit(v.dtype) > SAME_PROGRAM and v.writer is not None for v in values
    )


def _in_python(pool: Pool, values: ValuePair) -> float:
    """How far apart rounding may leave floats that Python or numpy computed. They have no twin."""
    if all(
        value.writer is not None or value.label or not is_inexact(value.dtype) for value in values
    ):
        return 0.0
    is_array = bool(values[0].shape)  # a lone number comes out of a tensor only by a read
    graphs = [g for g in pool.graphs.values() if is_array or g.have_role("read").any()]
    return BLUR * max((working_unit(dtype) for g in graphs for dtype in g.dtypes), default=0.0)


def _lone(pool: Pool, side: Side, result: Result) -> Mismatch | None:
    counts = pool.name_counts
    if counts[other(side)][result.name]:
        return Mismatch({side: result}, "repeated" if result.call else "lone")
    if pool.graphs[other(side)].trace.has_compiled_code:  # where `result` does nothing
        pool.links.notes.append(f"Only the {side} names `{result.name}`, which was not compared")
        return None
    return Mismatch({side: result}, "unnamed")
