"""Clears a float32 or float64 matmul at a sixteenth of the arithmetic of replaying it.

Each run of 16 columns is summed with fixed random weights, in the result and in the right factor.
A sum over whole rows would drown one wrong element in the rounding of the others. This can only
clear an op: its budget is at most that of a replay, and half of each limit applies.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._check.replay import is_formula
from opdiff._check.scoring import PLAINLY_RIGHT, Judgement, Sums, sums_of, total
from opdiff._check.slabs import cut_of, matmul_factors
from opdiff._evidence.chunking import Block, tiles
from opdiff._evidence.metrics import norm
from opdiff._evidence.rounding import output_unit
from opdiff._graph.parts import Part

_RUN = 16
_TILE, _TILE_WIDTH = 1 << 18, 2048
_FEWEST_COLUMNS, _FEWEST_RUNS = 4 * _RUN, 2048
_SUSPECT = 12  # budgets, where a replay blames one element at 32
_SUSPECT_SHARE = 1 / 8


class Matmul(NamedTuple):
    """`result = alpha * left @ right + beta * bias`, all with a batch dimension."""

    left: Tensor
    right: Tensor
    result: Tensor
    bias: Tensor | None
    alpha: float
    beta: float

    @staticmethod
    def suits(part: Part, columns: int) -> bool:
        (result,) = part.output_values
        return (
            result.dtype in (torch.float32, torch.float64)
            and all(value.dtype == result.dtype for value in part.inputs)
            and columns >= _FEWEST_COLUMNS
            and result.numel >= _FEWEST_RUNS * _RUN
        )


@functools.cache
def _weights() -> Tensor:
    """At least 1 in size, so no element hides. Unequal, so a swap shows. A shift adds up."""
    signs = np.random.default_rng(0).permutation([1] * 11 + [-1] * 5)
    return torch.from_numpy(signs * np.linspace(1, 1.4, _RUN))


def screen_matmul(part: Part) -> Judgement | None:
    """None unless the op is a matmul, and plainly right."""
    return (matmul := _described(part)) and screen_product(part, matmul)


def screen_product(part: Part, matmul: Matmul) -> Judgement | None:
    rounding = output_unit(part, part.outputs[0])
    error, sizes = _projected(matmul.result)
    want, spread = _projected_product(matmul)
    error -= want
    # What `pooled` and `least_spread` give every element of a row, at the least.
    least = max(float(spread.mean()), float(sizes.mean()) / 2)
    floor = spread.clamp_min_(least).mul_(rounding).add_(torch.finfo(matmul.result.dtype).tiny)
    if not (floor.sum() + error.sum()).isfinite():
        return None
    suspects = (error.abs() > _SUSPECT * floor).nonzero()
    if len(suspects) > _SUSPECT_SHARE * error.numel():
        return None
    error[suspects.unbind(1)] = want[suspects.unbind(1)] = 0
    estimated = _estimated(want, error, floor, rounding, matmul.result)
    judgement = total([estimated, *_replayed(part, matmul, suspects, floor)]).judgement(part)
    return judgement if judgement.score <= PLAINLY_RIGHT else None


def _described(part: Part) -> Matmul | None:
    op = part.op
    if (factors := matmul_factors(part)) is None or is_formula(op) or cut_of(part) is None:
        return None
    (result,) = part.output_values
    alpha, beta = (op.arguments.get(name, 1) for name in ("alpha", "beta"))
    are_numbers = all(isinstance(factor, int | float) for factor in (alpha, beta))
    if not (are_numbers and Matmul.suits(part, result.shape[-1])):
        return None
    added = op.values_of("self") if "beta" in op.arguments and beta else []
    values = *(op.input_values[at] for at in factors), result, *added
    left, right, got, *bias = (v.peek()[(None,) * (3 - len(v.shape))] for v in values)
    return Matmul(left, right, got, bias[0] if bias else None, alpha, beta)


def _tiles(matrices: Tensor) -> list[Block]:
    """Wide along whichever dimension lies together in memory."""
    is_transposed = matrices.stride(1) < matrices.stride(2)
    inner, outer = matrices.shape[1:] if is_transposed else matrices.shape[:0:-1]
    length = _TILE // min(inner, _TILE_WIDTH) // _RUN * _RUN
    steps = (_TILE_WIDTH, length) if is_transposed else (length, _TILE_WIDTH)
    count = _TILE // (min(inner, _TILE_WIDTH) * min(outer, length))
    return tiles(matrices.shape, (max(count, 1), *steps))


def _projected(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of each run of columns, and each row's mean size."""
    batch, height, width = matrices.shape
    sums = torch.empty(batch, height, -(-width // _RUN), dtype=torch.float64)
    sizes = torch.zeros(batch, height, 1, dtype=torch.float64)
    for which, rows, columns in _tiles(matrices):
        tile = matrices[which, rows, columns]
        sizes[which, rows] += tile.abs().sum(-1, keepdim=True)
        if spare := -tile.shape[-1] % _RUN:
            tile = torch.nn.functional.pad(tile, (0, spare))
        runs = tile.double().unflatten(-1, (-1, _RUN))
        found = runs @ _weights() if runs.stride(-1) == 1 else (_weights() @ runs.movedim(1, -1)).mT
        sums[which, rows, columns.start // _RUN : -(-columns.stop // _RUN)] = found
    return sums, sizes / width


def _projected_product(matmul: Matmul) -> tuple[Tensor, Tensor]:
    """What the result should project to, and a lower bound on the root sum square of its terms.

    By Minkowski's inequality, the bound holds for the mean over a row.
    """
    right, sizes = _projected(matmul.right)
    sizes.square_()
    batch, height, width = matmul.result.shape
    want = torch.zeros(batch, height, right.shape[-1], dtype=torch.float64)
    squares = torch.zeros(batch, height, 1, dtype=torch.float64)
    for which, rows, terms in _tiles(matmul.left):
        tile = matmul.left[which, rows, terms].to(torch.float64, copy=True)
        want[which, rows].baddbmm_(tile, right[which, terms], alpha=matmul.alpha)
        squares[which, rows].baddbmm_(tile.square_(), sizes[which, terms])
    if matmul.bias is not None:
        want.add_(_projected(matmul.bias.expand(-1, -1, width))[0], alpha=matmul.beta)
    return want, squares.sqrt_().mul_(abs(matmul.alpha))


def _estimated(want: Tensor, error: Tensor, floor: Tensor, rounding: float, result: Tensor) -> Sums:
    """What `sums_of` would give. Each sum stands for a run of elements of its own size."""
    gain = norm(_weights())
    length, apart = norm(want), norm(error)
    ratio = error / floor
    squares, peak = norm(ratio) ** 2 * _RUN / gain**2, float(ratio.abs_().max())
    budget = torch.abs(want, out=ratio).mul_(rounding).add_(floor, alpha=gain)
    own, ratio = want.mul_(rounding).div_(budget).view(-1), error.div_(budget).view(-1)
    nonzero = sum(int(np.count_nonzero(result[tile].numpy() != 0)) for tile in _tiles(result))
    scale = _RUN**0.5 / gain
    products = _RUN * float(own @ own), squares, _RUN * float(own @ ratio)
    return Sums(*products, nonzero, peak, apart * scale, length * scale)


def _replayed(part: Part, matmul: Matmul, suspects: Tensor, floor: Tensor) -> Iterator[Sums]:
    """Large terms in a few columns, as in most language models, make those runs suspect."""
    rounding = output_unit(part, part.outputs[0])
    runs, order = (suspects[:, 0] * matmul.result.shape[-1] + suspects[:, 2]).sort(stable=True)
    for alike in suspects[order].split(runs.unique_consecutive(return_counts=True)[1].tolist()):
        which, _, run = alike[0].tolist()
        columns = slice(run * _RUN, (run + 1) * _RUN)
        right = matmul.right[which, :, columns].double() * matmul.alpha
        for rows in alike[:, 1].split(max(_TILE // len(right), 1)):
            left = matmul.left[which, rows].double()
            want = left @ right
            if matmul.bias is not None:
                want.add_(
                    matmul.bias.expand_as(matmul.result)[which, rows, columns], alpha=matmul.beta
                )
            # Under half of what `conditioning` finds on average.
            spread = (left.square() @ right.square()).sqrt_().mul_(rounding / 2)
            got = matmul.result[which, rows, columns]
            yield sums_of(part, part.outputs[0], got, want, spread.clamp_min_(floor[which, rows]))
