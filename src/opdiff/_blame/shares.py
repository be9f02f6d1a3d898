"""Whose rounding makes the gap between two results, line by line and to first order."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._blame.damage import joint_gap
from opdiff._check.budget import Outputs
from opdiff._check.replay import CannotReplay, obstacle, replay
from opdiff._evidence.metrics import differences, norm
from opdiff._findings import SIDES, Contribution, Side
from opdiff._findings.wording import other
from opdiff._graph.parts import Part
from opdiff._match.links import Links
from opdiff._match.pairs import ValuePair
from opdiff._match.results import ResultPair
from opdiff._ops.numbers import as_float64, is_inexact, unit
from opdiff._thresholds import NOTICEABLE
from opdiff._trace import Op, Value, Version
from opdiff._trace.schema import NONE

_SHOWN = 5
_SMALLEST_SHARE = 0.02
# A side whose results are this much finer is left out, if the other explains all but this share.
_FAR_FINER, _REST = 1000, 0.1
_LARGE_LEAF = 1 << 17  # elements, from which a second replay is cheaper than a gradient

# For a gap that cannot be a finding, a float64 pass back through each side is not always worth it.
_MOST_OPS, _MOST_ELEMENTS = 20_000, 1 << 26
_SLIGHT, _QUICK_OPS, _QUICK_ELEMENTS = 1e-4, 1000, 1 << 24  # below which it is float32's own noise


class Share(NamedTuple):
    """Of one op's rounding in a gap, or of `leaf`'s having been cast before that op read it."""

    side: Side
    op: Op
    share: float
    leaf: ValuePair | None = None  # the narrow form, and the wide one
    is_quantised: bool = False  # then `leaf` is the weight, and what the other side makes of it


def shares_of(links: Links, results: Sequence[ResultPair]) -> list[Share]:
    """The sum for each line and op, the largest first. The results count as one vector."""
    results = [r for r in results if 0 < r.gap < math.inf and _is_differentiable(r)]
    if not results or (routes := _routes(links, results)) is None:
        return []
    directions = {result: _direction(result) for result in results}
    squares = sum(norm(direction) ** 2 for direction in directions.values())
    sums: dict[Hashable, Share] = {}
    units = [max(unit(result.values[at].dtype) for result in results) for at in range(2)]
    for at in sorted(range(2), key=units.__getitem__, reverse=True):
        side, sign = SIDES[at], 2 * at - 1
        is_explained = abs(sum(each.share for each in sums.values()) - 1) < _REST
        if is_explained and units[at] * _FAR_FINER < max(units):
            break
        own = (r for r in results if side in r.sides and squares)
        seeds = [(r.values[at], sign * directions[r] / squares / r.scales[at]) for r in own]
        for found in _shares(links, side, routes[side], seeds):
            key = found.leaf[0].storage if found.leaf else (found.op.name, found.op.source)
            earlier = sums.get((side, key), found._replace(share=0.0))
            sums[side, key] = found._replace(share=earlier.share + found.share)
    # The last digits depend on the number of threads.
    netted = (each._replace(share=round(each.share, 8)) for each in _netted(sums.values()))
    return sorted(netted, key=lambda each: -each.share)


def contributions(shares: Sequence[Share]) -> tuple[Contribution, ...]:
    """Some roundings undo others, so those that add to the gap are taken as the whole."""
    if any(abs(each.share) > 2 for each in shares):  # too far from linear to mean anything
        return ()
    whole = max(sum(each.share for each in shares if each.share > 0), 1.0)
    return tuple(
        _contribution(each, whole)
        for each in [each for each in shares if each.is_quantised or not each.leaf][:_SHOWN]
        if each.share / whole >= _SMALLEST_SHARE
    )


def _contribution(share: Share, whole: float) -> Contribution:
    op, side = share.op, other(share.side) if share.is_quantised else share.side
    weight = (share.leaf[0].label or str(share.leaf[0])) if share.leaf else None
    return Contribution(op.name, side, op.source, share.share / whole, weight)


def route_of(
    links: Links,
    side: Side,
    results: Sequence[ResultPair],
    since: int | None = None,
    most: float = math.inf,
) -> list[int]:
    """The ops that lead to the results, from the start of the step that made them."""
    values = {
        each: [result.values[at] for result in results if each in result.sides]
        for at, each in enumerate(SIDES)
    }
    graph, rival = links.graphs[side], links.graphs[other(side)]
    steps, partners = graph.trace.columns.ops["step"], links.partners[side]
    if since is None:
        since = max((int(steps[v.writer]) for v in values[side] if v.writer is not None), default=0)
    # Where both sides have rounded alike on their way, that makes no gap.
    is_alike = links.identical[np.arange(len(steps)) if side == "candidate" else partners]
    is_alike &= partners != NONE
    is_alike &= not any(each.trace.has_compiled_code for each in links.graphs.values())
    if links.is_rewritten and values[other(side)]:  # a trainer's side may run the sampler too
        floats = rival.upstream(values[other(side)], lambda value: is_inexact(value.dtype))
        is_alike &= np.isin(partners, floats)
    return graph.upstream(
        values[side], lambda v: steps[v.writer] >= since and not is_alike[v.writer], most
    )


def _is_differentiable(result: ResultPair) -> bool:
    return all(v.dtype.is_floating_point and not v.skipped for v in result.values)


def _routes(links: Links, results: Sequence[ResultPair]) -> dict[Side, list[int]] | None:
    """None where going back along them is not worth it."""
    if (gap := joint_gap(results)) > NOTICEABLE:
        return {side: route_of(links, side, results) for side in SIDES}
    routes, most = {}, _QUICK_OPS if gap < _SLIGHT else _MOST_OPS
    for side in SIDES:
        routes[side] = route_of(links, side, results, most=most)
        if len(routes[side]) > most:
            return None
    ops = (links.graphs[side].trace[index] for side in SIDES for index in routes[side])
    sizes = [value.numel for op in ops for value in op.input_values]
    if gap < _SLIGHT:
        return routes if sum(sizes) <= _QUICK_ELEMENTS else None
    return routes if max(sizes, default=0) <= _MOST_ELEMENTS else None


def _direction(result: ResultPair) -> Tensor:
    reference, candidate = (value.peek() for value in result.values)
    if result.scales != (1, 1):
        reference, candidate = (
            reference.double() / result.scales[0],
            candidate.double() / result.scales[1],
        )
    return differences(reference, candidate.reshape(reference.shape))[2]


def _netted(shares: Iterable[Share]) -> Iterator[Share]:
    """Where both sides round alike at one line, that makes no gap."""
    lines = defaultdict(list)
    for each in shares:
        line = each.op.source and (each.op.source.function, each.op.source.code)
        lines[id(each) if each.leaf else (each.op.name, line)].append(each)
    for own in lines.values():
        yield max(own, key=lambda each: each.share)._replace(share=sum(each.share for each in own))


def _shares(
    links: Links, side: Side, route: list[int], seeds: list[tuple[Value, Tensor]]
) -> Iterator[Share]:
    """Each op's own rounding error, dotted with the results' sensitivity to that op's output."""
    graph, sensitivity = links.graphs[side], dict[Version, Tensor]()
    if graph.dtypes <= {torch.float64}:
        return
    for value, direction in seeds:
        with torch.enable_grad():
            memory = _differentiable(value)
            (seed,) = _gradients([value.window(memory)], [direction.reshape(value.shape)], [memory])
        _accumulate(sensitivity, value.version, seed)
    # The float side's weight stands in for the code, which has no derivative.
    copies = links.leaves.quantised[other(side)]
    restored = {q.weight.version: (q.weight, q.restored) for q in copies if q.restored}
    casts = links.leaves.cast_on(side) | restored
    large = {version: pair[1] for version, pair in casts.items() if _can_stand_in(*pair)}
    small = casts.keys() - large.keys()
    for part in (part for index in reversed(route) for part in graph.parts(index)):
        if not any(value.version in sensitivity for value in part.output_values):
            continue
        if obstacle(part.op):
            for value in part.output_values:
                sensitivity.pop(value.version, None)
            continue
        try:
            own, exact, weights = _pull_back(part, sensitivity, small)
            yield Share(side, part.op, own)
            for version in {value.version for value in part.inputs} & large.keys():
                share = _share_of_leaf(part, version, large[version], exact, weights)
                yield Share(side, part.op, share, casts[version], version in restored)
        except (CannotReplay, RuntimeError):  # an op without a derivative ends this path
            continue
        for version in {value.version for value in part.inputs} & small & sensitivity.keys():
            narrow, wide = casts[version]
            error = differences(wide.peek(), narrow.peek())[2].nan_to_num_(0, 0, 0)
            share = float((narrow.window(sensitivity.pop(version)) * error).sum())
            yield Share(side, part.op, share, (narrow, wide), version in restored)


def _can_stand_in(narrow: Value, wide: Value) -> bool:
    is_alike = (narrow.strides, narrow.offset) == (wide.strides, wide.offset)
    return is_alike and narrow.numel >= _LARGE_LEAF and narrow.fills_storage and wide.fills_storage


def _share_of_leaf(
    part: Part, version: Version, wide: Value, exact: Outputs, weights: Outputs
) -> float:
    """From how the outputs move when the leaf is not rounded."""
    unrounded = replay(
        part, lambda v: v.window(wide.read_memory()) if v.version == version else v.peek()
    )
    moves = (weight * (exact[at].detach() - unrounded[at]) for at, weight in weights.items())
    return sum(float(move.nan_to_num_(0, 0, 0).sum()) for move in moves)


def _gradients(outputs: list[Tensor], weights: list[Tensor], of: list[Tensor]) -> Sequence[Tensor]:
    """Through a scalar, since giving autograd the weights makes it import sympy."""
    with torch.enable_grad():
        terms = [(output * weight).sum() for output, weight in zip(outputs, weights, strict=True)]
    return torch.autograd.grad(terms, of, allow_unused=True)


def _differentiable(value: Value) -> Tensor:
    return value.read_memory().to(torch.float64, copy=True).requires_grad_()


def _pull_back(
    part: Part, sensitivity: dict[Version, Tensor], casts: Container[Version]
) -> tuple[float, Outputs, Outputs]:
    """The part's own share, its exact outputs, and the results' sensitivity to those."""
    op = part.op
    computed = [
        v
        for v in part.inputs
        if (v.writer is not None or v.version in casts) and v.dtype.is_floating_point and v.numel
    ]
    memories = {value.version: _differentiable(value) for value in computed}
    with torch.enable_grad():
        exact = replay(part, lambda v: v.window(memories[v.version]) if v in computed else v.peek())
    share, weights = 0.0, {}
    earlier = {after: op.input_values[before] for before, after in op.written.items()}
    for position, tensor in exact.items():
        value = op.output_values[position]
        if (
            not value.dtype.is_floating_point
            or (whole := sensitivity.pop(value.version, None)) is None
        ):
            continue
        weight = weights[position] = value.window(whole).clone()
        error = (as_float64(value.peek()) - tensor.detach()).nan_to_num_(0, 0, 0)
        share += float((weight * error).nan_to_num_(0, 0, 0).sum())
        if position in earlier and not value.fills_storage:
            value.window(whole).zero_()
            _accumulate(sensitivity, earlier[position].version, whole)
    if live := [at for at in weights if exact[at].requires_grad]:
        outputs, seeds = ([own[at] for at in live] for own in (exact, weights))
        pulled = _gradients(outputs, seeds, list(memories.values()))
        for version, gradient in zip(memories, pulled, strict=True):
            if gradient is not None:
                _accumulate(sensitivity, version, gradient.nan_to_num(0, 0, 0))
    return share, exact, weights


def _accumulate(sensitivity: dict[Version, Tensor], version: Version, addition: Tensor) -> None:
    sensitivity[version] = sensitivity[version] + addition if version in sensitivity else addition
