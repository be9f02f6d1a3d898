"""Says how the ranks' named results make up a single process's: as copies, pieces or terms.

This only chooses what is held against what. Whether the two are equal is for the twins to show.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from opdiff._evidence.metrics import is_bitwise_equal, same_bytes
from opdiff._graph.deliveries import Held
from opdiff._graph.graph import Graph
from opdiff._graph.joining import Gathering, Whole
from opdiff._graph.results import results_of
from opdiff._ops import traits
from opdiff._ops.tables import names
from opdiff._trace import Result, Value
from opdiff._trace.model import NAMED

# The gradient of a slice, and of a chunk, is zero in the rest of the tensor.
_PADDING = names("slice_backward select_backward cat stack")


class Asked(NamedTuple):
    """A named result. `single` has it once for each of the job's copies, so that all are judged."""

    single: list[Result]
    gathering: Gathering


def _named(graph: Graph) -> dict[str, list[Result]]:
    """Where Python read a number out of a tensor, with that tensor."""
    given, found = [each for each in graph.trace.results if each.root == NAMED], defaultdict(list)
    for each, result in zip(given, results_of(graph, by_name=True), strict=False):
        found[each.name].append(dataclasses.replace(each, value=result.value))
    return found


def by_names(single: Graph, ranks: Mapping[int, Graph]) -> Iterator[Asked]:
    own, theirs = _named(single), {rank: _named(graph) for rank, graph in ranks.items()}
    for name in dict.fromkeys(name for named in (own, *theirs.values()) for name in named):
        wanted = own.get(name, [])
        given = {rank: named[name] for rank, named in theirs.items() if name in named}
        if {len(results) for results in given.values()} != {len(wanted)}:
            yield Asked(wanted, _in_turn(given, wanted))
            continue
        for call, result in enumerate(wanted):
            shares = [Held(rank, results[call].value) for rank, results in given.items()]
            wholes = _wholes(result.value, shares, ranks)
            copies = len(wholes) if wholes[0].shares[0].value.shape == result.value.shape else 1
            after = {rank: results[call].after for rank, results in given.items()}
            yield Asked([result] * copies, Gathering(result, wholes, after))


def _in_turn(given: Mapping[int, list[Result]], wanted: list[Result]) -> Gathering:
    """As one process would give them. A rank that only repeats another is left out."""
    kept: dict[int, list[Value]] = {}
    for rank, results in given.items():
        own = [result.value for result in results]
        if not any(len(own) == len(v) and all(map(is_copy, own, v)) for v in kept.values()):
            kept[rank] = own
    like = (wanted or next(iter(given.values())))[0]
    after = {rank: results[-1].after for rank, results in given.items()}
    return Gathering(like, [Whole([Held(r, v)]) for r, own in kept.items() for v in own], after)


def is_copy(a: Value, b: Value) -> bool:
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype) and not (a.skipped or b.skipped)
    return is_alike and (same_bytes(a, b) or is_bitwise_equal(a.peek(), b.peek()))


def _distinct(shares: Sequence[Held]) -> list[Held]:
    found: list[Held] = []
    for share in shares:
        found += [share] * (not any(is_copy(share.value, each.value) for each in found))
    return found


def _wholes(value: Value, shares: list[Held], ranks: Mapping[int, Graph]) -> list[Whole]:
    distinct = _distinct(shares)
    apart = [Whole([share]) for share in distinct]
    values = [share.value for share in shares]
    if any(each.skipped for each in (value, *values)) or len({v.dtype for v in values}) > 1:
        return apart
    if any(each.shape != value.shape for each in values):
        pieces = ([share for share in some if share.value.numel] for some in (shares, distinct))
        fitting = (Whole(some, dim) for some in pieces for dim in _dimensions(value, some))
        return [whole] if (whole := next(fitting, None)) else apart
    if value.numel == 1 and len(distinct) > 1 and not value.dtype.is_complex:
        options = [Whole(shares, "sum"), Whole(distinct, "sum")]
        options += [Whole(shares, "avg")] * value.dtype.is_floating_point
        return [min(options, key=lambda whole: abs(_number(whole) - value.peek().item()))]
    return [Whole(shares, "sum")] if are_padded(ranks, shares) else apart


def _dimensions(value: Value, pieces: Sequence[Held]) -> Iterator[int]:
    """Those along which the pieces join to the value's shape."""
    shapes = [piece.value.shape for piece in pieces]
    for dim, size in enumerate(value.shape):
        rests = {(len(shape), shape[:dim], shape[dim + 1 :]) for shape in (value.shape, *shapes)}
        if shapes and len(rests) == 1 and sum(shape[dim] for shape in shapes) == size:
            yield dim


def _number(whole: Whole) -> float:
    total = sum(float(share.value.peek()) for share in whole.shares)
    return total / len(whole.shares) if whole.by == "avg" else total


def are_padded(ranks: Mapping[int, Graph], shares: Sequence[Held]) -> bool:
    """Whether they are gradients of other slices of one tensor. No other sum is left unreduced."""
    values = [share.value for share in shares]
    if len(values) < 2 or len({(v.shape, v.dtype) for v in values}) > 1:
        return False
    if not all(is_padded(ranks[rank], value) and not value.skipped for rank, value in shares):
        return False
    return not (torch.stack([value.peek() != 0 for value in values]).sum(0) > 1).any()


def is_padded(graph: Graph, value: Value) -> bool:
    def is_passed(each: Value) -> bool:
        op = graph.trace[each.writer or 0]
        if traits.role(op) == "move" or traits.functional_name(op.name) == "aten.add":
            return True
        makers.add(op.name if op.phase == "backward" else "")
        return False

    makers = set[str]()
    graph.upstream([value], is_passed)
    return bool(makers) and makers <= _PADDING
