"""The records of one call of a compiled graph."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from opdiff._devices.switches import SWITCHES
from opdiff._graph.graph import Graph
from opdiff._graph.parts import Part
from opdiff._ops.products import PRODUCTS
from opdiff._trace import Op, Trace, Value, Version
from opdiff._trace.model import GRAPH_BUFFER, GRAPH_CALL


class Sighting(NamedTuple):
    """What compiled code gave for a value of its twin. `record` is a buffer, or the outputs."""

    twin: Value
    seen: Value
    record: Op


@dataclass(frozen=True, eq=False)
class ReducedPart(Part):
    """A product under TF32 or the like, whose operands may be rounded by this much."""

    rounding: float


@dataclass(slots=True)
class Pass:
    """Forward or backward. `twin` is the indices of the eager twin's ops."""

    begin: Op
    end: Op
    twin: list[int] = field(default_factory=list)
    buffers: list[int] = field(default_factory=list)

    @property
    def outputs(self) -> list[Sighting]:
        pairs = zip(self.end.input_values, self.end.output_values, strict=False)
        return [Sighting(twin, seen, self.end) for twin, seen in pairs]

    @property
    def forward(self) -> int:
        """The first record of the forward pass that this is, or belongs to."""
        earlier = self.begin.arguments.get("forward")
        return earlier if isinstance(earlier, int) else self.begin.index


def pass_ending_at(trace: Trace, end: Op) -> Pass:
    found = Pass(trace[end.index if end.parent is None else end.parent], end)
    for index in range(found.begin.index + 1, end.index):
        if (op := trace[index]).parent == end.parent:
            (found.buffers if op.name == GRAPH_BUFFER else found.twin).append(index)
    return found


def twin_of(trace: Trace, forward: int) -> list[Op]:
    """The twin's ops in the forward pass that begins there, and in its first backward pass."""
    passes, ops = [forward], []
    for op in (trace[index] for index in range(forward + 1, len(trace))):
        if op.name == GRAPH_CALL and op.arguments.get("forward") == forward and len(passes) == 1:
            passes.append(op.index)
        elif op.parent in passes and op.kind != "compiled":
            ops.append(op)
    return ops


def region(
    graph: Graph, values: Iterable[Value], twin: Container[int], known: Container[Version]
) -> list[Part]:
    """The twin's ops that lead to the values from the graph's inputs and from known values."""
    found: dict[tuple[int, int], Part] = {}
    seen: set[Version] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.version in seen or value.version in known or value.writer not in twin:
            continue
        seen.add(value.version)
        for part in graph.writing_parts(value):
            found[part.key] = part
            pending += part.dependencies
    return [_as_computed(graph, found[key]) for key in sorted(found)]


def _as_computed(graph: Graph, part: Part) -> Part:
    product, value = PRODUCTS.get(part.op.name), next(iter(part.output_values), None)
    if product is None or value is None or value.dtype != torch.float32:
        return part
    switch = SWITCHES.get((value.device.partition(":")[0], product.kind))
    if switch is None or (mode := switch.mode_in(graph.trace.environment)) is None:
        return part
    return ReducedPart(part.op, part.member, part.outputs, 2**-8 if mode == "bfloat16" else 2**-11)


def ops_of(parts: Iterable[Part]) -> list[Op]:
    return list({part.op.index: part.op for part in parts}.values())
