"""Outputs that share memory with other tensors than their eager twins do.

Every value is right until something writes to that memory, perhaps long after the graph.
"""

from typing import NamedTuple

from opdiff._graph.calls import Pass, Sighting
from opdiff._trace import Trace, Value


class Alias(NamedTuple):
    """`is_shared` is true where compiled code shares memory that eager does not."""

    output: Sighting
    other: Value
    is_shared: bool


def changed_aliases(call: Pass) -> list[Alias]:
    outputs = [s for s in call.outputs if s.seen.numel and not (s.seen.skipped or s.twin.skipped)]
    inputs = {value.storage: value for value in call.begin.input_values}
    written = {
        s.twin.storage for s in outputs if s.twin.writer in range(call.begin.index, call.end.index)
    }
    found = []
    twin_of: dict[int, Value] = {at: v for at, v in inputs.items() if at not in written}
    seen_of: dict[int, Value] = dict(twin_of)
    for output in outputs:
        twin, seen, _ = output
        if (other := twin_of.setdefault(seen.storage, twin)).storage != twin.storage:
            found.append(Alias(output, other, True))
        elif (other := seen_of.setdefault(twin.storage, seen)).storage != seen.storage:
            found.append(Alias(output, other, False))
    return found


def is_written_by(trace: Trace, alias: Alias, last: int) -> bool:
    """Whether an op after the graph, up to that one, writes to the memory in question."""
    storages = {alias.output.seen.storage, alias.other.storage}
    later = (trace[index] for index in range(alias.output.record.index + 1, last + 1))
    return any(op.input_values[at].storage in storages for op in later for at in op.written)
