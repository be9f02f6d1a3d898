"""Cheaper ways than a float64 replay to show that a large op is right. None can blame one."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from opdiff._check.accelerating import accelerator
from opdiff._check.budget import is_wide, least_spread
from opdiff._check.projecting import Matmul, screen_product
from opdiff._check.replay import CannotReplay, bind, run
from opdiff._check.scoring import PLAINLY_RIGHT, Judgement, sums_of
from opdiff._graph.parts import Part
from opdiff._ops import traits
from opdiff._ops.numbers import as_bits
from opdiff._trace import Layout, Value
from opdiff._trace.held import held_in

_MOST_UNFOLDED = 1 << 27  # elements
_GEOMETRY = "dilation", "padding", "stride"


def screen_narrow(part: Part) -> Judgement | None:
    """A 16-bit matmul, convolution or attention, replayed in float32: 8,000 times as precise."""
    if is_wide(part) or accelerator() or not traits.is_heavy(part.op) or part.op.written:
        return None
    if any(
        v.dtype.is_complex or v.dtype == torch.float64 for v in part.inputs + part.output_values
    ):
        return None
    try:
        want = run(part, bind(part, Value.peek, wide=True, floats=torch.float32), wide=True)
    except CannotReplay:
        return None
    found = []
    for at, value in zip(part.outputs, part.output_values, strict=True):
        if at not in want or want[at].shape != value.shape or not value.dtype.is_floating_point:
            return None
        if value.numel:
            if not want[at].sum().isfinite():  # float64 might not have overflowed
                return None
            spread = least_spread(part, at, want[at])
            found.append(sums_of(part, at, value.peek(), want[at], spread).judgement(part))
    worst = max(found, key=lambda judgement: judgement.score, default=None)
    return worst if worst and worst.score <= PLAINLY_RIGHT else None


def screen_convolution(part: Part) -> Judgement | None:
    """As the matmul of its input's patches and its filters."""
    op, given = part.op, part.op.arguments
    if op.name != "aten.convolution" or op.written or given["transposed"] or given["groups"] != 1:
        return None
    (images,), (filters,), biases = (op.values_of(name) for name in ("input", "weight", "bias"))
    (result,), (count, channels, *window) = part.output_values, filters.shape
    if (rank := len(window)) > 2 or not Matmul.suits(part, count):
        return None
    dilation, padding, stride = ((given[name] * rank)[:rank] for name in _GEOMETRY)
    axes = zip(images.shape[2:], window, dilation, padding, stride, strict=True)
    sizes = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, gap, pad, step in axes]
    fits = result.shape == (images.shape[0], count, *sizes) and images.shape[1] == channels
    is_small = result.numel * filters.numel <= _MOST_UNFOLDED * count**2
    if not (fits and is_small and all(bias.shape == (count,) for bias in biases)):
        return None
    x, one, zero = images.peek(), [1] * (2 - rank), [0] * (2 - rank)
    x = x if rank == 2 else x.unsqueeze(2)
    patches = torch.ops.aten.im2col(x, one + window, one + dilation, zero + padding, one + stride)
    left, got = (t.transpose(0, 1).flatten(1).T[None] for t in (patches, result.peek()))
    bias = biases[0].peek()[None, None] if biases else None
    return screen_product(part, Matmul(left, filters.peek().flatten(1).T[None], got, bias, 1, 1))


def rows_looked_up(part: Part) -> Part | None:
    """An embedding's gradient, cut down to the rows that were looked up, if all others are zero."""
    op = part.op
    if op.name != "aten.embedding_dense_backward" or op.written:
        return None
    (indices,), (table,) = op.values_of("indices"), part.output_values
    rows, places = indices.peek().unique(return_inverse=True)
    if len(table.shape) != 2 or table.shape[0] != op.arguments["num_weights"] or not len(rows):
        return None
    if not 0 <= rows[0] <= rows[-1] < table.shape[0]:
        return None
    kept = table.peek()[rows]
    if _count_set(kept) != _count_set(table.peek()):
        return None
    padding = (rows == op.arguments["padding_idx"]).nonzero().flatten().tolist() or [-1]
    arguments = {**op.arguments, "num_weights": len(rows), "padding_idx": padding[0]}
    inputs = tuple(_holding(places, v) if v is indices else v for v in op.input_values)
    smaller = dataclasses.replace(
        op, arguments=arguments, input_values=inputs, output_values=(_holding(kept, table),)
    )
    return Part(smaller, None, part.outputs)


def _count_set(tensor: Tensor) -> int:
    return int(np.count_nonzero(as_bits(tensor).numpy()))


def _holding(tensor: Tensor, like: Value) -> Value:
    tensor = tensor.contiguous()
    layout = Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), like.device)
    return held_in(tensor.view(-1), like, layout)
