"""Follows what sets an op apart back to the line that made it. One rule for each kind of origin."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from opdiff._check.replay import obstacle
from opdiff._check.unrounding import in_floats
from opdiff._findings import SIDES, Finding, Place, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._match.links import Links
from opdiff._match.numbers import Numbers, Sample, sample_of
from opdiff._match.parting import Parting, Source, in_one_row, is_plain, only_moves, route_to
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact
from opdiff._trace import Frame, Op, Value
from opdiff._trace.definitions import definitions_of

_SHOWN = 8  # elements
_FURTHEST = 64  # values that go into one position, mask or table
_RIVALS, _LARGEST = 16, 1 << 22  # sources on the other side, and elements in an operand


class Origin(NamedTuple):
    """`kind` chooses the remedy."""

    kind: str
    place: Place
    sentence: str


def with_origin(links: Links, finding: Finding, parting: Parting | None) -> Finding:
    """The likeliest that is not on the finding's own line."""
    op = links.graphs[finding.side].trace[finding.index]
    for origin in _origins(links, finding, op, parting):
        if _line(origin.place.source) != _line(op.source):
            message, details = f"{finding.message} {origin.sentence}", dict(finding.details)
            details["origin"] = origin.kind
            return dataclasses.replace(
                finding, message=message, details=details, origin=origin.place
            )
    return finding


def _line(frame: Frame | None) -> tuple[str, int] | None:
    return (frame.file, frame.line) if frame else None


def _origins(links: Links, finding: Finding, op: Op, parting: Parting | None) -> Iterator[Origin]:
    side, graph = finding.side, links.graphs[finding.side]
    yield from _detached(links, side, op)
    yield from _written_backward(side, op)
    numbers = {x for x in traits.scalar_arguments(op).values() if type(x) in (int, float)}
    has_its_own_number = bool(numbers - {0, 1} - _scalars_of(links.graphs[other(side)]))
    if has_its_own_number or not parting:
        yield from _python_number(graph, op)
    if not parting:
        return
    odd = _odd_operands(links, parting, side, op)
    every = list(dict.fromkeys([*odd, *traits.read_inputs(op).values()]))
    yield from _wrapped_around(graph, every)
    for value in every:
        yield from _stale(graph, op, value)
    for value in every:
        yield from _position_or_mask(links, side, op, value, is_the_odd_one=odd == [value])
    yield from _on_its_own_line(links, side, op, odd or every)
    for value in odd or every:
        yield from _rearranged(links, side, value)
    if has_its_own_number:
        return
    yield from _made_elsewhere(graph, op, odd)
    yield from _python_number(graph, op)
    yield from _viewed(links, side, every)


def _where(op: Op) -> object:
    return op.user_source or op.source


def _detached(links: Links, side: Side, op: Op) -> Iterator[Origin]:
    """Autograd detaches what it saves, and only the source line tells the two apart."""
    graph, theirs = links.graphs[side], links.graphs[other(side)]
    cuts = [
        cut
        for cut in (graph.trace.named("aten.detach") if op.phase == "backward" else ())
        if cut.source and "detach" in cut.source.code and not theirs.runs(cut)
        if cut.phase == "forward" and cut.step == op.step and _is_differentiated(graph, cut)
    ]
    for cut in sorted(cuts, key=lambda cut: abs(cut.index - (op.forward or op.index)))[:1]:
        sentence = f"Only the {side} detaches a tensor at {_where(cut)}, and goes on with it."
        yield Origin("detached", Place.of(cut, side), sentence)


def _is_differentiated(graph: Graph, cut: Op) -> bool:
    """Whether it comes before the forward op of a later backward op, unlike a loss for a log."""
    ops = graph.trace.columns.ops
    starts = np.flatnonzero((ops["forward"] > cut.index) & (ops["step"] == cut.step))
    forward = int(ops["forward"][starts].min(initial=len(ops)))
    return bool(len(starts)) and graph.last_reads[cut.input_values[0].version[1]] >= forward


def _written_backward(side: Side, op: Op) -> Iterator[Origin]:
    """The finding has the line of the forward op."""
    calls = [frame.function for frame in op.stack if frame.file == "torch/autograd/function.py"]
    own = next((frame for frame in reversed(op.stack) if frame.role != "library"), None)
    if op.phase == "backward" and own and any(name.startswith("apply") for name in calls):
        place = dataclasses.replace(Place.of(op, side), source=own, user_source=None)
        yield Origin("backward", place, f"It runs at {own}, in a backward that is written by hand.")


def _scalars_of(graph: Graph) -> set[float]:
    ops = map(graph.trace.__getitem__, np.unique(graph.trace.columns.forms).tolist())
    arguments = (x for op in ops for x in traits.scalar_arguments(op).values())
    return {x for x in arguments if type(x) in (int, float)}


def _python_number(graph: Graph, op: Op) -> Iterator[Origin]:
    numbers = [x for x in traits.scalar_arguments(op).values() if type(x) is float]
    lines = definitions_of(graph.trace, op) if numbers or traits.is_pointwise(op) else []
    with_ops = {(source.file, source.line) for source in graph.sources}
    for line in (each for each in lines if (each.file, each.line) not in with_ops):
        place = dataclasses.replace(Place.of(op, graph.side), source=line, user_source=None)
        yield Origin("number", place, f"Its line uses a Python number that is made at {line}.")


def _wrapped_around(graph: Graph, operands: list[Value]) -> Iterator[Origin]:
    for index in graph.upstream(operands, lambda value: not is_inexact(value.dtype)):
        op = graph.trace[index]
        is_arithmetic = traits.functional_name(op.name) in ("aten.add", "aten.sub", "aten.mul")
        if (
            is_arithmetic
            and not obstacle(op)
            and (value := op.output_values[0]).dtype != torch.bool
        ):
            (exact,) = in_floats(graph.parts(index)[0], Value.peek).values()
            if not exact.double().equal(value.peek().double()):
                sentence = f"{op.name} at {_where(op)} overflows {value}, and wraps around."
                yield Origin("overflow", Place.of(op, graph.side), sentence)


def _stale(graph: Graph, op: Op, value: Value) -> Iterator[Origin]:
    """A copy of a tensor that has been written to since."""
    base, copy = graph.route(value).base, graph.writer(value)
    if not copy or base.storage == value.storage:
        return
    values = graph.trace.columns.values
    writers = values["writer"][values["storage"] == base.storage]
    if len(later := writers[(writers > copy.index) & (writers < op.index)]):
        update = graph.trace[int(later[0])]
        sentence = (
            f"An operand is stale: it was copied from {base.label or base} in step {copy.step}, at "
            f"{_where(copy)}, and {update.name} at {_where(update)} has changed that since."
        )
        yield Origin("stale", Place.of(update, graph.side), sentence)


def _position_or_mask(
    links: Links, side: Side, reader: Op, value: Value, *, is_the_odd_one: bool
) -> Iterator[Origin]:
    """The last line to shape it, and the user's own before a library's."""
    graph = links.graphs[side]
    made = _bookkeeping(graph, value, {}) or []
    own = [(op, each) for op, each in made if _is_its_own(links, side, each)]
    whole = [(op, each) for op, each in made if is_the_odd_one and not is_inexact(each.dtype)]

    def rank(entry: tuple[Op, Value]) -> tuple[bool, bool, int]:
        op, is_whole = entry[0], not is_inexact(entry[1].dtype)
        is_users = bool(op.source and op.source.role == "user")
        return is_users, is_whole, op.index if is_whole else -op.index

    for first, each in sorted(own or whole, key=rank, reverse=True):
        op = _last_to_give(graph, first, each, reader)
        shown = f", which is {_text(each)}" if each.numel <= _SHOWN else ""
        sentence = f"An operand goes back to the {each}{shown}, made at {_where(op)}."
        sentence += f" The {other(side)} {'has no such tensor' if own else 'uses another'}."
        yield Origin("table", Place.of(op, side), sentence)


def _last_to_give(graph: Graph, first: Op, value: Value, reader: Op) -> Op:
    """A view that is taken again is the same value, whose producer is the first to take it."""
    between = range(reader.index, first.index, -1) if traits.role(first) == "view" else ()
    ops = (op for op in map(graph.trace.__getitem__, between) if op.name == first.name)
    return next((op for op in ops if value.serial in {v.serial for v in op.output_values}), first)


Made = list[tuple[Op, Value]] | None
_RESPELLING = ("aten.bitwise_not", "aten.logical_not", "aten.rsub", "aten.lift_fresh_copy")


def _bookkeeping(graph: Graph, value: Value, seen: dict[Value, Made]) -> Made:
    """The steps in the making of a position, a mask or a table. None for what needs data."""
    if value in seen or len(seen) > _FURTHEST:
        return seen.get(value)
    seen[value] = None
    base, parts = graph.route(value).base, graph.writing_parts(value)
    if not parts:
        seen[value] = _from_outside(graph, value)
        return seen[value]
    op = parts[0].op
    found = {v: _bookkeeping(graph, v, seen) for part in parts for v in part.dependencies}
    has_indices = any(own is not None and not is_inexact(each.dtype) for each, own in found.items())
    is_drawn = op.rng is not None and is_inexact(base.dtype)
    if None not in found.values() and not is_drawn:
        is_step = traits.role(op) == "compute" and op.name not in _RESPELLING
        seen[value] = [(op, parts[0].output_values[0])] * is_step
    elif has_indices and only_moves(op):  # a lookup in a learned table is set apart by its indices
        seen[value] = []
    if (steps := seen[value]) is not None:
        steps += (step for own in found.values() for step in own or ())
    return seen[value]


def _from_outside(graph: Graph, value: Value) -> Made:
    base, views = graph.route(value)
    literals = graph.trace.named("aten.lift_fresh")  # as from `torch.tensor`
    if op := next((op for op in literals if op.input_values[0].storage == base.storage), None):
        return [(op, base)]
    if is_inexact(base.dtype):
        return None if len(base.shape) > 1 else []
    return [
        (op, op.output_values[at]) for op, at in views if op.output_values[at].numel < base.numel
    ]


def _is_its_own(links: Links, side: Side, value: Value) -> bool:
    """Constants such as zeros say nothing, however many of them there are."""
    if value.skipped or (value.numel > 1 and len(value.peek().unique()) == 1):
        return False
    if value.numel == 1 and is_inexact(value.dtype) and not abs(float(value.peek())) < 1e4:
        return False
    theirs = (v for op in links.graphs[other(side)].trace for v in op.output_values)
    alike = (v for v in theirs if (v.numel, v.dtype) == (value.numel, value.dtype))
    own = value.peek().flatten()
    return not any(not each.skipped and each.peek().flatten().equal(own) for each in alike)


def _text(value: Value) -> str:
    items = value.peek().flatten().tolist()
    return ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in items)


def _rearranged(links: Links, side: Side, value: Value) -> Iterator[Origin]:
    graph = links.graphs[side]
    maker = graph.writer(graph.route(value).base)
    is_moving = maker and traits.is_exact(maker) and (only_moves(maker) or maker.written)
    if maker and is_moving and not links.linked[side][maker.index]:
        sentence = f"If it is as meant, {maker.name} at {_where(maker)} has misplaced its operand."
        yield Origin("layout", Place.of(maker, side), sentence)


def _on_its_own_line(links: Links, side: Side, op: Op, operands: list[Value]) -> Iterator[Origin]:
    """Where both sides run the op's line, the fault is likelier in a line that only one runs."""
    graph, theirs = links.graphs[side], links.graphs[other(side)]
    if not theirs.runs(op):
        return
    values = [*operands]
    for index in graph.upstream(operands):
        values += (value for part in graph.parts(index) for value in part.inputs)
    makers = {at for value in values for at in (value.producer, value.writer) if at is not None}
    for maker in map(graph.trace.__getitem__, sorted(makers, reverse=True)):
        if maker.source and not theirs.runs(maker) and maker.phase == op.phase:
            sentence = f"An operand goes back to {_where(maker)}, which only the {side} runs."
            yield Origin("line", Place.of(maker, side), sentence)


def _made_elsewhere(graph: Graph, op: Op, operands: list[Value]) -> Iterator[Origin]:
    """A step may be missing there. A line that only takes a view is the likeliest to lack one."""
    makers = {graph.maker(v) for v in operands if v.producer is not None and is_plain(v)}
    makers |= {maker for v in operands if (maker := graph.writer(v)) and is_plain(v)}
    computing = {maker.source for maker in makers if traits.role(maker) == "compute"}
    for maker in sorted(makers, key=lambda each: (each.source in computing, -each.index)):
        if maker.rng is None and maker.phase == op.phase:
            sentence = (
                f"The {other(graph.side)} does not use the operand from {_where(maker)} like this."
            )
            yield Origin("operand", Place.of(maker, graph.side), sentence)


def _viewed(links: Links, side: Side, operands: list[Value]) -> Iterator[Origin]:
    """On a line that does nothing else."""
    graph = links.graphs[side]
    for view, _ in (each for value in operands for each in graph.route(value).views):
        lines = graph.trace.columns.ops["site"] == graph.trace.columns.ops["site"][view.index]
        if not (graph.have_role("compute")[lines].any() or links.graphs[other(side)].runs(view)):
            sentence = f"It sees an operand through the {view.name} at {_where(view)}."
            yield Origin("layout", Place.of(view, side), sentence)


def _odd_operands(links: Links, parting: Parting, side: Side, op: Op) -> list[Value]:
    """Those that the other side's sources were not given."""
    rival, rows = other(side), {each: way.own for each, way in parting.ways.items()}
    if sum(value.writer is not None for value in op.input_values) > 1:
        narrowed = {each: in_one_row(parting, each) for each in SIDES}
        rows = narrowed if any(each.op.index == op.index for each in narrowed[side]) else rows
    sources = {each.op.index for each in parting.ways[rival].sources}
    rivals = [each for each in rows[rival] if each.op.index in sources][:_RIVALS]
    numbers = Numbers([sample for _, sample in _used(links, parting, rival, rivals)])
    own = _used(links, parting, side, [each for each in rows[side] if each.op.index == op.index])
    return [value for value, sample in own if numbers.look_up(sample).lacking.any()]


def _used(
    links: Links, parting: Parting, side: Side, sources: Iterable[Source]
) -> Iterator[tuple[Value, Sample]]:
    """The numbers that the sources' wrong outputs were made from."""
    used = (each for source in sources for each in source.used.items())
    masks = {v: mask for v, mask in used if is_plain(v) and v.numel <= _LARGEST and mask.any()}
    twin = parting.twins.fresh()[side]
    tensors = twin.values(route_to(links.graphs[side], masks), list(masks))
    for (value, mask), tensor in zip(masks.items(), tensors, strict=True):
        yield value, sample_of(tensor[mask])
