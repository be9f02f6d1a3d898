"""Finds the stretches of an alignment that stored hashes settle, with no look at single ops."""

from collections.abc import Iterator

import numpy as np

from opdiff._align import Rows
from opdiff._judge.metrics import Tolerance
from opdiff._judge.pairs import Pair
from opdiff._ops import traits
from opdiff._trace import Op, Trace
from opdiff._trace.schema import NONE, Table

# What a settled pair does. Zero stands for a row that must be judged on its own.
COMPUTES, WRITES, CASTS = 1, 2, 3
_SHORTEST = 8  # fewer rows than this are quicker one by one


def stretches(
    reference: Trace, candidate: Trace, rows: Rows
) -> Iterator[tuple[Rows, Table | None]]:
    """All the rows in order. A stretch of identical pairs comes with what each of them does."""
    kinds = _kinds(reference, candidate, rows)
    edges = np.flatnonzero(np.diff(kinds > 0, prepend=False, append=False)).reshape(-1, 2)
    done = 0
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= _SHORTEST].tolist():
        yield rows[done:start], None
        yield rows[start:stop], kinds[start:stop]
        done = stop
    yield rows[done:], None


def _kinds(reference: Trace, candidate: Trace, rows: Rows) -> Table:
    left, right = reference.columns, candidate.columns
    at = np.flatnonzero((rows.reference != NONE) & (rows.candidate != NONE))
    at = at[left.ops["outputs"][rows.reference[at]] == right.ops["outputs"][rows.candidate[at]]]
    at = at[left.same_outputs(rows.reference[at], right, rows.candidate[at])]
    both = left.forms[rows.reference[at]].astype(np.int64) << 32 | right.forms[rows.candidate[at]]
    forms, which = np.unique(both, return_inverse=True)
    found = (_kind(reference[f >> 32], candidate[f & 0xFFFFFFFF]) for f in forms.tolist())
    kinds = np.zeros(len(rows), np.uint8)
    kinds[at] = np.fromiter(found, np.uint8, len(forms))[which]
    return kinds


def _kind(reference: Op, candidate: Op) -> int:
    """For ops of these two forms whose outputs have the same bytes."""
    pair = Pair(reference, candidate, True, Tolerance())
    outputs = list(zip(reference.output_values, candidate.output_values, strict=True))
    is_plain = (
        all(map(_is_ordinary, pair.ops))
        and pair.outputs == outputs
        and all(a.layout.is_like(b.layout) for a, b in outputs)
    )
    if not is_plain:
        return 0
    return COMPUTES if traits.role(candidate) == "compute" else CASTS if pair.is_cast else WRITES


def _is_ordinary(op: Op) -> bool:
    return (
        op.kind == "op"
        and not (op.raised or traits.is_narrowed(op))
        and traits.role(op) in ("compute", "move")
        and all(value.state == "initialised" for value in (*op.input_values, *op.output_values))
        and all(op.output_values[after].fills_storage for after in op.written.values())
    )
