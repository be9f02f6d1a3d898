"""Groups ops of one form, so that they are read, replayed and measured as one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opdiff._trace import Op, Trace
from opdiff._trace.columns import digest
from opdiff._trace.schema import NONE, Table

_LARGE = 1 << 18  # bytes of an input that ops must share to be in one batch, as they do a weight
_IN_CACHE, _MOST = 1 << 17, 1 << 21  # elements of a batch's largest stacked tensor
# A rough cost, in elements: of each batch, and of each op in one.
_PER_BATCH, _PER_OP = 1 << 17, 1 << 9


class Batch(NamedTuple):
    """`rows` are positions in the columns that were grouped, in order."""

    rows: Table
    cost: int


def batches_of(traces: Sequence[Trace], columns: Sequence[Table]) -> list[Batch]:
    """By their first rows. Each trace has a column of op indices, with `NONE` where it has none."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for trace, indices in zip(traces, columns, strict=True):
        own, at = np.zeros(len(keys), np.uint64), np.flatnonzero(indices != NONE)
        known = trace.columns
        own[at] = digest(known.forms[indices[at]], known.large_inputs(indices[at], _LARGE))
        keys = digest(keys, own)
    order = keys.argsort(kind="stable").astype(np.int32)
    cuts = (np.flatnonzero(np.diff(keys[order])) + 1).tolist()
    found = []
    for start, stop in pairwise([0, *cuts, len(order)] if len(order) else []):
        firsts = (int(indices[order[start]]) for indices in columns)
        ops = [trace[at] for trace, at in zip(traces, firsts, strict=True) if at != NONE]
        shared, own_size = (max(sizes) for sizes in zip(*map(_sizes, ops), strict=True))
        count = max(min(max(shared, _IN_CACHE), _MOST) // own_size, 1)
        each = own_size + _PER_OP + max(map(_scores, ops))
        for rows in np.array_split(order[start:stop], -((start - stop) // count)):
            cost = _PER_BATCH + shared + len(rows) * each
            found.append(Batch(rows, cost * len(ops)))
    return sorted(found, key=lambda batch: batch.rows[0])


def _scores(op: Op) -> int:
    """Roughly how many scores an attention op computes. None of its tensors holds them."""
    query = op.values_of("query") if "attention" in op.name else ()
    return sum(
        v.numel * max(v.shape[-3:-1], default=0) // v.shape[-1] for v in query if v.numel > 1
    )


def _sizes(op: Op) -> tuple[int, int]:
    """The elements of the largest input that a batch would share, and of any other tensor."""
    shared, own = [0], [1]
    for at, value in enumerate((*op.input_values, *op.output_values)):
        if value.skipped:
            continue
        if at < len(op.input_values) and value.numel * value.dtype.itemsize >= _LARGE:
            shared.append(value.numel)
        else:  # a small storage is read whole
            held = value.storage_bytes // value.dtype.itemsize * (value.storage_bytes < _LARGE)
            own.append(max(value.numel, held))
    return max(shared), max(own)
