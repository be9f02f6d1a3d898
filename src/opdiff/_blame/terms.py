"""Sharpens a finding at an op of which each rank computes one term of the single process's sum.

No term is among the single process's numbers, so the first rank's is named even if it is right.
The recorded values say whether a term is wrong, or the way in which the terms are put together.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opdiff._evidence.metrics import gap
from opdiff._findings import Finding, Place
from opdiff._graph.graph import Graph
from opdiff._match.parting import is_plain, only_moves
from opdiff._ops import replayable, traits
from opdiff._ops.tables import names
from opdiff._thresholds import ALIKE
from opdiff._trace import Op, Trace, Value

_KEEP_A_TERM = names("add sub mul div neg sum mean")  # it may still be reduced after these
_SAMPLED = 64  # elements of a row, by which it is looked for
_FURTHEST = 8  # ops between a term and the finding
_WORDS = {"sum": "sum", "avg": "mean"}


def with_terms(finding: Finding, single: Trace, ranks: Mapping[int, Graph]) -> Finding:
    """`finding` is the job's, at an index of its rank's trace."""
    if finding.cause != "structure" or finding.rank is None:
        return finding
    graph = ranks[finding.rank]
    ops = _sources(graph, graph.trace[finding.index])
    found = (_explained(finding, finding.rank, op, single, ranks) for op in ops)
    return next(filter(None, found), None) or _undivided(finding, graph, len(ranks)) or finding


def _undivided(finding: Finding, graph: Graph, count: int) -> Finding | None:
    """A result that is too large by the number of ranks, after a sum over them."""
    if count < 2 or not math.isclose(finding.details.get("factor", 0), count, rel_tol=ALIKE):
        return None
    start = graph.trace[finding.index]
    reached = {value.version for value in start.output_values}
    for op in map(graph.trace.__getitem__, range(start.index + 1, len(graph.trace))):
        if not any(value.version in reached for value in op.input_values):
            continue
        if op.kind == "collective" and op.arguments.get("reduce_op") == "sum":
            message = (
                f"It sums over {count} ranks, and `{finding.details.get('result')}` is the "
                f"reference's times {count}. A division by the number of ranks is missing: here, "
                f"or at {start.source}."
            )
            details = {**finding.details, "origin": "operand", "origin_rank": finding.rank}
            found = Finding.at(op, "candidate", "structure", message, rank=finding.rank)
            return dataclasses.replace(found, details=details, origin=Place.of(start, "candidate"))
        reached.update(value.version for value in op.output_values)
    return None


def _sources(graph: Graph, op: Op) -> list[Op]:
    """The op, and then those whose output it may only be passing on. The nearest come first."""

    def enters(value: Value) -> bool:
        found.append(writer := graph.trace[value.version[1]])
        return _keeps_a_term(writer) and len(found) < _FURTHEST

    found = [op]
    if op.kind == "collective" or _keeps_a_term(op):
        graph.upstream(traits.read_inputs(op).values(), enters)
    computing = (each for each in found if each.kind == "op" and traits.role(each) == "compute")
    return sorted(computing, key=lambda each: -each.index)


def _keeps_a_term(op: Op) -> bool:
    return only_moves(op) or traits.functional_name(op.name) in _KEEP_A_TERM


def _explained(
    finding: Finding, rank: int, op: Op, single: Trace, ranks: Mapping[int, Graph]
) -> Finding | None:
    terms = _namesakes(ranks, rank, op)
    if len(terms) < 2 or not all(is_plain(each.output_values[0]) for each in terms.values()):
        return None
    whole, how = next(_totals(single, terms), (None, "sum"))
    if whole is None:
        if (whole := _whole_product(single, terms)) is None:
            return None
        places = {each: _places(whole, term) for each, term in terms.items()}
        if wrong := _wrong_slice(whole, terms, places, ranks):
            return _instead(finding, whole, *wrong)
        if op.name != "aten.mm" or sum(map(len, places.values())) < _factors(whole)[1].shape[0]:
            return None
    effect = f"The {_WORDS[how]} of what the ranks compute at {op.source} is what the reference has"
    if (reached := next(_collectives_after(ranks[rank], op), None)) is None:
        message = f"{effect}, but no collective reduces it. An all-reduce may be missing."
        return _instead(finding, whole, rank, op, message, None)
    collective, is_unchanged = reached
    if is_unchanged and (given := collective.arguments.get("reduce_op", how)) != how:
        message = f"Its reduce op is '{given}'. {effect}, and that takes '{how}'."
        return _instead(finding, whole, rank, collective, message, op)
    return None


def _instead(
    finding: Finding, whole: Op, rank: int, op: Op, message: str, origin: Op | None
) -> Finding:
    details: dict[str, Any] = {"result": finding.details.get("result")}
    details |= {"origin": "operand", "origin_rank": rank} if origin else {}
    found = Finding.at(op, "candidate", "structure", message, details=details, rank=rank)
    return dataclasses.replace(
        found,
        counterpart=Place.of(whole, "reference"),
        origin=Place.of(origin, "candidate") if origin else None,
    )


def _namesakes(ranks: Mapping[int, Graph], rank: int, op: Op) -> dict[int, Op]:
    """The same run of the same expression, on each rank that has it."""

    def runs(graph: Graph) -> list[Op]:
        return [each for each in graph.trace.named(op.name) if _key(each) == _key(op)]

    own = [each.index for each in runs(ranks[rank])]
    every = {each: runs(graph) for each, graph in ranks.items() if op.output_values}
    return {r: ops[own.index(op.index)] for r, ops in every.items() if len(ops) == len(own)}


def _key(op: Op) -> object:
    return op.step, op.phase, op.site, [value.shape for value in op.output_values]


def _totals(single: Trace, terms: Mapping[int, Op]) -> Iterator[tuple[Op, str]]:
    """The single process's ops of that name which give the terms' sum or mean, and not a term."""
    first = next(iter(terms.values()))
    tensors = [op.output_values[0].peek().double() for op in terms.values()]
    total = torch.stack(tensors).sum(0)
    for op in single.named(first.name):
        value = op.output_values[0] if op.output_values else None
        if value and is_plain(value) and (op.step, value.shape) == (first.step, total.shape):
            for how, made in (("sum", total), ("avg", total / len(terms))):
                if gap(value.peek(), made) < ALIKE < min(gap(value.peek(), t) for t in tensors):
                    yield op, how


def _collectives_after(graph: Graph, op: Op) -> Iterator[tuple[Op, bool]]:
    """Those that the op's output goes into, and whether it reaches them unchanged."""
    reached = {op.output_values[0].version: True}
    for later in map(graph.trace.__getitem__, range(op.index + 1, len(graph.trace))):
        read = traits.read_inputs(later).values()
        found = [reached[value.version] for value in read if value.version in reached]
        if found and later.kind == "collective":
            yield later, all(found)
        elif found and _keeps_a_term(later):
            reached |= {v.version: only_moves(later) and all(found) for v in later.output_values}


def _factors(op: Op) -> list[Value]:
    """Of a product of two matrices, and otherwise none."""
    values = [v for name in replayable.FACTORS.get(op.name, ()) for v in op.values_of(name)]
    return values if all(len(v.shape) == 2 and is_plain(v) for v in values) else []


def _whole_product(single: Trace, terms: Mapping[int, Op]) -> Op | None:
    """One over a longer inner dimension, of which some rank's is over a part."""
    for whole in single.named(*replayable.FACTORS) if all(map(_factors, terms.values())) else ():
        for op in terms.values() if _factors(whole) else ():
            (a, b), (left, right) = _factors(op), _factors(whole)
            is_alike = (op.step, a.shape[0], b.shape[1]) == (
                whole.step,
                left.shape[0],
                right.shape[1],
            )
            if is_alike and b.shape[0] < right.shape[0]:
                own = _places(whole, op, _SAMPLED)
                pairs = (
                    (right.peek()[own], b.peek()[: len(own)]),
                    (left.peek()[:, own], a.peek()[:, : len(own)]),
                )
                if all(gap(*pair) < ALIKE for pair in pairs):
                    return whole
    return None


def _places(whole: Op, term: Op, most: int | None = None) -> Tensor:
    """For each row of the term's second factor, the nearest of the whole's."""
    own, theirs = (_factors(op)[1].peek()[:, :_SAMPLED].double() for op in (term, whole))
    return torch.cat([torch.cdist(few, theirs).argmin(1) for few in own[:most].split(_SAMPLED)])


def _wrong_slice(
    whole: Op, terms: Mapping[int, Op], places: Mapping[int, Tensor], ranks: Mapping[int, Graph]
) -> tuple[int, Op, str, Op | None] | None:
    """The first rank whose factors are not one part of the single process's, or not its own."""
    left, right = (value.peek() for value in _factors(whole))
    taken = torch.zeros(len(right), dtype=torch.bool)
    faults = {}
    for rank, op in terms.items():
        (a, b), own = _factors(op), places[rank]
        is_next = own.equal(torch.arange(len(own)) + int(taken.sum()))
        if gap(right[own], b.peek()) > ALIKE:
            faults[rank] = b, "Its second factor is no slice of the reference's."
        elif gap(left[:, own], a.peek()) > ALIKE:
            faults[rank] = (
                a if is_next else b,
                (
                    f"Its second factor is {_span(own)} of the reference's, but its first is not "
                    "those columns of the reference's first."
                ),
            )
        elif taken[own].any():
            faults[rank] = (
                b,
                f"Its second factor is {_span(own)} of the reference's, as an earlier rank's is.",
            )
        taken[own] = True
    for rank, (value, message) in faults.items():
        opening = "Each rank computes one term of the reference's product, and this one is wrong."
        return rank, terms[rank], f"{opening} {message}", _cut(ranks[rank], value)
    return None


def _span(places: Tensor) -> str:
    return f"from rows {int(places.min())} to {int(places.max())}"


def _cut(graph: Graph, value: Value) -> Op | None:
    """The last view to take a part of a weight, on the way from the last collective."""
    ops = graph.upstream([value], lambda each: graph.maker(each).kind != "collective")
    inputs = (each for at in reversed(ops) for part in graph.parts(at) for each in part.inputs)
    for base, views in map(graph.route, (value, *inputs)):
        maker = graph.writer(base)
        for view, at in views if maker is None or maker.rng is not None else ():
            if view.input_values and view.output_values[at].numel < view.input_values[0].numel:
                return view
    return None
