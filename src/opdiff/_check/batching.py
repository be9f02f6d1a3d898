"""Clears many ops of one form at once: one replay under `vmap`, and one score for each.

Ops that share a weight thus become one matmul. The budget is at most that of an op's own replay,
and half of each limit applies. What is not cleared here is judged alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._check.budget import Outputs, is_elementary, mean_change, pooled
from opdiff._check.replay import TOO_LARGE, CannotReplay, is_formula, obstacle, replay
from opdiff._check.scoring import PLAINLY_RIGHT, row_scores
from opdiff._evidence.chunking import PLAIN_FLOATS, as_float_rows
from opdiff._evidence.metrics import MASKED
from opdiff._evidence.rounding import output_unit
from opdiff._graph.edges import with_own_inputs
from opdiff._graph.graph import garbage_read_by
from opdiff._graph.parts import Part, parts_of
from opdiff._ops import traits
from opdiff._ops.factorisations import IDENTITIES
from opdiff._ops.numbers import as_bits, is_inexact
from opdiff._trace import Op, Trace
from opdiff._trace.schema import Table
from opdiff._trace.stacking import are_one, stacked

_FEWEST = 3  # fewer ops are quicker one by one
_MOST = 1 << 22  # elements of a stack, which large slices of one tensor could pass


class Stack(NamedTuple):
    """The inputs of ops of one form, by position. Only `own` have a dimension for the ops."""

    part: Part
    size: int
    shared: dict[int, Tensor]
    own: dict[int, Tensor]

    @classmethod
    def of(cls, trace: Trace, indices: Table, part: Part) -> "Stack":
        made = cls(part, len(indices), {}, {})
        for at in (value.serial for value in part.inputs):
            serials = trace.columns.at(indices, at)
            if at not in part.op.written and are_one(trace, serials):
                made.shared[at] = trace.value(int(serials[0])).peek()
            elif len(indices) * part.op.input_values[at].numel > _MOST:
                raise CannotReplay(TOO_LARGE)
            else:
                made.own[at] = stacked(trace, serials)
        return made

    def replay(self, own: dict[int, Tensor], *, wide: bool = True) -> Outputs:
        def one(members: Sequence[Tensor]) -> Outputs:
            inputs = self.shared | dict(zip(own, members, strict=True))
            return replay(self.part, lambda value: inputs[value.serial], wide=wide)

        if not own:
            return {at: out.expand(self.size, *out.shape) for at, out in one(()).items()}
        # Where it loops over an op, torch would print a warning that Python cannot filter.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
        try:
            found: Outputs = torch.vmap(one)(list(own.values()))
        finally:
            torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]
        return found


def clear_together(trace: Trace, indices: Table) -> Table:
    """Each op's score and error, as two rows. NaN for one that is not plainly right."""
    found = np.full((2, len(indices)), math.nan)
    if len(indices) < _FEWEST or (part := _lone_part(trace[int(indices[0])])) is None:
        return found
    try:
        stack, inputs = Stack.of(trace, indices, part), len(part.op.input_values)
        # Indices are safe to run only once each op's own have been looked at.
        if not all(is_inexact(t.dtype) or t.dtype == torch.bool for t in stack.own.values()):
            return found
        got = {at: stacked(trace, trace.columns.at(indices, inputs + at)) for at in part.outputs}
        with np.errstate(all="ignore"):
            figures = (_exactly if traits.is_exact(part.op) else _within_budget)(stack, got)
    except (CannotReplay, RuntimeError, ValueError):  # `vmap` does not take every op
        return found
    return np.where(figures[0] <= PLAINLY_RIGHT, figures, found)


def _lone_part(op: Op) -> Part | None:
    registered = traits.registration(op)
    if is_formula(op) or op.name in IDENTITIES or not registered.rtol is registered.atol is None:
        return None
    if garbage_read_by(op) or obstacle(op) or len(parts := parts_of(with_own_inputs(op))) != 1:
        return None
    outputs = parts[0].output_values
    is_real = all(v.dtype in PLAIN_FLOATS or traits.is_exact(op) for v in outputs)
    is_plain = is_real and all(v.numel and not v.dtype.is_complex for v in outputs)
    return parts[0] if outputs and is_plain and parts[0].member is None else None


def _replayed(stack: Stack, got: Outputs, *, wide: bool = True) -> Outputs:
    want = stack.replay(stack.own, wide=wide)
    if any(at not in want or want[at].shape != got[at].shape for at in got):
        raise CannotReplay("replay gave another shape")
    return want


def _exactly(stack: Stack, got: Outputs) -> Table:
    want = _replayed(stack, got, wide=traits.is_the_same_in_float64(stack.part.op))
    is_equal = np.ones(stack.size, bool)
    for at, tensor in got.items():
        left, right = (as_bits(t.to(tensor.dtype)).numpy() for t in (tensor, want[at]))
        is_equal &= (left == right).reshape(stack.size, -1).all(1)
    return np.where(is_equal, 0.0, math.nan)[None].repeat(2, 0)


def _within_budget(stack: Stack, got: Outputs) -> Table:
    part = stack.part
    want = {at: tensor.double() for at, tensor in _replayed(stack, got).items()}
    spread = {at: _least_spread(part, at, as_float_rows(exact)) for at, exact in want.items()}
    figures = _rated(part, got, want, spread)
    if not len(high := np.flatnonzero(figures[0] > PLAINLY_RIGHT)):
        return figures
    got, want, own = ({at: t[high] for at, t in each.items()} for each in (got, want, stack.own))
    spread = {at: least[high] for at, least in spread.items()}
    # Shared inputs are not shaken, which can only make the budget smaller.
    rerun = Stack(part, len(high), stack.shared, own).replay
    for at, change in mean_change(part, want, own.items(), rerun).items():
        if not is_elementary(part.op):
            change = torch.vmap(pooled, (0, None))(change, 0.0)
        spread[at] = np.maximum(as_float_rows(change), spread[at])
    figures[:, high] = _rated(part, got, want, spread)
    return figures


def _rated(part: Part, got: Outputs, want: Outputs, spread: dict[int, Table]) -> Table:
    """By each op's worst output. A NaN counts as the largest score."""
    every = np.stack(
        [row_scores(part, at, got[at], as_float_rows(want[at]), spread[at]) for at in got]
    )
    found: Table = every[every[:, 0].argmax(0), :, np.arange(every.shape[-1])].T
    return found


def _least_spread(part: Part, position: int, want: Table) -> Table:
    """As `least_spread`, for each row. A mask must not count as a size."""
    if is_elementary(part.op):
        return np.zeros((len(want), 1))
    typical = np.abs(want).mean(1, keepdims=True)
    if not want.min() > MASKED:
        typical[~(want.min(1) > MASKED)] = 0
    found: Table = typical * (output_unit(part, position) / 2)
    return found
