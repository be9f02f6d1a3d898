"""Quantising is rounding. Finds the weights and the ops by which only one side quantises."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._check.replay import obstacle
from opdiff._check.unrounding import CLAMPS, FAKED, FUSED, ROUNDS, SHIFTS
from opdiff._evidence.metrics import value_gap
from opdiff._graph.graph import Graph
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64, is_inexact, is_raw, unit
from opdiff._thresholds import RUINED
from opdiff._trace import Layout, Op, Value
from opdiff._trace.held import held_in
from opdiff._trace.schema import NONE

_NEAR = 12  # acting ops around a code's first use, among which its scale and zero point are
_RUNS, _RUN, _ALIKE = 9, 16, 0.7  # runs of elements, and their usual correlation with the weight's
_UNPACKING = ("aten.bitwise_and", "aten.bitwise_right_shift", "aten.__rshift__")

Parameter = tuple[Tensor, tuple[Value, ...]]


class Quantised(NamedTuple):
    """`restored` is what the `code` stands for. It is None if no scale that the side has fits.

    `parameters` are the scale and zero point, or else all that might have been.
    """

    weight: Value
    code: Value
    restored: Value | None
    parameters: tuple[Value, ...] = ()


def is_a_code(value: Value) -> bool:
    is_byte = value.dtype.itemsize == 1 and value.dtype != torch.bool and not is_raw(value.dtype)
    return is_byte and not value.skipped


def is_a_code_and_a_float(values: tuple[Value, Value]) -> bool:
    codes, floats = sorted(values, key=lambda value: value.dtype.itemsize)
    return is_a_code(codes) and floats.dtype.is_floating_point and floats.dtype.itemsize > 1


def quantisers(graph: Graph) -> set[int]:
    """The ops that round to a whole number, which is then clamped or held in a byte."""

    def is_one(op: Op) -> bool:
        before, versions = graph.writer(op.input_values[0]), {op.output_values[0].version}
        for later in map(graph.trace.__getitem__, range(op.index + 1, len(graph.trace))[:_NEAR]):
            name = traits.functional_name(later.name)
            if versions.isdisjoint(value.version for value in later.input_values):
                continue
            if name in CLAMPS or any(map(is_a_code, later.output_values)):
                return True
            if name in SHIFTS or traits.role(later) == "move":
                versions.update(value.version for value in later.output_values)
        return bool(before and traits.functional_name(before.name) in CLAMPS)

    rounds = [op for name in ROUNDS + FAKED for op in graph.trace.named(name) if not obstacle(op)]
    fine = (op for op in rounds if value_gap(op.input_values[0], op.output_values[0]) < RUINED)
    fused = (op for name in FUSED for op in graph.trace.named(name))
    return {op.index for op in (*(op for op in fine if op.name in FAKED or is_one(op)), *fused)}


def quantised_copies(weights: Sequence[Value], graph: Graph) -> Iterator[Quantised]:
    """Of the other side's weights, among what this side was given."""
    values = graph.trace.columns.values
    layouts, firsts = np.unique(values["layout"], return_index=True)
    narrow = [is_a_code(graph.trace.value(serial)) for serial in firsts.tolist()]
    serials = np.flatnonzero(
        np.isin(values["layout"], layouts[narrow]) & (values["writer"] == NONE)
    )
    codes = {v.storage: v for v in map(graph.trace.value, reversed(serials.tolist()))}
    uses: dict[int, int] = {}
    for owners, _, inputs in graph.trace.columns.inputs() if codes else ():
        storages = values["storage"][inputs]
        for at in np.flatnonzero(np.isin(storages, list(codes))).tolist():
            uses.setdefault(int(storages[at]), int(owners[at]))
    given = [(code, uses[code.storage]) for code in codes.values() if code.storage in uses]
    for code, use in (*given, *_unpacked(graph)) if weights else ():
        alike = [w for w in weights if w.numel == code.numel >= _RUN and len(w.shape) > 1]
        found = [
            _fitted(weight, code, is_turned, graph, use)
            for weight, is_turned in itertools.product(alike, (False, True))
            if _correlates(weight, code, is_turned)
        ]
        yield from [each for each in found if each.restored][:1] or found[:1]


def _unpacked(graph: Graph) -> list[tuple[Value, int]]:
    """Integers that come out of bit operations, each with the op that makes floats of it."""
    trace, found = graph.trace, dict[Hashable, tuple[Value, int]]()
    starts = [op.index for name in _UNPACKING for op in trace.named(name)]
    reached = {value.storage for at in starts for value in trace[at].output_values}
    acting = np.flatnonzero(~graph.have_role("view"))
    near = {at for first in acting.searchsorted(starts) for at in acting[first:][:_NEAR].tolist()}
    for op in map(trace.__getitem__, sorted(near)):
        codes = [v for v in traits.read_inputs(op).values() if v.storage in reached]
        if not any(is_inexact(value.dtype) for value in op.output_values):
            reached.update(value.storage for value in op.output_values if codes)
            continue
        for code in (v for v in codes if v.dtype != torch.bool and not v.skipped):
            found.setdefault((code.content_hash, code.layout, code.offset), (code, op.index))
    return list(found.values())


def _laid_like(code: Value, weight: Value, is_turned: bool) -> Tensor:
    rows = code.peek()
    return (rows.reshape(-1, weight.shape[0]).T if is_turned else rows).reshape(weight.shape)


def _correlates(weight: Value, code: Value, is_turned: bool) -> bool:
    if is_turned and code.shape[-1:] != weight.shape[:1]:
        return False
    starts = torch.arange(_RUNS)[:, None] * (code.numel // _RUN) // _RUNS * _RUN
    both = weight.peek(), code.peek().reshape(-1, weight.shape[0]).T if is_turned else code.peek()
    places = (starts + torch.arange(_RUN)).numpy()
    runs = (each[np.unravel_index(places, each.shape)].double() for each in both)
    left, right = (each - each.mean(1, keepdim=True) for each in runs)
    return float(torch.cosine_similarity(left, right, eps=1e-300).median()) > _ALIKE


def _parameters(graph: Graph, code: Value, use: int) -> list[Parameter]:
    """What may be a scale or a zero point, as a column, with the tensor that holds it."""
    acting = np.flatnonzero(~graph.have_role("view"))
    place = int(acting.searchsorted(use))
    around = acting[max(place - _NEAR, 0) : place + _NEAR].tolist()
    ops = [graph.trace[at] for at in sorted(around, key=lambda at: abs(at - use))]
    inputs = (v for op in ops for v in op.input_values if v.numel and not is_raw(v.dtype))
    given = {v.storage: v for v in inputs if v.writer is None or not is_inexact(v.dtype)}
    small = (v for v in given.values() if v.numel < code.numel and code.numel % v.numel == 0)
    scalars = (x for op in ops for x in traits.scalar_arguments(op).values())
    numbers = dict.fromkeys([0, *(x for x in scalars if type(x) in (int, float))])
    tensors = [(as_float64(v.peek()).real.squeeze(), v) for v in small if not v.skipped]
    tensors += [(tensor.T, v) for tensor, v in tensors if tensor.dim() == 2]  # by group, then row
    return [
        *((torch.tensor([[x]], dtype=torch.float64), ()) for x in numbers),
        *((tensor.reshape(-1, 1), (v,)) for tensor, v in tensors),
    ]


def _fitted(weight: Value, code: Value, is_turned: bool, graph: Graph, use: int) -> Quantised:
    """By the tensor, by rows, by columns or by groups along either."""
    options, rounded = _parameters(graph, code, use), _laid_like(code, weight, is_turned)
    for by_columns in (False, True):
        exact, codes = (_turned(t, by_columns).reshape(-1) for t in (weight.peek(), rounded))
        for scale, zero, parameters in _affine_maps(options):
            slack, groups = 2 * max(unit(v.dtype) for v in (weight, *parameters)), (len(scale), -1)
            if _rounds_to(exact.view(groups), codes.view(groups), scale, zero, slack):
                restore = functools.partial(_restored, code, weight, is_turned, by_columns)
                restored = _computed(weight, functools.partial(restore, scale, zero))
                return Quantised(weight, code, restored, parameters)
    return Quantised(weight, code, None, tuple(v for _, own in options for v in own))


def _affine_maps(
    options: Sequence[Parameter],
) -> Iterator[tuple[Tensor, Tensor, tuple[Value, ...]]]:
    """A scale may be held as its inverse, and a zero point as the float that code 0 stands for."""
    for (given, own), (shift, its) in itertools.product(options, options):
        if len(shift) in (1, len(given)) and (given > 0).all():
            for scale in (given, 1 / given):
                yield scale, shift, (*own, *its)
                yield from [(scale, -shift / scale, (*own, *its))] * bool(its)


def _computed(weight: Value, memory: Callable[[], Tensor]) -> Value:
    """Anew for each reader, so that a model's weights are never all held in float64."""
    strides = torch.empty(weight.shape, device="meta").stride()
    layout = Layout(torch.float64, weight.shape, strides, weight.device)
    blank = held_in(torch.empty(weight.numel, dtype=torch.float64, device="meta"), weight, layout)
    return dataclasses.replace(blank, read_memory=memory)


def _turned(tensor: Tensor, by_columns: bool) -> Tensor:
    return tensor.transpose(0, 1) if by_columns else tensor


def _rounds_to(groups: Tensor, codes: Tensor, scale: Tensor, zero: Tensor, slack: float) -> bool:
    """Every element, to the nearest code. One group is tried first, since most guesses fail."""
    for rows in (slice(1), slice(None)):
        steps = groups[rows] / scale[rows]
        exact = steps + zero[rows]
        step = 0.5
        if codes.is_floating_point():
            step = torch.finfo(codes.dtype).tiny * unit(codes.dtype)
        inexact = steps.abs() + zero[rows].abs() * bool(zero.frac().any())
        allowed = inexact * (slack + unit(codes.dtype)) + step + 256 * unit(torch.float32)
        if not ((exact - codes[rows].double()).abs() <= allowed).all():
            return False
    return True


def _restored(
    code: Value, weight: Value, is_turned: bool, by_columns: bool, scale: Tensor, zero: Tensor
) -> Tensor:
    codes = _turned(_laid_like(code, weight, is_turned), by_columns).double()
    restored = (codes.reshape(len(scale), -1) - zero) * scale
    return _turned(restored.view(codes.shape), by_columns).reshape(-1)
