"""The metrics of many pairs of finite, real tensors, as the rows of a table."""

import math
from typing import Any

import numpy as np

from opdiff._findings import Metrics
from opdiff._trace.schema import Table

_FLOATS = "max_abs_error", "max_rel_error", "max_ulps", "relative_l2", "cosine", "share_off"
_WORST = "worst_reference", "worst_candidate"
# `position` is that of the worst element, in row-major order and from 1. It is 0 in an empty row.
FIGURES = np.dtype([*((name, "<f8") for name in _FLOATS + _WORST), ("position", "<i8")])


def are_known(figures: Table) -> Table:
    found: Table = figures["position"] > 0
    return found


def as_row(metrics: Metrics, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
    """None for metrics that the table cannot hold."""
    counts = metrics.reference_nans, metrics.reference_infinities
    if any(counts) or metrics.candidate_nans or metrics.candidate_infinities:
        return None
    numbers = (getattr(metrics, name) for name in _FLOATS + _WORST)
    position = np.ravel_multi_index(metrics.worst_index, shape) if shape else 0
    return *(math.nan if number is None else number for number in numbers), position + 1


def as_metrics(row: Any, shape: tuple[int, ...]) -> Metrics:
    *errors, cosine, share_off, left, right, position = row.item()
    index = tuple(map(int, np.unravel_index(position - 1, shape)))
    cosine = None if math.isnan(cosine) else cosine
    fields: tuple[Any, ...] = math.prod(shape), *errors, cosine, share_off, index, left, right
    return Metrics(*(fields + (0,) * 4))  # no NaNs or infinities
