"""How a rank's tensor relates to the whole one: a part of it, a term of a sum, or both."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opdiff._trace import Op, Trace

Shape = tuple[int, ...]
_MOST_CUTS = 256


class Cut(NamedTuple):
    """A dimension that is `outer` blocks, of each of which the rank has a range."""

    outer: int
    start: int
    length: int


class Layout(NamedTuple):
    """The sum over `ranks`, divided by `divisor`, is the whole tensor cut in each dimension."""

    cuts: tuple[Cut, ...]
    ranks: tuple[int, ...]
    divisor: int = 1

    def part_of(self, whole: Tensor) -> Tensor:
        for dim, cut in enumerate(self.cuts):
            if cut.outer * cut.length != whole.shape[dim]:
                blocks = whole.unflatten(dim, (cut.outer, -1))
                whole = blocks.narrow(dim + 1, cut.start, cut.length).flatten(dim, dim + 1)
        return whole


def _chunk(size: int, count: int, place: int) -> tuple[int, int]:
    """Where a piece of `torch.chunk` starts, and its length."""
    step = -(-size // count)
    start = min(place * step, size)
    return start, min(step, size - start)


def _cuts(whole: int, own: int, counts: Sequence[int]) -> Iterator[Cut]:
    if whole == own:
        yield Cut(1, 0, own)
        return
    shared = math.gcd(whole, own)
    small = [n for n in range(1, math.isqrt(shared) + 1) if shared % n == 0]
    for outer in sorted({*small, *(shared // n for n in small)}):
        pieces = {_chunk(whole // outer, n, place) for n in counts for place in range(n)}
        yield from (Cut(outer, *piece) for piece in sorted(pieces) if piece[1] * outer == own)


def possible_cuts(whole: Shape, own: Shape, counts: Sequence[int]) -> list[tuple[Cut, ...]]:
    """Contiguous shards, and those of a dimension that was flattened into another or strided."""
    if len(whole) != len(own):
        return []
    each = (list(_cuts(a, b, counts)) for a, b in zip(whole, own, strict=True))
    return list(itertools.islice(itertools.product(*each), _MOST_CUTS))


def _are_sizes(items: Sequence[object]) -> bool:
    return all(type(item) is int and item >= 0 for item in items)


def _stated(spec: Any, rank: int, whole: Shape, world_size: int) -> Layout | None:
    """From a DTensor's placements, if its mesh is the whole job."""
    match spec:
        case {"shape": [*shape], "mesh": [*mesh], "ranks": [*ranks], "placements": [*placements]}:
            is_valid = _are_sizes([*mesh, *ranks]) and len(mesh) == len(placements)
            if not (is_valid and math.prod(mesh) == len(ranks) == world_size and rank in ranks):
                return None
        case _:
            return None
    if tuple(shape) != whole:
        return None
    places = dict(zip(ranks, itertools.product(*map(range, mesh)), strict=True))
    cuts, summed, divisor = [Cut(1, 0, size) for size in whole], set(), 1
    for axis, placement in enumerate(placements):
        match placement:
            case ["shard", int(dim)] if 0 <= dim < len(cuts):
                start, length = _chunk(cuts[dim].length, mesh[axis], places[rank][axis])
                cuts[dim] = Cut(1, cuts[dim].start + start, length)
            case ["partial", "sum" | "avg" as how]:
                summed.add(axis)
                divisor *= mesh[axis] if how == "avg" else 1
            case ["replicate"]:
                pass
            case _:
                return None
    fixed = [axis for axis in range(len(mesh)) if axis not in summed]
    terms = (r for r, place in places.items() if all(place[a] == places[rank][a] for a in fixed))
    return Layout(tuple(cuts), tuple(terms), divisor)


class Placements:
    """What one rank's trace says of its DTensors."""

    def __init__(self, trace: Trace, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._outputs: dict[tuple[int, str], list[Any]] = {}
        for note in trace.notes("placements"):
            for entry in entries if isinstance(entries := note.get("entries"), list) else ():
                match entry:
                    case {"name": str(name), "ops": [*ops], "outputs": [*specs]} if _are_sizes(ops):
                        self._outputs |= {(index, name): specs for index in ops}

    def layout(self, op: Op, position: int, whole: Shape) -> Layout | None:
        specs = self._outputs.get((op.index, op.name), ())
        if len(specs) != len(op.output_values):
            return None
        found = _stated(specs[position], self._rank, whole, self._world_size)
        shape = found and tuple(cut.length for cut in found.cuts)
        return found if shape == op.output_values[position].shape else None
