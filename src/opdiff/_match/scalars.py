"""Which scalar arguments stand for one quantity on both sides, although they differ.

There must be a reason in the traces: the sides' dtypes, or numbers that Python read out of tensors.
"""

import math
from collections import deque

import numpy as np

from opdiff._evidence.constants import differ_by_dtype, is_round, is_same_number
from opdiff._findings import Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._match.links import Links, Mark

_POWERS = (1, -1, 2, -2, 0.5, -0.5)
_REMEMBERED = 64  # reads
_FIT = 0.01  # leaves room for an epsilon in a denominator


class Scalars:
    def __init__(self, reference: Graph, candidate: Graph) -> None:
        self._graphs = reference, candidate
        self._reads: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)

    def note_read(self, a: float, b: float) -> None:
        """Of one quantity, which the sides have rounded differently."""
        if a != b and math.isfinite(a - b):
            self._reads.append((a, b))

    def stand_for_one(self, a: float, b: float) -> bool:
        if is_same_number(a, b) or differ_by_dtype(a, b, *(g.dtypes for g in self._graphs)):
            return True
        if is_round(a) and is_round(b):
            return (a, b) in self._reads
        return any(_follow_from(a, b, *read) for read in self._reads)

    def may_follow_from_reads(self, a: float, b: float) -> bool:
        """By some other function, of which the traces say nothing."""
        drift = max((abs(x - y) / max(abs(x), abs(y)) for x, y in self._reads), default=0.0)
        return not (is_round(a) or is_round(b)) and math.isclose(a, b, rel_tol=4 * drift)


def after_reads(links: Links, side: Side) -> set[float]:
    """The scalars that Python may have computed from what it read, and that only this side has.

    Where the same code was given another, `Scalars` has been asked.
    """
    graph = links.graphs[side]
    ops = map(graph.trace.__getitem__, np.flatnonzero(graph.have_role("read")).tolist())
    if not (reads := {op.index: op.returned for op in ops if type(op.returned) is float}):
        return set()
    first, read = min(reads), set(reads.values())
    theirs = {number for _, number in _floats(links.graphs[other(side)])}
    own = _floats(graph)
    is_marked = np.zeros(len(links.partners[side]), bool)
    marked = np.flatnonzero(links.marks["candidate"] & Mark.ARGUMENT)
    is_marked[marked if side == "candidate" else links.partners["candidate"][marked]] = True
    known = theirs | {number for at, number in own if at < first or is_marked[at]}
    return {number for _, number in own if number in read or not is_round(number)} - known


def has_float32_factor(links: Links) -> bool:
    """Whether a scalar near 1, such as a decay, was held in float32."""
    numbers = (x for graph in links.graphs.values() for _, x in _floats(graph))
    return any(0.5 < x < 2 and float(np.float32(x)) == x and not is_round(x) for x in numbers)


def _floats(graph: Graph) -> list[tuple[int, float]]:
    """Each with the first op of its form."""
    ops = graph.first_of_each_form()
    return [(op.index, x) for op in ops for x in op.arguments.values() if type(x) is float]


def _follow_from(a: float, b: float, x: float, y: float) -> bool:
    """Whether they are x and y plus one constant, or one multiple of a power of them."""
    if math.isclose(abs(a - b), abs(x - y), rel_tol=1e-6):
        return True
    if not (0 < a * b < math.inf and x * y > 0):
        return False
    moved, given = math.log(a / b), math.log(x / y)
    return any(math.isclose(moved, power * given, rel_tol=_FIT) for power in _POWERS)
