"""Pairs results that the sides hold in other pieces or layouts, as a batch and its samples."""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._evidence.distances import distance
from opdiff._evidence.fingerprints import numbers_of, row_prints
from opdiff._evidence.metrics import Tolerance, outside
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.results import Result
from opdiff._match.results import Pool, Proof, ResultPair
from opdiff._match.twins import Twins
from opdiff._trace import Layout, Value
from opdiff._trace.schema import Table

Group = dict[Side, list[Result]]


class Rowed(NamedTuple):
    value: Value
    prints: Table


class Located(NamedTuple):
    """`counterpart` has the other side's nearest row for each, and `apart` their distances."""

    counterpart: Value
    apart: Table


class RowIndex:
    """Of values whose rows are equally long."""

    def __init__(self, pool: Sequence[Rowed]) -> None:
        from scipy.spatial import KDTree  # slow to import

        self._values = [each.value for each in pool]
        self._starts = np.cumsum([0, *(len(each.prints) for each in pool)])
        self._tree = KDTree(np.concatenate([each.prints for each in pool]))

    def locate(self, sought: Rowed) -> Located:
        apart, rows = self._tree.query(sought.prints)
        owners = self._starts.searchsorted(rows, "right") - 1
        value, dtype = sought.value, self._values[owners[0]].dtype
        places = rows - self._starts[owners]
        values = self._values

        def gather() -> Tensor:
            found = torch.empty(len(rows), value.numel // len(rows), dtype=dtype)
            for owner in np.unique(owners).tolist():
                is_its = torch.from_numpy(owners == owner)
                table = values[owner].peek().reshape(-1, found.shape[1])
                found[is_its] = table[torch.from_numpy(places)[is_its]].to(dtype)
            return found.view(-1)

        return Located(_like(value, dtype, gather), apart)


def by_rows(pool: Pool, twins: Twins | None, tolerance: Tolerance) -> None:
    """One batch against its samples, or a full forward pass against cached decoding."""

    def rowed(value: Value) -> Rowed:
        return Rowed(
            value, twins.rows(value) if twins else row_prints(numbers_of(value.peek()), value.shape)
        )

    def is_usable(value: Value) -> bool:
        return bool(value.shape) and value.shape[-1] > 1 and not value.skipped

    if not (twins or tolerance.is_given):
        return
    widths: dict[Side, dict[int, list[Result]]] = {side: {} for side in SIDES}
    for side in SIDES:
        for result in (result for result in pool.left[side] if is_usable(result.value)):
            widths[side].setdefault(result.value.shape[-1], []).append(result)
    for side, width in itertools.product(SIDES, widths["reference"].keys() & widths["candidate"]):
        index = RowIndex([rowed(result.value) for result in widths[other(side)][width]])
        for result in widths[side][width]:
            found = index.locate(own := rowed(result.value))
            values = (result.value, found.counterpart)[:: 1 if side == "reference" else -1]
            if twins:
                is_found = found.apart <= 4 * twins.allowed([result.value]) / math.sqrt(
                    len(found.apart)
                )
            else:
                limits = tolerance.resolved(*(value.dtype for value in values))
                off = outside(values[0].peek(), values[1].peek(), *limits)
                is_found = ~off.reshape(len(found.apart), -1).any(1).numpy()
            if is_found.all():
                _add_gathered(pool, side, result, found.counterpart, twins)
            elif (is_found & own.prints.any(1)).any():
                pool.in_part.add(result)


def by_joining(pool: Pool, group: Group, twins: Twins | None, tolerance: Tolerance) -> bool:
    """Whether each side's pieces, in their order, join along some dimension into one tensor."""
    side = min(SIDES, key=lambda each: len(group[each]))
    own, theirs = ([result.value for result in group[each]] for each in (side, other(side)))
    read = twins.tensor if twins else Value.peek
    for mine, rival in itertools.product(_joinings(own), _joinings(theirs)):
        if mine.squeeze().shape != rival.squeeze().shape:
            continue
        places = torch.empty(mine.numel(), dtype=torch.int64)
        places[mine.flatten()] = rival.flatten()
        a, b = _flat(map(read, own)), _flat(map(read, theirs))[places]
        if twins:
            apart = np.linalg.norm(numbers_of(a) - numbers_of(b))
            agree = float(apart) <= 2 * math.hypot(*(twins.allowed([value]) for value in own))
        else:
            a, b = (a, b) if side == "reference" else (b, a)
            agree = not outside(a, b, *tolerance.resolved(a.dtype, b.dtype)).any()
        if agree:
            recorded = _flat(map(Value.peek, theirs))[places].split([v.numel for v in own])
            for result, numbers in zip(group[side], recorded, strict=True):
                _add_gathered(
                    pool, side, result, _like(result.value, numbers.dtype, numbers.clone), twins
                )
            return True
    return False


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _joinings(pieces: Sequence[Value]) -> Iterator[Tensor]:
    """Each holds, for every element, its place among those of all the pieces."""
    sizes = [piece.numel for piece in pieces]
    places = torch.arange(sum(sizes)).split(sizes)
    parts = [own.view(piece.shape) for own, piece in zip(places, pieces, strict=True)]
    if len(parts) == 1:
        yield parts[0]
        return
    for join, dim in itertools.product((torch.cat, torch.stack), range(parts[0].dim() + 1)):
        with contextlib.suppress(RuntimeError, IndexError):  # the shapes do not fit that way
            yield join(parts, dim)


def _like(value: Value, dtype: torch.dtype, gather: Callable[[], Tensor]) -> Value:
    """The other side's numbers in the value's shape."""
    strides = torch.empty(value.shape, device="meta").stride()
    return dataclasses.replace(
        value,
        layout=Layout(dtype, value.shape, strides, value.device),
        offset=0,
        writer=None,
        producer=None,
        content_hash=None,
        storage_bytes=value.numel * dtype.itemsize,
        read_memory=gather,
    )


def _add_gathered(
    pool: Pool, side: Side, result: Result, theirs: Value, twins: Twins | None
) -> None:
    a, b = (result.value, theirs) if side == "reference" else (theirs, result.value)
    proof: Proof = "twins" if twins else "values"
    pool.pairs.append(ResultPair(result, (a, b), distance(a, b), proof, sides=(side,)))
    pool.settle(side, result)


def by_numbers(pool: Pool, twins: Twins) -> None:
    """Transposed, fused or split tensors, whose rows are not the other side's.

    Gradients are first tried apart from the rest, but one that is derived by hand has no name.
    """
    every = ("gradient",), ("weight",), ("output", "tensor"), ("gradient", "tensor")
    # A gradient that is zero may be part of a fused one, as a key bias's is, or be left out.
    for kinds, with_zeros in itertools.product(every, (True, False)):
        groups: defaultdict[Hashable, tuple[list[Result], ...]] = defaultdict(lambda: ([], []))
        for at, side in enumerate(SIDES):
            for result in (each for each in pool.left[side] if each.kind in kinds):
                if (
                    result.is_end
                    and not result.earlier
                    and (with_zeros or not twins.is_zero(result.value))
                ):
                    groups[pool.step_of(result), bool(result.value.shape)][at].append(result)
        for group in filter(all, groups.values()):
            if twins.hold_the_same_numbers(*([result.value for result in own] for own in group)):
                for side, own in zip(SIDES, group, strict=True):
                    for result in (each for each in own if not twins.is_zero(each.value)):
                        pool.add_alone(side, result, twins.own_error(result.value))


def by_totals(pool: Pool, twins: Twins) -> None:
    """A loss against the losses of its micro-batches, whose sum or mean it is."""
    lines: dict[Side, dict[int, dict[str, list[Result]]]] = {side: {} for side in SIDES}
    for side in SIDES:
        for result in (result for result in pool.left[side] if not result.value.shape):
            in_step = lines[side].setdefault(pool.step_of(result), {})
            in_step.setdefault(result.name, []).append(result)
    for step in lines["reference"].keys() & lines["candidate"]:
        for left, right in itertools.product(*(lines[side][step].values() for side in SIDES)):
            if len(left) != len(right) and _add_up(twins, left, right):
                for side, own in zip(SIDES, (left, right), strict=True):
                    for result in (each for each in own if each in pool.left[side]):
                        pool.add_alone(side, result, twins.own_error(result.value))


def _add_up(twins: Twins, left: list[Result], right: list[Result]) -> bool:
    (a, slack), (b, more) = (twins.total([r.value for r in own]) for own in (left, right))
    return abs(a - b) <= slack + more or abs(a / len(left) - b / len(right)) <= slack + more
