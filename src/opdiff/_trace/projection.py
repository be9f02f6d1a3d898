"""The fixed random projection and checksum that sketches are made of.

Their formulas are part of the trace format, and `docs/format.md` gives them.
"""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import xxhash
from torch import Tensor

Numbers = npt.NDArray[np.floating[Any]]

# A prime, so that a tensor's own rows seldom line up with the rows that it is folded into.
WIDTH = 1021
WEIGHTINGS = 8
LENGTH = WEIGHTINGS**2
# The root mean square of the length of a unit vector's projection.
GAIN = WEIGHTINGS * (1 + 1 / 12)

_ROWS, _COLUMNS, _CHECKED_ROWS, _CHECKED_COLUMNS = range(4)
# Short sums keep float32's error near one rounding, and BLAS from starting threads of its own.
_RUN = 32
_HOST_BLOCK = 4 * _RUN
_LIKELY_CACHED = 1 << 19  # elements
_DEVICE_BLOCK = 4096


def _bits(stream: int, count: int) -> npt.NDArray[np.uint64]:
    """SplitMix64. Generators in torch and numpy may change between versions."""
    z = np.arange(count, dtype=np.uint64) + np.uint64((stream << 48) + 1)
    z *= np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return np.asarray(z)


def _weights(stream: int, count: int) -> Numbers:
    """None is near zero, which would hide one element. Signs alone would hide swapped rows."""
    bits = _bits(stream, count)
    size = 0.5 + (bits & np.uint64(1023)).astype(np.float32) / 1024
    return np.where(bits >> np.uint64(63), -size, size)


def _capacity(count: int) -> int:
    return 1 << max(count, 1024).bit_length()


@functools.lru_cache(16)
def _row_weights(rows: int, dtype: np.dtype[Any]) -> Numbers:
    return _weights(_ROWS, rows * WEIGHTINGS).reshape(rows, WEIGHTINGS).astype(dtype)


@functools.cache
def _column_weights(dtype: np.dtype[Any]) -> Numbers:
    shape = WEIGHTINGS, WIDTH, WEIGHTINGS
    return _weights(_COLUMNS, LENGTH * WIDTH).reshape(shape).astype(dtype)


def host_array(tensor: Tensor, typestr: str) -> npt.NDArray[Any]:
    """A contiguous tensor's memory. `Tensor.numpy()` would make its storage unresizable."""
    count = tensor.nbytes // int(typestr[2:])
    described = {"version": 3, "data": (tensor.data_ptr(), True), "shape": (count,)}
    return np.asarray(
        SimpleNamespace(__array_interface__=described | {"typestr": typestr}, owner=tensor)
    )


def blocks(flat: Tensor) -> Iterator[Tensor]:
    """Pieces that start at the start of a row, and are small enough to make copies of."""
    size = WIDTH * (_HOST_BLOCK if flat.is_cpu else _DEVICE_BLOCK)
    for start in range(0, len(flat), size):
        yield flat[start : start + size] if len(flat) > size else flat


def host_blocks(flat: Tensor, working: torch.dtype) -> Iterator[Numbers]:
    """The same pieces as arrays. Slicing an array takes far less time than slicing a tensor."""
    typestr = f"<f{working.itemsize}"
    if flat.dtype != working:
        return (host_array(piece.to(working), typestr) for piece in blocks(flat))
    whole, size = host_array(flat, typestr), WIDTH * _HOST_BLOCK
    return (whole[start : start + size] for start in range(0, len(whole), size))


def project_on_host(pieces: Iterator[Numbers], count: int, hasher: Any = None) -> Numbers:
    """In numpy, which no autocast or reduced-precision setting of torch's can reach.

    `hasher` is fed the pieces, so that memory is read once for both.
    """
    hasher = hasher or (xxhash.xxh3_64() if count > _LIKELY_CACHED else None)
    if count < WIDTH and not hasher:
        return np.asarray(project_each(next(pieces)[None])[0])
    columns, row = np.zeros((WEIGHTINGS, WIDTH)), 0
    with np.errstate(all="ignore"):
        for piece in pieces:
            weights = _row_weights(_capacity(count // WIDTH), piece.dtype)[row:]
            rows = len(piece) // WIDTH
            if hasher:  # BLAS reads across rows, which memory serves at half speed
                hasher.update(piece.data)
            matrix = piece[: rows * WIDTH].reshape(rows, WIDTH)
            if whole := rows - rows % _RUN:
                runs = weights[:whole].reshape(-1, _RUN, WEIGHTINGS).transpose(0, 2, 1)
                columns += (runs @ matrix[:whole].reshape(-1, _RUN, WIDTH)).sum(0)
            if whole < rows:
                columns += weights[whole:rows].T @ matrix[whole:]
            if len(tail := piece[rows * WIDTH :]):
                columns[:, : len(tail)] += weights[rows, :, None] * tail
            row += rows
        used = min(count, WIDTH)
        found: Numbers = columns[:, None, :used] @ _column_weights(columns.dtype)[:, :used]
    return found.reshape(LENGTH)


@functools.cache
def _first_row_weights() -> Numbers:
    """For a tensor of one row, the two weightings fold into one."""
    wide = np.dtype("f8")
    both = _row_weights(_capacity(0), wide)[0, :, None, None] * _column_weights(wide)
    return np.asarray(both.transpose(1, 0, 2).reshape(WIDTH, LENGTH))


def project_each(tensors: Numbers) -> Numbers:
    """Of many small tensors of one size, each flattened to a row."""
    number, count = tensors.shape
    rows, tail = divmod(count, WIDTH)
    weights = _row_weights(_capacity(rows), tensors.dtype)
    with np.errstate(all="ignore"):
        if not rows:
            return np.asarray(tensors.astype("f8") @ _first_row_weights()[:count])
        columns = weights[:rows].T @ tensors[:, : rows * WIDTH].reshape(number, rows, WIDTH)
        columns = columns.astype("f8")
        columns[:, :, :tail] += weights[rows, :, None] * tensors[:, None, rows * WIDTH :]
        found = columns.transpose(1, 0, 2) @ _column_weights(columns.dtype)
    return np.asarray(found.transpose(1, 0, 2).reshape(number, LENGTH))


@functools.lru_cache(32)
def _weights_on(device: torch.device, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    plain = np.dtype("f4")
    left, right = _row_weights(rows, plain), _column_weights(plain)
    return torch.from_numpy(left).to(device, dtype), torch.from_numpy(right).to(device, dtype)


def _folded(piece: Tensor) -> Tensor:
    if missing := -len(piece) % WIDTH:
        piece = torch.cat([piece, piece.new_zeros(missing)])
    return piece.view(-1, WIDTH)


def project_on_device(pieces: Iterator[Tensor], count: int) -> Tensor:
    """With no matmul, so that TF32 and HF32 need not be switched off under the program's feet."""
    columns: Any = 0
    row = 0
    for piece in pieces:
        left, right = _weights_on(piece.device, _capacity(count // WIDTH), piece.dtype)
        matrix = _folded(piece)
        weights = left[row : row + len(matrix)]
        sums = [(matrix * weights[:, k : k + 1]).sum(0) for k in range(WEIGHTINGS)]
        columns = torch.stack(sums) + columns
        row += len(matrix)
    found: Tensor = (columns[:, :, None] * right).sum(1)
    return found.reshape(LENGTH)


@functools.lru_cache(32)
def _odd_numbers(stream: int, count: int, device: torch.device) -> Tensor:
    return torch.from_numpy((_bits(stream, count) | np.uint64(1)).view(np.int64)).to(device)


def checksum(pieces: Iterator[Tensor], count: int) -> Tensor:
    """Of whole numbers. It needs only wrapping int64 arithmetic, so every device gets the same."""
    total: Any = 0
    row = 0
    for piece in pieces:
        words = _folded(piece.long())
        words = words ^ (words >> 32)  # or two flipped sign bits would cancel
        by_row = (words * _odd_numbers(_CHECKED_COLUMNS, WIDTH, words.device)).sum(1)
        factors = _odd_numbers(_CHECKED_ROWS, _capacity(count // WIDTH), words.device)
        total = (by_row * factors[row : row + len(words)]).sum() + total
        row += len(words)
    return total  # type: ignore[no-any-return]
