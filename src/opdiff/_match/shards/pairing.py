"""Pairs the single process's ops with a rank's, whose shapes are those of shards."""

from collections.abc import Hashable

from opdiff._match.align.sequences import common_subsequence
from opdiff._match.align.subjects import subjects
from opdiff._ops import traits
from opdiff._trace import Op, Trace

_DISTRIBUTED = "torch/distributed/"
# These only hand the program's own op on to the local tensors.
_PASSING = ("tensor/_dispatch.py", "tensor/_api.py", "_functional_collectives.py")
_IN_BETWEEN = ("torch/_ops.py", "torch/_compile.py", "torch/_dynamo/", "torch/utils/")


def is_plumbing(op: Op) -> bool:
    """Whether torch's distributed code ran the op for its own ends, or DDP did, into a bucket."""
    if op.kind == "collective" or (op.phase == "backward" and op.overload == "out"):
        return True
    inner = next((f for f in reversed(op.stack) if not f.file.startswith(_IN_BETWEEN)), None)
    if inner is None or not inner.file.startswith((_DISTRIBUTED, "torch/nn/parallel/")):
        return False
    return not inner.file.endswith(_PASSING)


def keys_of(trace: Trace) -> dict[int, Hashable]:
    """Of the ops that compute, by index."""
    named = subjects(trace)
    return {
        op.index: (
            traits.canonical_name(op),
            op.step,
            op.phase,
            op.module,
            op.source.code if op.source else "",
            named.get(op.index, ""),
        )
        for op in trace
        if traits.role(op) == "compute" and not is_plumbing(op)
    }


def paired(single: dict[int, Hashable], rank: dict[int, Hashable]) -> dict[int, int]:
    """The rank's op for each of the single process's that has one."""
    rows, columns = list(single), list(rank)
    matches = common_subsequence(list(single.values()), list(rank.values()))
    return {rows[row]: columns[column] for row, column in matches}
