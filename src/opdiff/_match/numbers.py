"""Sets of float64 numbers. In float64, a number is its own name."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._ops.numbers import as_float64
from opdiff._thresholds import SAME_NUMBER, SAME_PROGRAM
from opdiff._trace.schema import Table

_CHANCE = 0.01  # about how often two different quantities may be taken for one
_KEPT_WHOLE = 512  # a tensor of row statistics would have too few samples
_TELLING, _EXACTLY = 3, 1e-14  # so many numbers, so close, are shared
_MIXER = np.uint32(0x9E3779B1)


class Sample(NamedTuple):
    """Some of a tensor's elements, and their flat places. None stands for all of them."""

    shape: tuple[int, ...]
    numbers: Table
    places: Table | None


class Found(NamedTuple):
    """Of a tensor's elements. `shared` is beyond chance: whole rows of numbers, not round ones."""

    lacking: Tensor
    shared: Tensor


def _is_chosen(numbers: Table, thinning: int) -> Table:
    """By the sign, exponent and first 20 bits, so both sides keep a number wherever it lies."""
    chosen: Table = numbers.view(np.uint32)[1::2] * _MIXER < (1 << 32) // thinning
    return chosen


def sample_of(tensor: Tensor, thinning: int = 1) -> Sample:
    """About one element in `thinning`. A complex number is two."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    numbers = as_float64(tensor).resolve_neg().reshape(-1).contiguous().numpy()
    if thinning == 1 or len(numbers) <= _KEPT_WHOLE:
        return Sample(tuple(tensor.shape), numbers.copy(), None)
    places = np.flatnonzero(_is_chosen(numbers, thinning))
    return Sample(tuple(tensor.shape), numbers[places], places)


class Numbers:
    """A set in which near numbers are the same."""

    def __init__(self, samples: Iterable[Sample], thinning: int = 1) -> None:
        self._samples, self._thinning = samples, thinning

    @functools.cached_property
    def _sorted(self) -> Table:
        found: Table = np.concatenate([[-math.inf, math.inf], *(s.numbers for s in self._samples)])
        found.sort()
        return found

    def holds_any(self, sample: Sample) -> bool:
        slack = _EXACTLY * np.abs(sample.numbers)
        at = self._sorted.searchsorted(np.nan_to_num(sample.numbers - slack))
        return bool((self._sorted[at] <= sample.numbers + slack).any())

    def find(self, tensor: Tensor) -> Found:
        return self.look_up(sample_of(tensor, self._thinning))

    def look_up(self, sample: Sample) -> Found:
        """Zeros and masks occur everywhere, and are neither lacking nor shared.

        Where the numbers are thinned, each element goes with its row, or else with its tensor.
        """
        numbers, sizes = sample.numbers, np.abs(sample.numbers)
        is_telling = (sizes > 0) & (sizes < 1e30)
        share = min(max(_CHANCE / len(self._sorted), SAME_NUMBER), SAME_PROGRAM / 10)
        # A sum that cancels is only as exact as its terms.
        slack = share * sizes + SAME_NUMBER * sizes[is_telling].sum() / max(len(sizes), 1) / 100
        low, high = np.nan_to_num(numbers - slack), numbers + slack
        order, nearest = low.argsort(), np.empty_like(low)  # in order, the search stays in cache
        nearest[order] = self._sorted[self._sorted.searchsorted(low[order])]
        is_met = is_telling & (nearest <= high)
        is_lacking = (is_telling & ~is_met) | np.isnan(numbers)
        if self._thinning == 1:
            lacking = torch.from_numpy(is_lacking).view(sample.shape)
        else:
            is_sure = _is_chosen(low, self._thinning) & _is_chosen(high, self._thinning)
            is_lacking &= is_sure if (is_met | (is_sure & is_telling)).any() else True
            lacking = _in_rows(sample, is_lacking) > 0
            lacking = lacking.where(lacking | (_in_rows(sample, is_met) > 0), lacking.any())
        # A slight fault fades, so what it leads to may come within the slack.
        is_shared = is_met & (np.abs(nearest - numbers) <= _EXACTLY * sizes)
        is_shared &= numbers * 1024 % 1 != 0
        if math.prod(sample.shape[-1:]) < _TELLING:
            shared = torch.tensor(bool(is_shared.sum() >= _TELLING and not is_lacking.any()))
        else:
            shared = (_in_rows(sample, is_shared) >= _TELLING) & (_in_rows(sample, is_lacking) == 0)
        if self._thinning > 1 and sample.places is None:  # the rest of a row may be wrong, unseen
            shared = shared & torch.from_numpy(is_met).view(sample.shape)
        return Found(lacking.expand(sample.shape), shared.expand(sample.shape))


def _in_rows(sample: Sample, flags: Table) -> Tensor:
    """How many each row has. The last dimension is kept."""
    places = np.flatnonzero(flags) if sample.places is None else sample.places[flags]
    rows = places // math.prod(sample.shape[-1:])
    counts = np.bincount(rows, minlength=math.prod(sample.shape[:-1]))
    return torch.from_numpy(counts).view(sample.shape[:-1] + (1,) * bool(sample.shape))
