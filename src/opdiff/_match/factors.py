"""Looks for one operand which, scaled, makes the two twins equal.

A fair rewrite and a wrong scale both make numbers that the other side lacks. Only this tells them
apart. Every operand gets a factor of 1, a few backward passes give the direction in which each
moves the result, and those that point along the difference are solved for and then verified.
"""

import contextlib
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from opdiff._findings import Side
from opdiff._findings.wording import other
from opdiff._graph.parts import Part
from opdiff._match.parting import Parting, is_plain, line_of, only_moves
from opdiff._ops import traits
from opdiff._thresholds import SAME_PROGRAM
from opdiff._trace import Op, Value

_MOST_OPS, _MOST_ELEMENTS = 1500, 1 << 22  # autograd keeps the whole twin
_FEWEST = 4  # elements in the result. Fewer could be fitted by any factor
_PROBES, _TRIED, _ITERATIONS = 5, 3, 8
_ALONG = 0.8  # the cosine from which a direction is worth a try


class Operand(NamedTuple):
    """It stands for the same operand in every run of that line."""

    op: Op
    argument: str


class Factor(NamedTuple):
    """Scaling any one of `operands` will do: they lie along one chain of products and sums."""

    value: float
    operands: list[Operand]


def _key(op: Op, argument: str) -> Hashable:
    return line_of(op), argument


def _operands(op: Op) -> dict[Value, str]:
    return {value: name for (name, _), value in traits.read_inputs(op).items() if is_plain(value)}


def _scaled(parting: Parting, side: Side, factors: Mapping[Hashable, Tensor | float]) -> Tensor:
    def scale(part: Part, value: Value, tensor: Tensor) -> Tensor:
        key = _key(part.op, _operands(part.op).get(value, ""))
        if key not in factors:
            return tensor
        # A mask's infinities would make the derivative a NaN.
        is_number = tensor.abs() < 1e30
        return (tensor.where(is_number, 0).double() * factors[key]).where(is_number, tensor)

    way = parting.ways[side]
    twin = parting.twins.fresh(operands=scale)[side]
    return twin.values(way.route, [way.value])[0].reshape(-1)


def mending_factor(parting: Parting, side: Side) -> Factor | None:
    way, theirs = parting.ways[side], parting.ways[other(side)]
    read = sum(value.numel for each in way.own for value in each.used)
    is_small = len(way.route) <= _MOST_OPS and way.size + read <= _MOST_ELEMENTS
    if not (is_small and parting.wrong is not None and is_plain(way.value)):
        return None
    target = theirs.exact.double().reshape(-1)
    gap = target - way.exact.reshape(-1)
    if int(parting.wrong.sum()) < _FEWEST or not gap.sum().isfinite():
        return None
    # A line that ran before the sides parted has shown that it is right.
    start, trace = min((each.op.index for each in way.sources), default=0), way.walk.graph.trace
    cleared = {line_of(trace[at]) for at in way.route if at < start and way.walk.is_shared(at)}
    ops = (each.op for each in reversed(way.own) if not only_moves(each.op))
    ops = (op for op in ops if line_of(op) not in cleared)
    operands = {_key(op, name): Operand(op, name) for op in ops for name in _operands(op).values()}
    keys = sorted(operands, key=lambda key: operands[key].op.index)
    with contextlib.suppress(RuntimeError, IndexError):  # no derivative, or a forged index
        slopes, wanted = _slopes(parting, side, keys, gap)
        cosines = torch.cosine_similarity(slopes, wanted[None], eps=1e-300).abs().nan_to_num(0)
        for _ in range(_TRIED if keys else 0):  # of those that point alike, the earliest first
            if cosines[best := int(cosines.round(decimals=6).argmax())] < _ALONG:
                break
            is_alike = (slopes - slopes[best]).norm(dim=1) <= SAME_PROGRAM * slopes[best].norm()
            guess = 1 + float(wanted[0] / slopes[best, 0])
            if (value := _solved(parting, side, keys[best], guess, target, gap)) is not None:
                return Factor(value, [operands[keys[at]] for at in is_alike.nonzero()[:, 0]])
            cosines[is_alike] = 0
    return None


def _slopes(
    parting: Parting, side: Side, keys: list[Hashable], gap: Tensor
) -> tuple[Tensor, Tensor]:
    """How each factor moves the result, and the gap itself: along the gap, then at random."""
    noise = torch.randn(_PROBES, len(gap), generator=torch.Generator().manual_seed(0)).double()
    probes = torch.cat([gap[None] / gap.norm(), noise])
    with torch.enable_grad():
        factors = torch.ones(len(keys), dtype=torch.float64, requires_grad=True)
        totals = probes @ _scaled(parting, side, dict(zip(keys, factors, strict=True)))
        rows = [torch.autograd.grad(total, factors, retain_graph=True)[0] for total in totals]
    return torch.stack(rows, 1), probes @ gap


def _solved(
    parting: Parting, side: Side, key: Hashable, factor: float, target: Tensor, gap: Tensor
) -> float | None:
    """By the secant method. It gives up where no factor near by would do."""
    allowed = min(SAME_PROGRAM * float(target.norm()), float(gap.norm()) / 1000)
    last, least = 1.0, float(gap.norm())
    for iteration in range(_ITERATIONS):
        left = target - _scaled(parting, side, {key: factor})
        moved = gap - left
        step = float(left @ moved / (moved @ moved)) * (factor - last)
        if (apart := float(left.norm())) <= allowed:
            return factor + step
        if not apart < (0.7 * least if iteration > 1 else torch.inf):
            return None
        last, factor, gap, least = factor, factor + step, left, apart
    return None
