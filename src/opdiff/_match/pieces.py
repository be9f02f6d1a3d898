"""Pairs results that the sides hold in other pieces or layouts, as a batch and its samples."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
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
from opdiff._match.results import Pool, ResultPair
from opdiff._match.twins import Twins
from opdiff._trace import Layout, Value
from opdiff._trace.schema import Table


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

        strides = torch.empty(value.shape, device="meta").stride()
        counterpart = dataclasses.replace(
            value,
            layout=Layout(dtype, value.shape, strides, value.device),
            offset=0,
            writer=None,
            producer=None,
            content_hash=None,
            storage_bytes=value.numel * dtype.itemsize,
            read_memory=gather,
        )
        return Located(counterpart, apart)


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
                a, b = values
                pool.pairs.append(
                    ResultPair(
                        result,
                        (a, b),
                        distance(a, b),
                        "twins" if twins else "values",
                        sides=(side,),
                    )
                )
                pool.settle(side, result)
            elif (is_found & own.prints.any(1)).any():
                pool.in_part.add(result)


def by_numbers(pool: Pool, twins: Twins) -> None:
    """Transposed, fused or split tensors, whose rows are not the other side's.

    Gradients are first tried apart from the rest, but one that is derived by hand has no name.
    """
    for kinds in (("gradient",), ("weight",), ("output", "tensor"), ("gradient", "tensor")):
        groups: defaultdict[Hashable, tuple[list[Result], ...]] = defaultdict(lambda: ([], []))
        for at, side in enumerate(SIDES):
            for result in (each for each in pool.left[side] if each.kind in kinds):
                if result.is_end and not result.earlier and not twins.is_zero(result.value):
                    groups[pool.step_of(result), bool(result.value.shape)][at].append(result)
        for group in filter(all, groups.values()):
            if twins.hold_the_same_numbers(*([result.value for result in own] for own in group)):
                for side, own in zip(SIDES, group, strict=True):
                    for result in own:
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
