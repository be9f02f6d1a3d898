"""Rough distances between many values at once, from a few elements of each."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from opdiff._evidence.metrics import relative
from opdiff._ops.numbers import as_bits, as_float64, is_raw
from opdiff._trace import Value
from opdiff._trace.projection import LENGTH

Samples = npt.NDArray[np.float64]

_SAMPLES = 128
_MASKED = 1e4


def sample(value: Value) -> Samples:
    """A fixed, scattered choice of elements. Every way of writing a mask looks the same here."""
    if value.skipped or not value.numel:
        return np.zeros(_SAMPLES)
    tensor = as_bits(value.peek()) if is_raw(value.dtype) else value.peek()
    spots = np.unravel_index(_spots(value.numel), value.shape or (1,))
    chosen = as_float64(torch.atleast_1d(tensor)[tuple(map(torch.from_numpy, spots))])
    numbers = (chosen.real + chosen.imag if chosen.is_complex() else chosen).numpy()
    return np.where(numbers <= -_MASKED * 0.99, 0.0, np.nan_to_num(numbers).clip(max=1e30))


def _projection(value: Value) -> Samples:
    sketch = value.sketch()
    if sketch is None:
        return np.full(LENGTH, math.nan if value.is_sketched and value.numel else 0.0)
    return sketch.projection.astype(np.float64).clip(-1e100, 1e100)


@functools.lru_cache(1024)
def _spots(count: int) -> npt.NDArray[np.int64]:
    if count <= _SAMPLES:
        return np.arange(_SAMPLES) % count
    return np.random.default_rng(0).integers(count, size=_SAMPLES)


def distances(left: Sequence[Value], right: Sequence[Value]) -> Samples:
    """The relative distance of every left value from every right one, estimated from samples.

    Where a trace has only sketches, those serve. A view that has none is at a distance of NaN.
    """
    describe = _projection if any(value.is_sketched for value in (*left, *right)) else sample
    a, b = (np.stack([describe(value) for value in values]) for values in (left, right))
    apart = torch.cdist(
        torch.from_numpy(a), torch.from_numpy(b), compute_mode="donot_use_mm_for_euclid_dist"
    )
    size = np.maximum.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    result: Samples = apart.numpy() / np.maximum(size, 1e-300)
    return result


@functools.lru_cache(4096)
def sampled_gap(reference: Value, candidate: Value) -> float:
    a, b = sample(reference), sample(candidate)
    return relative(math.hypot(*(a - b)), max(math.hypot(*a), math.hypot(*b)))
