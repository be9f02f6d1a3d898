"""Follows what sets an op apart back to the line that made it. One rule for each kind of origin."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from opdiff._blame.operands import Operands, examined
from opdiff._check.replay import obstacle
from opdiff._check.unrounding import in_floats
from opdiff._findings import SIDES, Finding, Place, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._match.links import Links
from opdiff._match.parting import MASKED, Parting, is_plain, only_moves, only_reshapes
from opdiff._ops import replayable, tables, traits
from opdiff._ops.numbers import is_inexact
from opdiff._trace import Frame, Op, Value
from opdiff._trace.definitions import definitions_of

_SHOWN = 8  # elements
_LITERAL = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?")
_FURTHEST = 64  # values that go into one position, mask or table


class Origin(NamedTuple):
    """`kind` chooses the remedy."""

    kind: str
    place: Place
    sentence: str


def with_origin(links: Links, finding: Finding, parting: Parting | None) -> Finding:
    """The likeliest that is not on the finding's own line."""
    op = links.graphs[finding.side].trace[finding.index]
    operands = examined(parting, finding.side, op) if parting else None
    if operands and (value := operands.transposed):
        finding = _transposed(links.graphs[finding.side], finding, value)
    for origin in _origins(links, finding, op, operands):
        if _line(origin.place.source) != _line(op.source):
            message, details = f"{finding.message} {origin.sentence}", dict(finding.details)
            details["origin"] = origin.kind
            return dataclasses.replace(
                finding, message=message, details=details, origin=origin.place
            )
    return finding


def _line(frame: Frame | None) -> tuple[str, int] | None:
    return (frame.file, frame.line) if frame else None


def _origins(links: Links, finding: Finding, op: Op, operands: Operands | None) -> Iterator[Origin]:
    side, graph = finding.side, links.graphs[finding.side]
    for each in SIDES[SIDES.index(side) :]:  # a backward op may be missing for that reason
        yield from _detached(links, each, op)
    yield from _written_backward(side, op)
    numbers = _numbers_from_elsewhere(op)
    if not operands or (numbers - _scalars_of(links.graphs[other(side)]) and not operands.wrong):
        yield from _python_number(graph, op)
    if not operands:
        return
    wrong, every = operands.wrong, operands.open
    # A mask that lets numbers in makes the operands that hold them look wrong.
    if "lets_in" in finding.details:
        every = list(dict.fromkeys([*every, *operands.odd]))
    suspects = wrong or operands.odd
    # A backward op has its forward op's line, which says nothing of the gradient that it is given.
    unmade = operands.odd if op.phase == "backward" else operands.unmade
    yield from _wrapped_around(graph, every)
    for value in every:
        yield from _stale(graph, op, value)
    if "scale" in finding.details:
        yield from _python_number(graph, op) if numbers else ()
        unscaled = unmade if traits.is_pointwise(op) else suspects
        yield from _made_elsewhere(graph, op, [_unmoved(graph, value) for value in unscaled])
        yield from _python_number(graph, op)
        return
    # A row of a table is where it should be, unless something speaks against it.
    moved = [value for value in every if value in suspects or not _is_looked_up(graph, value)]
    for value in (*moved, *operands.earlier):
        yield from _position_or_mask(links, side, op, value, suspects)
        if value in moved and not links.graphs[other(side)].runs(op):
            yield from _rearranged(links, side, value)
    yield from _on_its_own_line(links, side, op, suspects or every)
    for value in moved:  # on a line that both run, only after that
        yield from _rearranged(links, side, value)
    yield from _overwritten(links, side, wrong)
    yield from _made_elsewhere(graph, op, unmade)
    yield from _viewed(links, side, suspects if len(suspects) == 1 else wrong)
    if any(value.writer is None for value in wrong) or numbers:
        yield from _python_number(graph, op)


def _numbers_from_elsewhere(op: Op) -> set[float]:
    """Its scalar arguments that are not written out on its line."""
    written = {float(text) for text in _LITERAL.findall(op.source.code if op.source else "")}
    numbers = (x for x in traits.scalar_arguments(op).values() if type(x) in (int, float))
    return {x for x in numbers if abs(x) not in written and x not in (0, 1)}


def _is_looked_up(graph: Graph, value: Value) -> bool:
    maker = graph.writer(graph.route(value).base)
    return bool(maker and traits.functional_name(maker.name) in replayable.LOOKUPS)


def _transposed(graph: Graph, finding: Finding, value: Value) -> Finding:
    base, _ = graph.route(value)
    sentence = f"With {f'`{base.label}`' if base.label else f'its {value} operand'} transposed"
    message = f"{finding.message} {sentence}, it gives the {other(finding.side)}'s numbers."
    details = {**finding.details, "transposed": [-2, -1]}
    return dataclasses.replace(finding, message=message, details=details)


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
    """Whether it meets what a later backward op differentiates, unlike a loss for a log."""
    ops, start = graph.trace.columns.ops, cut.input_values[0].version
    later = np.flatnonzero((ops["forward"] >= 0) & (ops["step"] == cut.step))
    ends, reached = dict(zip(ops["forward"][later].tolist(), later.tolist(), strict=True)), {start}
    for op in map(graph.trace.__getitem__, range(cut.index + 1, later.max(initial=0))):
        if op.phase == "forward" and any(value.version in reached for value in op.input_values):
            met = (value.writer for value in op.input_values if value.version not in reached)
            if any(ends.get(at, 0) > op.index for at in (op.index, *met)):
                return True
            reached.update(value.version for value in op.output_values)
    return False


def _written_backward(side: Side, op: Op) -> Iterator[Origin]:
    """The finding has the line of the forward op."""
    calls = [frame.function for frame in op.stack if frame.file == "torch/autograd/function.py"]
    own = next((frame for frame in reversed(op.stack) if frame.role != "library"), None)
    if op.phase == "backward" and own and any(name.startswith("apply") for name in calls):
        place = dataclasses.replace(Place.of(op, side), source=own, user_source=None)
        yield Origin("backward", place, f"It runs at {own}, in a backward that is written by hand.")


def _scalars_of(graph: Graph) -> set[float]:
    ops = graph.first_of_each_form()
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
    links: Links, side: Side, reader: Op, value: Value, suspects: list[Value]
) -> Iterator[Origin]:
    """The last line to shape it, and the user's own before a library's."""
    graph = links.graphs[side]
    made = _bookkeeping(graph, value, {}).steps
    own = [(op, each) for op, each in made if _is_its_own(links, side, each, value in suspects)]
    whole = [(op, each) for op, each in made if suspects == [value] and not is_inexact(each.dtype)]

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


class _Making(NamedTuple):
    """The steps that make a position, a mask or a table. A pure one needs no data."""

    steps: list[tuple[Op, Value]]
    is_pure: bool


_RESPELLING = ("aten.bitwise_not", "aten.logical_not", "aten.rsub", "aten.lift_fresh_copy")


def _bookkeeping(graph: Graph, value: Value, seen: dict[Value, _Making]) -> _Making:
    """Data that is moved about is set apart by its indices. Arithmetic on it ends the search."""
    if value in seen or len(seen) > _FURTHEST:
        return seen.get(value, _Making([], False))
    seen[value] = _Making([], False)
    if not (parts := graph.writing_parts(value)):
        seen[value] = _from_outside(graph, value)
        return seen[value]
    op, made = parts[0].op, parts[0].output_values[0]
    found = [_bookkeeping(graph, v, seen) for part in parts for v in part.dependencies]
    is_drawn = op.rng is not None and is_inexact(made.dtype)
    is_pure = all(each.is_pure for each in found) and not is_drawn
    is_step = traits.role(op) == "compute" and op.name not in _RESPELLING
    is_test = made.dtype == torch.bool and any(map(is_plain, parts[0].inputs))
    steps = [(op, made)] * (is_step and (is_pure or is_test))
    if is_pure or _is_moving(op) or _adds_a_mask(op) or made.dtype == torch.bool:
        steps += dict.fromkeys(step for each in found for step in each.steps)
    seen[value] = _Making(steps, is_pure)
    return seen[value]


def _is_moving(op: Op) -> bool:
    return only_moves(op) or traits.functional_name(op.name) in tables.SCATTERS


def _adds_a_mask(op: Op) -> bool:
    terms = op.input_values if traits.functional_name(op.name) == "aten.add" else []
    sizes = (value.peek().abs() for value in terms if is_plain(value))
    return any(((each == 0) | (each >= MASKED)).all() for each in sizes)


def _from_outside(graph: Graph, value: Value) -> _Making:
    base, views = graph.route(value)
    literals = graph.trace.named("aten.lift_fresh")  # as from `torch.tensor`
    if op := next((op for op in literals if op.input_values[0].storage == base.storage), None):
        return _Making([(op, base)], True)
    if is_inexact(base.dtype):
        return _Making([], len(base.shape) < 2)
    cuts = [(op, op.output_values[at]) for op, at in views]
    return _Making([(op, cut) for op, cut in cuts if cut.numel < base.numel], True)


def _is_its_own(links: Links, side: Side, value: Value, is_suspect: bool) -> bool:
    """Constants such as zeros say nothing, however many of them there are."""
    if value.skipped or not value.numel or (value.numel > 1 and len(value.peek().unique()) == 1):
        return False
    if value.numel == 1 and is_inexact(value.dtype) and not abs(value.peek().item()) < MASKED:
        return False
    theirs = (v for op in links.graphs[other(side)].trace for v in op.output_values)
    alike = (v for v in theirs if v.dtype == value.dtype and not v.skipped)
    own = value.peek().flatten()
    # A slice of the other side's positions is what a chunk or a decoding step rightly has.
    is_counting = value.dtype != torch.bool and not is_inexact(value.dtype)
    if is_counting and not is_suspect and (own.diff() == 1).all():
        return not any(v.numel >= len(own) and torch.isin(own, v.peek()).all() for v in alike)
    return not any(v.numel == len(own) and v.peek().flatten().equal(own) for v in alike)


def _text(value: Value) -> str:
    items = value.peek().flatten().tolist()
    return ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in items)


def _rearranged(links: Links, side: Side, value: Value) -> Iterator[Origin]:
    graph = links.graphs[side]
    maker = graph.writer(graph.route(value).base)
    is_moving = maker and (_is_moving(maker) or (traits.is_exact(maker) and maker.written))
    if maker and is_moving and not links.linked[side][maker.index]:
        sentence = f"If it is as meant, {maker.name} at {_where(maker)} has misplaced its operand."
        yield Origin("layout", Place.of(maker, side), sentence)


def _overwritten(links: Links, side: Side, operands: list[Value]) -> Iterator[Origin]:
    for writer in filter(None, map(links.graphs[side].writer, operands)):
        pair = links.pair(side, writer.index) if links.linked[side][writer.index] else None
        if writer.written and not (pair and all(each.written for each in pair.ops)):
            sentence = f"{writer.name} at {_where(writer)} has changed an operand in place."
            yield Origin("operand", Place.of(writer, side), sentence)


def _unmoved(graph: Graph, value: Value) -> Value:
    """As it was before any mask or copy."""
    while (op := graph.writer(value)) and only_moves(op):
        inputs = [each for each in traits.read_inputs(op).values() if is_plain(each) and each.shape]
        if len(inputs) != 1:
            break
        value = inputs[0]
    return value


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
    views = (view for value in operands for view, _ in graph.route(value).views)
    for view in sorted(views, key=only_reshapes):
        lines = graph.trace.columns.ops["site"] == graph.trace.columns.ops["site"][view.index]
        if not (graph.have_role("compute")[lines].any() or links.graphs[other(side)].runs(view)):
            sentence = f"It sees an operand through the {view.name} at {_where(view)}."
            yield Origin("layout", Place.of(view, side), sentence)
