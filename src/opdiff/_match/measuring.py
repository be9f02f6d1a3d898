"""Measures the first outputs of aligned ops ahead of the walk, in batches and in any process."""

import numpy as np

from opdiff._evidence.chunking import PLAIN_FLOATS
from opdiff._evidence.metrics import Tolerance, measure, same_bytes
from opdiff._evidence.stacks import measure_stacks
from opdiff._findings.figures import FIGURES, are_known, as_row
from opdiff._match.pairs import Pair
from opdiff._trace import Trace
from opdiff._trace.schema import Table
from opdiff._trace.stacking import stacked

_FEWEST, _LARGEST = 3, 1 << 14  # pairs, and elements of each, for which stacking pays


def measure_pairs(traces: list[Trace], columns: list[Table], tolerance: Tolerance) -> Table:
    """Each side's ops have one form. A row that stays empty is left to the walk."""
    found = np.zeros(len(columns[0]), FIGURES)
    reference, candidate = (t[int(own[0])] for t, own in zip(traces, columns, strict=True))
    pair = Pair(reference, candidate, True, tolerance)
    if not pair.outputs or any(
        value.skipped or not value.numel or value.dtype not in PLAIN_FLOATS
        for value in pair.outputs[0]
    ):
        return found
    left, right = (
        trace.columns.at(own, len(op.input_values) + op.output_values.index(value))
        for trace, own, op, value in zip(traces, columns, pair.ops, pair.outputs[0], strict=True)
    )
    if len(found) >= _FEWEST and pair.outputs[0][0].numel <= _LARGEST:
        found = measure_stacks(stacked(traces[0], left), stacked(traces[1], right), tolerance)
    for at in np.flatnonzero(~are_known(found)).tolist():
        a, b = traces[0].value(int(left[at])), traces[1].value(int(right[at]))
        row = None if same_bytes(a, b) else as_row(measure(a.peek(), b.peek(), tolerance), a.shape)
        if row:
            found[at] = row
    return found
