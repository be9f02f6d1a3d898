"""Which operand of the culprit is the wrong one, if any can be shown to be.

The other side may run the same op on the same other operands. Or the op, tried on one of the other
side's tensors, may give the other side's numbers.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from opdiff._check.replay import CannotReplay, obstacle, replay
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._match.numbers import Numbers, sample_of
from opdiff._match.parting import (
    Parting,
    Source,
    has_numbers,
    in_one_row,
    inner_steps,
    only_moves,
    route_to,
)
from opdiff._ops import replayable, traits
from opdiff._trace import Op, Value

_RIVALS, _LARGEST = 16, 1 << 22  # ops on the other side, and elements in an operand
_TRIALS, _TRIED_ELEMENTS = 96, 1 << 27
_BEHIND = 48  # ops between the culprit and where the other side parts


class Operands(NamedTuple):
    """An op's inputs, by what is known against them.

    Attributes:
        wrong: those that are shown to be.
        unmade: of those, the ones for which this side has not made the right numbers either.
        transposed: one that is right but for a transpose.
        odd: those with numbers that the other side's sources were not given.
        open: all that are not shown to be right, the likeliest first.
        earlier: what goes into a wrong one, since the other side parted.
    """

    wrong: list[Value]
    unmade: list[Value]
    transposed: Value | None
    odd: list[Value]
    open: list[Value]
    earlier: list[Value]


class _Call(NamedTuple):
    """`used` has the numbers that the op's wrong outputs were made from."""

    op: Op
    used: dict[Value, Tensor]


def examined(parting: Parting, side: Side, op: Op) -> Operands:
    rival, rows = other(side), {each: way.own for each, way in parting.ways.items()}
    if sum(value.writer is not None for value in op.input_values) > 1:
        narrowed = {each: in_one_row(parting, each) for each in SIDES}
        rows = narrowed if any(each.op.index == op.index for each in narrowed[side]) else rows
    sources = {each.op.index for each in parting.ways[rival].sources}
    firsts = [each for each in rows[rival] if each.op.index in sources][:_RIVALS]
    alike = [each for each in rows[rival] if _job(each.op) == _job(op)][:_RIVALS]
    theirs = _calls(parting, rival, [*firsts, *alike])
    calls = _calls(parting, side, (each for each in rows[side] if each.op.index == op.index))
    own = {value: numbers for call in calls for value, numbers in call.used.items()}
    odd = _not_among(own, theirs[: len(firsts)])
    every = list(dict.fromkeys([*odd, *traits.read_inputs(op).values()]))
    peers = (call for call in theirs[len(firsts) :] if len(_not_among(own, [call])) < len(own))
    peer = next(peers, None)
    wrong = _not_among(own, [peer]) if peer else []
    is_unmade = peer and any(_is_lacking(parting, side, each) for each in peer.used.values())
    unmade, transposed = wrong if is_unmade else [], None
    if not wrong and (mended := _mended(parting, side, op, rows[rival][:_RIVALS])):
        value, tensor = mended
        wrong, transposed = [value], value if tensor is None else None
        unmade = wrong if tensor is not None and _is_lacking(parting, side, tensor) else []
    is_late = peer and unmade and peer.op.index not in sources
    earlier = _since(parting, side, unmade, theirs[0]) if is_late and firsts else []
    return Operands(wrong, unmade, transposed, odd, wrong or every, earlier)


def _job(op: Op) -> str:
    name = traits.canonical_name(op)
    return "product" if name in replayable.MATMULS else name


def _calls(parting: Parting, side: Side, sources: Iterable[Source]) -> list[_Call]:
    masks = [
        (op, {v: _widened(v, mask) for v, mask in used.items() if _is_handy(v) and mask.any()})
        for op, used, _ in sources
    ]
    exact = _exact(parting, side, (value for _, own in masks for value in own))
    return [_Call(op, {v: exact[v][mask] for v, mask in own.items()}) for op, own in masks]


def _is_handy(value: Value) -> bool:
    return has_numbers(value) and value.numel <= _LARGEST


def _widened(value: Value, mask: Tensor) -> Tensor:
    """Sums of 16-bit numbers are often shared by chance, which leaves holes in a wrong row."""
    return mask.any(-1, keepdim=True).expand(value.shape) if value.dtype.itemsize < 4 else mask


def _exact(parting: Parting, side: Side, values: Iterable[Value]) -> dict[Value, Tensor]:
    wanted = list(dict.fromkeys(values))
    route = route_to(parting.ways[side].walk.graph, wanted)
    return dict(zip(wanted, parting.twins.fresh()[side].values(route, wanted), strict=True))


def _not_among(own: dict[Value, Tensor], calls: list[_Call]) -> list[Value]:
    """A zero is nobody's number, and yet it tells where the calls were given none."""
    given = [tensor for call in calls for tensor in call.used.values()]
    numbers, has_zeros = Numbers(list(map(sample_of, given))), not all(t.all() for t in given)
    return [
        value
        for value, tensor in own.items()
        if numbers.look_up(sample_of(tensor)).lacking.any() or not (has_zeros or tensor.all())
    ]


def _is_lacking(parting: Parting, side: Side, tensor: Tensor) -> bool:
    """Whether a tensor of the other side's has numbers that this side never makes."""
    lacking = parting.ways[other(side)].walk.theirs.find(tensor).lacking
    return bool(lacking.any() or tensor.isinf().any())


def _mended(
    parting: Parting, side: Side, op: Op, rivals: list[Source]
) -> tuple[Value, Tensor | None] | None:
    """An operand, and the other side's tensor that mends the op. None for its own transpose."""
    walk, own = parting.ways[side].walk, parting.ways[other(side)].walk.theirs
    parts, size = walk.graph.parts(op.index), sum(value.numel for value in op.input_values)
    trials = min(_TRIALS, _TRIED_ELEMENTS // max(size, 1))
    if len(parts) != 1 or obstacle(op) or only_moves(op) or trials < 2:
        return None
    exact = _exact(parting, side, parts[0].inputs)

    def mends(value: Value, tensor: Tensor) -> bool:
        """Whether the op then gives numbers which so far only the other side has."""
        given = exact | {value: tensor}
        with contextlib.suppress(CannotReplay, LookupError):
            outputs = replay(parts[0], lambda v: given[v] if v in given else v.peek())
            output = outputs[parts[0].outputs[0]]
            if (shared := walk.theirs.find(output).shared).any():
                return bool((shared & own.find(output).lacking).any())
        return False

    operands = {value: tensor for value, tensor in exact.items() if has_numbers(value)}
    squares = ((v, None, t.mT) for v, t in operands.items() if _is_square(op, v))
    borrowed = (
        (value, tensor, fitted)
        for tensor in _tensors_of(parting, other(side), rivals)
        if (tensor != tensor.flatten()[:1]).any()
        for value in operands
        if value.writer is not None or value.numel == tensor.numel()
        if tensor.is_complex() == value.dtype.is_complex
        for fitted in _fitted(tensor, value)
    )
    for value, tensor, fitted in itertools.islice(itertools.chain(squares, borrowed), trials):
        if mends(value, fitted):
            return value, tensor
    return None


def _is_square(op: Op, value: Value) -> bool:
    """A pointwise op on a transpose can give the same numbers in other places."""
    return (
        len(value.shape) > 1 and value.shape[-1] == value.shape[-2] and not traits.is_pointwise(op)
    )


def _tensors_of(parting: Parting, side: Side, sources: list[Source]) -> Iterator[Tensor]:
    """What they are given, and their steps."""
    graph = parting.ways[side].walk.graph
    parts = [part for each in sources for part in graph.parts(each.op.index)]
    parts = [part for part in parts if all(value.numel <= _LARGEST for value in part.inputs)]
    exact = _exact(parting, side, (v for p in parts for v in (*p.inputs, *p.output_values)))
    met = set[Value]()
    for part in parts:
        yield from (exact[v] for v in part.inputs if has_numbers(v) and v not in met)
        met.update(part.inputs)
        yield from inner_steps(part, lambda v: exact[v] if v in exact else v.peek())


def _fitted(tensor: Tensor, value: Value) -> Iterator[Tensor]:
    """In the operand's shape: in order, as its memory lies, or else row by row."""
    flat = tensor.reshape(-1)
    if len(flat) == value.numel:
        yield flat.view(value.shape)
        if value.fills_storage and 0 not in value.strides:
            laid = flat.contiguous().as_strided(value.shape, value.strides)
            yield from [laid] * (not laid.is_contiguous())
    elif len(flat) and tensor.shape[-1:] == value.shape[-1:]:
        yield flat.repeat(-(-value.numel // len(flat)))[: value.numel].view(value.shape)


def _since(parting: Parting, side: Side, operands: list[Value], source: _Call) -> list[Value]:
    """The inputs of the ops that lead to the operands from what the other side's source is given.

    A mask that lets one key through makes no new number: it puts a known one in another's place.
    """
    graph = parting.ways[side].walk.graph
    parts = [part for at in graph.upstream(operands)[-_BEHIND:] for part in graph.parts(at)]
    exact = _exact(parting, side, (v for p in parts for v in p.output_values if _is_handy(v)))
    given = [sample_of(tensor) for tensor in source.used.values() if tensor.any()]
    holding = set()
    for value, tensor in exact.items():
        numbers = Numbers([sample_of(tensor)])
        if any(not numbers.look_up(each).lacking.any() for each in given):
            holding.add(value.version)
    between = set(graph.upstream(operands, lambda value: value.version not in holding))
    found = list[Value]()
    for part in parts:
        if part.op.index in between and any(value.version in holding for value in part.inputs):
            holding.update(value.version for value in part.output_values)
            found += part.inputs
    return found[::-1]
