"""What a trace says of the graph node behind an op."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._trace import Op

GRAPH_NODE = "<graph>"  # the file of a last, made-up frame, with the node's name and target
_CASTS = frozenset({
    "to", "type", "type_as", "half", "bfloat16", "float", "aten._to_copy", "aten.to",
    "prims.convert_element_type",
})  # fmt: skip


def node_of(op: Op) -> str | None:
    return op.site[-1].function if op.site and op.site[-1].file == GRAPH_NODE else None


def target_of(op: Op) -> str | None:
    """What the user called, such as `linear` or `to`."""
    return op.site[-1].code if node_of(op) else None


def is_users_narrowing(op: Op) -> bool:
    """Autocast's own casts run under the name of the op that they serve."""
    if target_of(op) not in _CASTS or traits.role(op) != "move" or not op.input_values:
        return False
    before, after = op.input_values[0].dtype, op.output_values[0].dtype
    return is_inexact(before) and unit(after) > unit(before)


class OpKey(NamedTuple):
    """Names a twin's op in any run of its graph, or of a piece of that graph."""

    node: str | None
    phase: str
    name: str
    repeat: int


def keys_of(ops: Iterable[Op]) -> dict[int, OpKey]:
    """By index."""
    counts: Counter[tuple[str | None, str, str]] = Counter()
    keys = {}
    for op in ops:
        # An optimizer's step and a forward pass are the same to a graph.
        kind = node_of(op), "backward" if op.phase == "backward" else "forward", op.name
        keys[op.index] = OpKey(*kind, counts[kind])
        counts[kind] += 1
    return keys
