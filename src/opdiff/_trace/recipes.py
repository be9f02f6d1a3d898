"""A buffer stored as the way to make it: one IEEE operation on two others, or its non-zeros.

A recipe is kept only once it has given the very bytes that the kernel did. That is shown in numpy,
so a wrong kernel cannot vouch for itself. `docs/format.md` has the layout.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from opdiff._trace.schema import NONE, Bytes

SMALLEST = 1 << 18  # bytes. Below that, a recipe saves less time than it takes.
DEEPEST = 4  # recipes that may lie between a buffer and stored bytes
MOSTLY_ZEROS = 0
OPERATIONS = {1: np.add, 2: np.subtract, 3: np.multiply, 4: np.divide}
HEADER = struct.Struct("<Q4q")  # a hash of all that follows it, then `Recipe`
_BLOCK, _PIECE, _SAMPLES = 1 << 10, 1 << 17, 61
_SUBNORMAL = np.array([1], "u4").view("f4")


class Recipe(NamedTuple):
    """`right` is repeated to the length of `left`. `width` is the bytes of one float."""

    operation: int
    width: int = 0
    left: int = NONE
    right: int = NONE

    def packed(self, rest: bytes = b"") -> bytes:
        body = HEADER.pack(0, *self)[8:] + rest
        return xxhash.xxh3_64_intdigest(body).to_bytes(8, "little") + body


class Arithmetic(NamedTuple):
    """What an op claims to have computed."""

    operation: int
    width: int
    left: Bytes
    right: Bytes

    def operands_if_it_gives(self, digest: int) -> tuple[int, int] | None:
        """Their hashes, of the bytes as they were read here. Machines differ in a NaN's bits."""
        left, right = (data.view(f"<f{self.width}") for data in (self.left, self.right))
        is_repeated = len(right) < len(left)
        step = (
            len(right) * max(_PIECE // len(self.right), 1) if is_repeated else _PIECE // self.width
        )
        hashes, made = [xxhash.xxh3_128() for _ in range(3)], np.empty(step, left.dtype)
        hashes[1].update(right.data if is_repeated else b"")
        with _ieee():
            for start in range(0, len(left), step):
                piece = left[start : start + step]
                other = right if is_repeated else right[start : start + step]
                hashes[0].update(piece.data)
                hashes[1].update(b"" if is_repeated else other.data)
                out = _apply(self.operation, piece, other, made[: len(piece)])
                if np.isnan(out.max()):
                    return None
                hashes[2].update(out.data)
        first, second, result = (each.intdigest() for each in hashes)
        return (first, second) if result == digest else None


def without_zeros(data: Bytes) -> bytes | None:
    """The recipe of a buffer that is mostly zeros, such as an embedding's gradient."""
    blocks = len(data) // _BLOCK
    words = data[: blocks * _BLOCK].view("u8").reshape(blocks, -1)
    if np.count_nonzero(words[:: blocks // _SAMPLES].any(axis=1)) > _SAMPLES // 2:
        return None
    is_used = np.bitwise_or.reduce(words, axis=1) != 0
    if np.count_nonzero(is_used) > blocks // 2:
        return None
    parts = is_used, words[is_used], data[blocks * _BLOCK :]
    return Recipe(MOSTLY_ZEROS).packed(b"".join(part.tobytes() for part in parts))


def recipe_in(stored: Bytes) -> Recipe:
    if len(stored) >= HEADER.size:
        digest, *fields = HEADER.unpack_from(stored.data)
        if digest == xxhash.xxh3_64_intdigest(stored[8:].data):
            return Recipe(*fields)
    raise ValueError("a recipe fails its checksum")


def follow(stored: Bytes, size: int, read: Callable[[int], Bytes]) -> Bytes:
    """`read` gives another buffer. Raises `ValueError` for a recipe that makes no sense."""
    recipe = recipe_in(stored)
    if recipe.operation == MOSTLY_ZEROS:
        return _with_zeros(stored[HEADER.size :], size)
    if recipe.operation not in OPERATIONS or recipe.width not in (4, 8):
        raise ValueError("a recipe has an unknown operation")
    left, right = (read(number).view(f"<f{recipe.width}") for number in recipe[2:])
    if left.nbytes != size or not len(right) or len(left) % len(right):
        raise ValueError("a recipe's operands do not fit")
    with _ieee():
        made: Bytes = _apply(recipe.operation, left, right, np.empty_like(left)).view(np.uint8)
    return made


def _with_zeros(rest: Bytes, size: int) -> Bytes:
    blocks, tail = divmod(size, _BLOCK)
    is_used = rest[:blocks] != 0
    if len(rest) != blocks + np.count_nonzero(is_used) * _BLOCK + tail:
        raise ValueError("a recipe's blocks do not fit")
    data = np.zeros(size, np.uint8)
    kept = rest[blocks : len(rest) - tail].reshape(-1, _BLOCK)
    data[: size - tail].reshape(-1, _BLOCK)[is_used] = kept
    data[size - tail :] = rest[len(rest) - tail :]
    return data


def _apply(operation: int, left: Any, right: Any, out: Any) -> Any:
    shape = (-1,) if len(right) == 1 else (-1, len(right))
    OPERATIONS[operation](left.reshape(shape), right, out=out.reshape(shape))
    return out


@contextlib.contextmanager
def _ieee() -> Iterator[None]:
    """A program, or a library that it loads, may have told this thread to flush subnormals."""
    with np.errstate(all="ignore"):
        flushes = not (_SUBNORMAL + _SUBNORMAL).view("u4")[0]
        if flushes:
            torch.set_flush_denormal(False)
        try:
            yield
        finally:
            if flushes:
                torch.set_flush_denormal(True)
