"""`precision`: rounding tipped a branch, an index or a step, and the runs went separate ways."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from opdiff._blame import symptoms
from opdiff._evidence.metrics import is_all_finite
from opdiff._findings import SIDES, Finding, Side
from opdiff._graph.graph import Graph
from opdiff._graph.scaling import skipped_steps
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._match.pairs import Pair, ValuePair
from opdiff._ops import traits
from opdiff._trace import Op, Value


class Steered(NamedTuple):
    """A number or an index that rounding tipped, after which the runs did different things."""

    finding: Finding
    values: ValuePair | None = None


def steering(
    links: Links, pairing: Pairing, finding: Finding, ops: Mapping[Side, Op]
) -> Steered | None:
    """What rounding tipped, if the sides' doing different things at `ops` follows from it."""
    at = SIDES.index(finding.side)
    for read in (links.pair("candidate", index) for index in reversed(links.branches)):
        if read and read.ops[at].step == finding.step and read.ops[at].index < finding.index:
            return _branch(read)
    if overflow := _overflow_before(links, finding):
        return Steered(overflow)
    first, op = links.first_rerouting, ops.get("candidate")
    has_flipped = first < len(links.rerouted) and (not pairing.twins or pairing.twins.has_chosen)
    follows = op is None or (op.index >= first and links.rerouted[op.index])
    flip = links.pair("candidate", first) if has_flipped and follows else None
    if flip and flip.ops[at].index <= finding.index:
        return Steered(symptoms.flipped_choice(flip, "the runs then do different things"))
    return None


def _branch(read: Pair) -> Steered:
    reference, candidate = (op.returned for op in read.ops)
    message = (
        f"A flipped choice: Python reads {candidate} here on the candidate and {reference} on the "
        "reference, and the runs then do different things. Every op before it rounds correctly."
    )
    details = {"how": "flipped choice"}
    found = Finding.at(read.candidate, "candidate", "precision", message, details=details)
    return Steered(found, next(iter(read.inputs), None))


def lone_skip(graphs: Mapping[Side, Graph]) -> Steered | None:
    skipped = {side: skipped_steps(graph.trace) for side, graph in graphs.items()}
    if not (steps := skipped["reference"].keys() ^ skipped["candidate"].keys()):
        return None
    side = next(side for side in SIDES if min(steps) in skipped[side])
    op = skipped[side][min(steps)]
    message = f"GradScaler finds an overflow here, and skips step {op.step} on the {side} only."
    details = {"how": "overflow", "skipped_step": op.step}
    return Steered(Finding.at(op, side, "precision", message, details=details))


def _overflow_before(links: Links, finding: Finding) -> Finding | None:
    """Some code runs only to catch an overflow, as T5's clamp does in float16."""
    graph = links.graphs[finding.side]
    guard = graph.trace[finding.index]

    def is_lost(value: Value) -> bool:
        return not (value.skipped or is_all_finite(value))

    for index in graph.upstream(traits.read_inputs(guard).values(), is_lost):
        pair = links.pair(finding.side, index)
        if not (pair and pair.gap == math.inf and links.linked[finding.side][index]):
            continue
        if found := symptoms.caught_overflow(finding.side, graph.parts(index)[0], guard):
            return found
    return None
