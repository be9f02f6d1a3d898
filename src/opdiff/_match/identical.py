"""Finds the stretches of an alignment that stored hashes settle, with no look at single ops."""

import numpy as np

from opdiff._evidence.metrics import Tolerance
from opdiff._match.align import Rows
from opdiff._match.pairs import Pair
from opdiff._ops import traits
from opdiff._trace import Op, Trace
from opdiff._trace.model import NAMED
from opdiff._trace.schema import NONE, Table

_SHORTEST = 8  # rows. What a flipped choice or an estimate brings is followed across fewer


def stretches(are_equal: Table) -> Table:
    """The rows that lie in a long stretch of identical pairs."""
    edges = np.flatnonzero(np.diff(are_equal, prepend=False, append=False)).reshape(-1, 2)
    found = np.zeros(len(are_equal), bool)
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= _SHORTEST].tolist():
        found[start:stop] = True
    return found


def equal_rows(reference: Trace, candidate: Trace, rows: Rows) -> Table:
    """For each row, whether it is an ordinary pair whose outputs have the same bytes."""
    left, right = reference.columns, candidate.columns
    at = np.flatnonzero((rows.reference != NONE) & (rows.candidate != NONE))
    at = at[left.ops["outputs"][rows.reference[at]] == right.ops["outputs"][rows.candidate[at]]]
    at = at[left.same_outputs(rows.reference[at], right, rows.candidate[at])]
    both = left.forms[rows.reference[at]].astype(np.int64) << 32 | right.forms[rows.candidate[at]]
    forms, which = np.unique(both, return_inverse=True)
    found = (_are_plain(reference[f >> 32], candidate[f & 0xFFFFFFFF]) for f in forms.tolist())
    are_equal = np.zeros(len(rows), bool)
    are_equal[at] = np.fromiter(found, bool, len(forms))[which]
    return are_equal


def equal_to_sketches(reference: Trace, candidate: Trace, rows: Rows) -> Table:
    """The same where only one side has its tensors, as against a golden."""
    are_equal = np.zeros(len(rows), bool)
    if reference.level != candidate.level:
        for at in np.flatnonzero((rows.reference != NONE) & (rows.candidate != NONE)).tolist():
            ops = reference[int(rows.reference[at])], candidate[int(rows.candidate[at])]
            pair = Pair(*ops, True, Tolerance())
            are_equal[at] = pair.is_identical and _are_plain(*ops)
    return are_equal


def _are_plain(reference: Op, candidate: Op) -> bool:
    """For ops of these two forms whose outputs have the same bytes."""
    pair = Pair(reference, candidate, True, Tolerance())
    outputs = list(zip(reference.output_values, candidate.output_values, strict=False))
    return (
        all(map(is_ordinary, pair.ops))
        and pair.outputs == outputs
        and all(a.layout.is_like(b.layout) for a, b in outputs)
    )


def is_ordinary(op: Op) -> bool:
    return (
        op.kind == "op"
        and not (op.raised or traits.is_narrowed(op))
        and traits.role(op) in ("compute", "move")
        and all(value.state == "initialised" for value in (*op.input_values, *op.output_values))
        and all(op.output_values[after].fills_storage for after in op.written.values())
    )


def are_one_run(reference: Trace, candidate: Trace, rows: Rows, are_identical: Table) -> bool:
    """Whether all that they compute is identical, and is viewed and named in the same way."""
    left, right = reference.columns, candidate.columns
    if len(reference) != len(candidate) or not np.array_equal(rows.reference, rows.candidate):
        return False
    places = ("layout", "offset", "storage", "writer", "producer")
    if not all(np.array_equal(left.values[name], right.values[name]) for name in places):
        return False
    firsts = np.unique(left.values["layout"], return_index=True)[1].tolist()
    layouts = ((reference.value(at).layout, candidate.value(at).layout) for at in firsts)
    names = ([(each.name, each.value.serial) for each in t.results] for t in (reference, candidate))
    return (
        bool(are_identical.all())
        and all(a.is_like(b) for a, b in layouts)
        and next(names) == next(names)
        and all(r.value.writer is not None or r.root != NAMED for r in candidate.results)
        and np.array_equal(left.operands, right.operands)
    )
