"""Walks tensors in pieces that stay in cache, so that no float64 copy of a whole one is made."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from opdiff._ops.numbers import as_bits, is_raw
from opdiff._trace.cores import across_cores

CHUNK = 1 << 16
_LONGEST_DOT = 1 << 13  # OpenBLAS shares one of over 10,000 elements among its threads
Block = tuple[slice, ...]
Floats = npt.NDArray[np.floating[Any]]
_Tally = TypeVar("_Tally")
PLAIN_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def tiles(shape: Sequence[int], steps: Sequence[int]) -> list[Block]:
    along = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    return list(product(*along))


def blocks(shape: Sequence[int], size: int) -> list[Block]:
    """Runs of at most `size` elements, in row-major order."""
    steps = []
    for length in reversed(shape):
        steps.append(max(size, 1))
        size //= max(length, 1)
    return tiles(shape, steps[::-1])


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Flat pieces of tensors that have as many elements."""
    tensors = _alike(tuple(as_bits(t) if is_raw(t.dtype) else t for t in tensors))
    for block in blocks(tensors[0].shape, CHUNK):
        yield tuple(tensor[block].reshape(-1) for tensor in tensors)


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def tallies(
    quickly: Callable[..., _Tally | None], carefully: Callable[..., _Tally], *tensors: Tensor
) -> list[_Tally]:
    """One for each chunk, in order.

    `quickly` gets float32 or float64 arrays, which it must not change, on any core. It gives None
    for a chunk that needs more care, as one with a NaN does, and `carefully` then gets tensors.
    """
    if not all(tensor.dtype in PLAIN_FLOATS for tensor in tensors):
        return [carefully(*chunk) for chunk in chunks(*tensors)]
    tensors = _alike(tensors)
    arrays = [_as_array(tensor) for tensor in tensors]

    def attempt(block: Block) -> _Tally | None:
        with np.errstate(all="ignore"):
            return quickly(*[_as_floats(array[block]) for array in arrays])

    shape = arrays[0].shape
    pieces = [()] if 0 < math.prod(shape) <= CHUNK else blocks(shape, CHUNK)
    return [
        carefully(*(tensor[block].reshape(-1) for tensor in tensors)) if tally is None else tally
        for block, tally in zip(pieces, across_cores(attempt, pieces), strict=True)
    ]


def dot(left: Floats, right: Floats) -> float:
    """For `quickly`. With `@`, the BLAS's own threads would fight ours for the cores."""
    whole = len(left) - len(left) % _LONGEST_DOT
    rest = float(left[whole:] @ right[whole:])
    if not whole:
        return rest
    runs = left[:whole].reshape(-1, 1, _LONGEST_DOT) @ right[:whole].reshape(-1, _LONGEST_DOT, 1)
    return rest + float(runs.sum())


def row_dots(left: Floats, right: Floats) -> Floats:
    """Of two matrices, row by row."""
    found: Floats = np.einsum("ij,ij->i", left, right)
    return found


def as_float_rows(stack: Tensor) -> Floats:
    """Each member of a stack as a row of float32 or float64, which must not be changed."""
    return _as_floats(_as_array(stack)).reshape(len(stack), -1)


def _alike(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """In one shape: flat, unless that would copy one of them."""
    first = tensors[0]
    if all(t.shape == first.shape for t in tensors[1:]) and first.numel() <= CHUNK and first.dim():
        return tensors
    scattered = next((tensor for tensor in tensors if not tensor.is_contiguous()), None)
    return tuple(t.reshape(-1 if scattered is None else scattered.shape) for t in tensors)


def _as_array(tensor: Tensor) -> npt.NDArray[Any]:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(
        force=True
    )


def _as_floats(array: npt.NDArray[Any]) -> Floats:
    if array.itemsize > 2:
        return array.ravel()
    if array.dtype == np.float16:
        return array.ravel().astype(np.float32)
    bits = array.ravel().astype(np.uint32)  # bfloat16 is the upper half of float32
    bits <<= 16
    return bits.view(np.float32)
