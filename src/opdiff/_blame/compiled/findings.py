"""Findings about compiled code: which op to name, and what to say about it."""

import math
from collections.abc import Iterable
from typing import Any

from opdiff._check.compiled.aliases import Alias
from opdiff._check.compiled.casts import RemovedCast
from opdiff._check.compiled.distances import against_eager
from opdiff._check.compiled.inspection import Fault
from opdiff._findings import Finding
from opdiff._findings.wording import number
from opdiff._graph.calls import Pass, Sighting, ops_of
from opdiff._graph.graph import Graph
from opdiff._ops import traits
from opdiff._ops.graphs import node_of
from opdiff._ops.numbers import dtype_name, is_inexact
from opdiff._trace import Op
from opdiff._trace.model import GRAPH_BUFFER


def listed(ops: Iterable[Op]) -> list[dict[str, Any]]:
    return [
        {
            "op": op.name,
            "index": op.index,
            "node": node_of(op),
            "phase": op.phase,
            "module": op.module,
            "source": op.source,
        }
        for op in ops
    ]


def details_of(graph: Graph, call: Pass, record: Op, ops: list[Op]) -> dict[str, Any]:
    """`stage` and `minimal_ops` are for `run` to fill in."""
    begin, is_buffer = graph.trace[call.forward], record.name == GRAPH_BUFFER
    return {
        "backend": str(begin.arguments.get("backend")),
        "graph": begin.arguments.get("graph"),
        "call": begin.arguments.get("call"),
        "graph_record": begin.index,
        "buffer": str(record.arguments.get("name")) if is_buffer else None,
        "kernel": str(record.arguments.get("kernel") or "") or None,
        "kernel_source": graph.trace.kernel_source(record.arguments.get("source")),
        "fused_ops": listed(ops),
        "stage": None,
        "minimal_ops": None,
    }


def op_behind(graph: Graph, call: Pass, sighting: Sighting, ops: list[Op]) -> Op:
    """The op that made the value, looking through casts and copies into new memory."""
    twin = sighting.twin
    made = (i for i in (twin.writer, twin.producer) if i is not None and i >= call.forward)
    index = next(made, call.twin[-1] if call.twin else call.end.index)
    op, fused = graph.trace[index], {each.index for each in ops}
    while traits.role(op) == "move" and not op.written:
        sources = [v.writer for v in traits.read_inputs(op).values() if v.writer in fused]
        if not sources or sources[0] is None:
            break
        op = graph.trace[sources[0]]
    return op


def _as_library_calls(op: Op) -> tuple[str, str]:
    return f"extern_kernels.{op.name.partition('.')[2]}", f"torch.ops.{op.name}.{op.overload}"


def wrong_value(graph: Graph, call: Pass, fault: Fault) -> Finding:
    (twin, seen, record), ops = fault.sighting, ops_of(fault.parts)
    op = op_behind(graph, call, fault.sighting, ops)
    if str(record.arguments.get("kernel")).endswith(_as_library_calls(op)):
        # Eager calls that same kernel, so what was fed to it is likelier to be wrong.
        earlier = (o for o in reversed(ops) if o is not op and traits.role(o) == "compute")
        op = next(earlier, op)
    details = details_of(graph, call, record, ops or [op])
    what = "a gradient" if call.forward != call.begin.index else "an output"
    what = f"buffer {details['buffer']}" if details["buffer"] else f"{what} of the graph"
    opening = f"The {graph.side}'s compiled code ({details['backend']}) is wrong"
    if fault.measured is None:
        message = f"{opening}: {what} is {seen}, where eager gives {twin}."
        return Finding.at(op, graph.side, "compiler", message, details=details)
    measured, metrics = fault.measured, against_eager(fault.sighting)
    error, size = measured.errors[0].length, measured.size.length
    if not is_inexact(twin.dtype):
        extent = f"differs in {round(error**2):,} of {twin.numel:,} elements"
    elif error == math.inf:
        extent = "has NaNs or infinities in other places"
    elif not size:
        extent = "is not all zeros, as it should be"
    else:
        explained = number(measured.allowed.length / size, 1)
        extent = f"is {number(error / size)} off in relative L2; rounding explains {explained}"
    message = f"{opening}. From the last values that were right, {what} {extent}."
    return Finding.at(op, graph.side, "compiler", message, metrics=metrics, details=details)


def wrong_number(graph: Graph, call: Pass) -> Finding | None:
    match call.end.arguments.get("numbers"):
        case [wanted, got]:
            op = graph.trace[call.twin[-1] if call.twin else call.end.index]
            message = f"The compiled graph hands Python {got}, where eager gives {wanted}."
            details = details_of(graph, call, call.end, [op])
            return Finding.at(op, graph.side, "compiler", message, details=details)
    return None


def lost_cast(graph: Graph, call: Pass, removed: RemovedCast) -> Finding:
    cast, metrics = removed.cast, against_eager(removed.output)
    details = details_of(graph, call, call.end, removed.between) | {"removed_cast": True}
    message = (
        f"The compiler ({details['backend']}) skips this cast's rounding to "
        f"{dtype_name(cast.output_values[0].dtype)}, and that moves an output of the graph by "
        f"{number(metrics.relative_l2)} in relative L2, which is more than rounding."
    )
    return Finding.at(cast, graph.side, "compiler", message, metrics=metrics, details=details)


def changed_alias(graph: Graph, call: Pass, alias: Alias) -> Finding:
    twin = alias.output.twin
    made = twin.writer if alias.is_shared else twin.producer
    op = graph.trace[made] if made in call.twin else op_behind(graph, call, alias.output, [])
    details = details_of(graph, call, call.end, [op]) | {"aliasing": True}
    other = f"`{alias.other.label}`" if alias.other.label else "another tensor"
    how = "shares" if alias.is_shared else "does not share"
    message = (
        f"The {graph.side}'s compiled code ({details['backend']}) gives the right numbers here, "
        f"but unlike eager's, its result {how} memory with {other}. A later write then goes astray."
    )
    return Finding.at(op, graph.side, "compiler", message, details=details)


def other_draw(graph: Graph, op: Op) -> Finding:
    message = (
        f"The random numbers differ: the {graph.side}'s compiled code draws them in its own way, "
        "so nothing after them in that graph is compared."
    )
    return Finding.at(op, graph.side, "random", message, details={"compiled": True})
