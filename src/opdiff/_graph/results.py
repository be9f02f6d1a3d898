"""What leaves a run: outputs, gradients, updated weights, and values that no later op reads."""

import bisect
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from opdiff._graph.graph import Graph, caller
from opdiff._graph.parts import parts_of
from opdiff._graph.scaling import loss_scales, skipped_steps
from opdiff._graph.versions import Versions
from opdiff._ops import traits
from opdiff._ops.choices import CHOICES
from opdiff._ops.numbers import as_comparable, is_inexact, unit
from opdiff._trace import Op, Trace, Value, Version
from opdiff._trace import Result as Named
from opdiff._trace.model import GRADIENT_OF, NAMED
from opdiff._trace.schema import BESIDE_NAMES, NONE, PHASES

Kind = Literal["output", "gradient", "weight", "tensor", "state"]
_FORWARD = PHASES.index("forward")
_LONGEST_SUMMARY = 4  # ops, as in `y.float().abs().max()`
NO_NUMBERS = "tensor without data"


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """A "tensor" has no name. "state" is what a module, a library or an optimizer keeps or drops.

    Attributes:
        root: the class of the outermost module that gave it.
        call: what the outputs of one call of that module have in common. For one that the user
            named, how often that name was given before.
        is_end: whether nothing is computed from it.
        is_read: whether Python was handed its number, or autograd to differentiate it.
        is_last_view: whether it is a view, and all that is left of a tensor that no op read.
        start: the first value of a weight, or of the tensor that a gradient belongs to.
        scale: `GradScaler`'s factor on a gradient.
        earlier: the gradient that this one was made from in place, as by clipping.
    """

    name: str
    kind: Kind
    step: int
    value: Value
    root: str = ""
    is_end: bool = True
    call: int | None = None
    is_named: bool = False
    is_read: bool = False
    is_last_view: bool = False
    start: Value | None = None
    scale: float = 1.0
    earlier: "Result | None" = None

    @property
    def parameter(self) -> str | None:
        """What this is the gradient of, if autograd accumulated it into a leaf."""
        is_gradient = self.name.startswith(GRADIENT_OF) and not self.is_named
        return self.name.removeprefix(GRADIENT_OF) if is_gradient else None


def are_named(*traces: Trace) -> bool:
    """Names count only where every side gives some."""
    return all(any(result.root == NAMED for result in trace.results) for trace in traces)


def results_of(graph: Graph, *, by_name: bool = False) -> list[Result]:
    """In the order in which they were made, or `by_name` in that in which they were named."""
    history = _History(graph)
    if not by_name:
        return _leaving(graph, history)
    beside = graph.environment.get(BESIDE_NAMES)
    found = _leaving(graph, history) if beside == "all" else _from_modules(graph, history)
    others = (r for r in found if beside == "all" or (beside == "gradients" and r.parameter))
    return [*_from_the_user(graph, history), *others]


def _leaving(graph: Graph, history: "_History") -> list[Result]:
    found = {result.value.serial: result for result in _from_modules(graph, history)}
    named = {result.value.version for result in found.values() if result.kind == "gradient"}
    for result in _unnamed(graph, history):
        known = found.get(result.value.serial)
        if result.value.version not in named and (known is None or known.kind == "state"):
            is_read = result.is_read or bool(known and known.is_read)
            found[result.value.serial] = dataclasses.replace(result, is_read=is_read)
    kept = (r for r in found.values() if r.value.numel and r.value.skipped != NO_NUMBERS)
    kept = (r for r in kept if graph.route(r.value).base.state == "initialised")
    return sorted(kept, key=lambda result: (result.value.version[1], result.value.serial))


class _History:
    """The values of each storage, and which of them no op was given."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._trace = trace = graph.trace
        columns = trace.columns
        self._order = columns.values["storage"].argsort(kind="stable")
        self._storages = columns.values["storage"][self._order]
        is_given = np.zeros(len(columns.values), bool)
        is_view, lone = graph.have_role("view"), np.full(len(trace), NONE)
        views = np.flatnonzero(is_view & (columns.ops["outputs"] == 1))
        for owners, _, serials in columns.outputs(views):
            lone[views[owners]] = serials
        for owners, _, serials in columns.inputs():
            is_given[serials[lone[owners] != serials]] = True  # `detach` returns its input
        is_outside = (columns.ops["phase"] == _FORWARD) & (columns.ops["root"] == 0)
        loose = lone[is_outside & (lone != NONE)]
        loose = loose[~is_given[loose] & (columns.values["writer"][loose] != NONE)]
        values = (trace.value(serial) for serial in np.unique(loose).tolist())
        self.last_views = [
            value for value in values if value.producer != value.writer and self.is_last(value)
        ]

    def of(self, storage: int) -> Iterator[Value]:
        start, stop = self._storages.searchsorted([storage, storage + 1])
        return map(self._trace.value, self._order[start:stop].tolist())

    def versions(self, value: Value) -> list[Value]:
        """The same elements after each write to them."""
        alike = (v for v in self.of(value.storage) if v.layout == value.layout)
        return list({v.writer: v for v in alike if v.offset == value.offset}.values())

    def is_last(self, value: Value) -> bool:
        start, stop = self._storages.searchsorted([value.storage, value.storage + 1])
        return bool(
            self._trace.columns.values["writer"][self._order[start:stop]].max() == value.writer
        )

    def whole(self, value: Value) -> Value:
        """The tensor that a slice was written into, where all of it is known."""
        if value.fills_storage or value.skipped:
            return value
        base = next(self.of(value.storage))
        is_known = value.numel and base.fills_storage and base.dtype == value.dtype
        if not is_known or (base.state != "initialised" and not self._is_filled(value)):
            return value
        return dataclasses.replace(value, layout=base.layout, offset=base.offset, producer=None)

    def _is_filled(self, last: Value) -> bool:
        written = {(v.offset, v.shape): v.numel for v in self.of(last.storage) if _is_written(v)}
        return sum(written.values()) * last.dtype.itemsize == last.storage_bytes

    def parameter(self, gradient: Named) -> Value | None:
        if gradient.leaf_storage is not None:
            # One that was made inside the recording begins as `empty`, and is then initialised.
            values = self.of(gradient.leaf_storage)
            return next(filter(self._graph.is_consumed, values), None)
        found = self._labelled.get((gradient.parameter, gradient.value.shape), {})
        return next(iter(found.values())) if len(found) == 1 else None

    @functools.cached_property
    def _labelled(self) -> dict[Hashable, dict[int, Value]]:
        values = self._trace.columns.values
        serials = np.flatnonzero(values["label"])
        firsts = serials[np.unique(values["storage"][serials], return_index=True)[1]]
        found: defaultdict[Hashable, dict[int, Value]] = defaultdict(dict)
        for value in map(self._trace.value, firsts.tolist()):
            found[value.label, value.shape][value.storage] = value
        return found


def _is_written(value: Value) -> bool:
    return value.state == "initialised" and value.producer == value.writer


def _from_the_user(graph: Graph, history: _History) -> Iterator[Result]:
    trace, scales, counts = graph.trace, loss_scales(graph.trace), Counter[str]()
    for named in (each for each in trace.results if each.root == NAMED):
        value, step = _before_python(graph, named), trace.step_before(named.after)
        result = Result(named.name, "output", step, value, call=counts[named.name], is_named=True)
        counts[named.name] += 1
        base = graph.route(value).base
        if op := graph.writer(base):
            if op.phase == "backward":
                result = dataclasses.replace(
                    result, kind="gradient", scale=scales.get(op.step) or 1
                )
            elif op.phase == "optimizer" and is_inexact(value.dtype) and value.shape:
                start = _before_updates(graph, history, base) if base.shape == value.shape else None
                result = dataclasses.replace(result, kind="weight", start=start)
        yield result


def _before_python(graph: Graph, named: Named) -> Value:
    """A number that Python read out of a tensor stands for that tensor."""
    value = named.value
    if value.writer is not None or value.shape or value.skipped or value.label:
        return value
    number = value.peek().item()
    reads = np.flatnonzero(graph.have_role("read")[: named.after])[::-1].tolist()
    ops = map(graph.trace.__getitem__, reads if isinstance(number, float) else ())
    found = (v for op in ops if op.returned == number for v in op.input_values if not v.shape)
    return next(found, value)


def _from_modules(graph: Graph, history: _History) -> Iterator[Result]:
    trace = graph.trace
    viewed = {value.version for value in history.last_views}
    scales, skips = loss_scales(trace), skipped_steps(trace)
    versions = functools.cache(lambda serial: history.versions(trace.value(serial)))
    firsts: dict[Hashable, int] = {}
    for named in (each for each in trace.results if each.root != NAMED):
        value, step = named.value, trace.step_before(named.after)
        if not named.parameter:
            is_end = not graph.is_consumed(value) and value.version not in viewed
            yield Result(named.name, "output", step, value, named.root, is_end, named.after)
            continue
        if is_filled_in(graph, value) and not _is_updated(graph, history.parameter(named), step):
            continue
        first = firsts.setdefault((value.storage, value.layout, value.offset), value.serial)
        summed, last = _finished(graph, value, versions(first), step)
        facts: dict[str, Any] = {"start": history.parameter(named), "is_end": step not in skips}
        gradient = Result(
            named.name, "gradient", step, summed, scale=scales.get(step) or 1, **facts
        )
        yield gradient
        if last is not summed and step not in scales:
            facts["is_end"] = not graph.is_consumed(last)
            yield Result(named.name, "gradient", step, last, earlier=gradient, **facts)


def is_filled_in(graph: Graph, gradient: Value) -> bool:
    """A compiled backward pass gives zeros where its eager twin gives no gradient."""
    op = graph.trace[gradient.writer or 0]
    pairs = zip(op.input_values, op.output_values, strict=False) if op.kind == "compiled" else ()
    return any(twin.writer is None and got.storage == gradient.storage for twin, got in pairs)


def _is_updated(graph: Graph, parameter: Value | None, step: int) -> bool:
    """Whether the optimizer then changes the parameter, as weight decay does."""
    return any(
        op.input_values[before].content_hash != op.output_values[after].content_hash
        for op in graph.trace.select("step", step)
        for before, after in op.written.items()
        if parameter and op.input_values[before].storage == parameter.storage
    )


def _finished(graph: Graph, value: Value, versions: list[Value], step: int) -> tuple[Value, Value]:
    """A gradient once backward has added all to it, and once the program has adjusted it."""
    summed = last = value
    start = bisect.bisect_right(versions, value.version[1], key=lambda each: each.version[1])
    for later in itertools.islice(versions, start, None):
        op = graph.trace[later.writer or 0]
        if op.step != step or op.phase == "optimizer" or not traits.read_inputs(op):
            break
        last = later
        summed = later if op.phase == "backward" else summed
    return summed, last


def _unnamed(graph: Graph, history: _History) -> Iterator[Result]:
    trace, flow = graph.trace, graph.flow
    viewed = {value.version for value in history.last_views}
    is_live = ~(graph.have_role("view", "allocation") | flow.is_dead)
    hands_over = graph.have_role("read") | trace.columns.by_form(
        lambda form: _seeds_backward(trace[form]), bool
    )
    makes = is_live & ~hands_over
    read, lasts = flow.as_set(flow.marked(flow.reads.by(makes))), defaultdict(set)
    storages = flow.storages[flow.overwrites.by(makes)].tolist()
    writers = flow.overwrites.ops[makes[flow.overwrites.ops]].tolist()
    for storage, index in dict(zip(storages, writers, strict=True)).items():
        lasts[index].add(storage)
    is_end = hands_over | (flow.writes.tally(~flow.is_consumed, len(trace)) > 0)
    is_end[list(lasts)] = True
    for index in np.flatnonzero(is_live & is_end)[::-1].tolist():
        if hands_over[index]:
            yield from _handed_over(graph, trace[index])
        else:
            yield from _made_by(graph, history, trace[index], lasts[index], read, viewed)
    named = (
        {result.value.version for result in trace.results if result.root != NAMED}
        if viewed
        else set()
    )
    for value in history.last_views:
        op = trace[value.producer or 0]
        if not graph.is_dead(value.writer or 0):
            is_last = not (graph.is_consumed(value) or value.version in named)
            yield Result(_name(op, value), _kind(op), op.step, value, is_last_view=is_last)


def _seeds_backward(op: Op) -> bool:
    return op.name == "aten.ones_like" and caller(op) == "torch/autograd/__init__.py"


def _handed_over(graph: Graph, op: Op) -> Iterator[Result]:
    """A number that Python reads, or a loss that is differentiated."""
    for value in op.input_values[:1]:
        if (maker := graph.writer(value)) and traits.is_loss_scaling(maker) and maker.input_values:
            maker = graph.writer(value := maker.input_values[0])
        if maker and value.numel == 1 and not traits.is_grad_scalers(maker):
            kind = "tensor" if op.output_values else _kind(op)
            kind = kind if is_inexact(value.dtype) else "state"
            if kind == "tensor" and _cancels(maker, value):  # and so says nothing of its terms
                maker = graph.maker(value := maker.input_values[0])
            yield Result(_name(maker, value), kind, maker.step, value, is_read=value.numel == 1)
            yield from () if op.output_values else _summed_up(graph, maker)


def _cancels(op: Op, total: Value) -> bool:
    """As the mean of what a layer norm gives does."""
    if op.name not in ("aten.sum", "aten.mean") or total.skipped or op.input_values[0].skipped:
        return False
    terms = as_comparable(op.input_values[0].peek())
    terms = terms if is_inexact(terms.dtype) else terms.double()
    noise = unit(total.dtype) * float(torch.linalg.vector_norm(terms))
    return (
        abs(as_comparable(total.peek()).item()) * (terms.numel() if op.name == "aten.mean" else 1)
        < 4 * noise
    )


def _summed_up(graph: Graph, op: Op) -> Iterator[Result]:
    """A tensor that one side logs a summary of may be what the other side ends with."""
    for _ in range(_LONGEST_SUMMARY):
        inputs = list(traits.read_inputs(op).values())
        if len(inputs) != 1 or inputs[0].writer is None:
            return
        op = graph.maker(inputs[0])
        yield Result(_name(op, inputs[0]), "state", op.step, inputs[0], is_end=False)


def _made_by(
    graph: Graph, history: _History, op: Op, lasts: set[int], read: Versions, viewed: set[Version]
) -> Iterator[Result]:
    if traits.is_grad_scalers(op) or (op.parent is not None and op.kind != "compiled"):
        return  # the eager twin of a compiled graph is no part of the program
    for part in parts_of(op):
        is_dropped = not any(graph.is_consumed(value) for value in part.output_values)
        for place, value in enumerate(part.output_values):
            is_last, is_end = value.storage in lasts, not graph.is_consumed(value)
            if op.kind == "compiled":  # in eager, an op of the graph would have read it
                is_end &= not any(map(graph.is_consumed, traits.sources_of(op, value)))
            # Beside its first output, a forward op returns what backward needs.
            is_own = op.phase == "backward" or is_last
            is_own |= is_dropped and (not place or op.name in CHOICES)
            kind = _kind(op)
            if kind == "gradient" and not _comes_from_backward(graph, value):
                kind = "state"  # a cast that a checkpoint repeats
            is_update = op.phase == "optimizer" and bool(traits.read_inputs(op))  # not `zero_grad`
            if is_last and (value.label or (is_update and is_end and value.shape)):
                start, value = _before_updates(graph, history, value), history.whole(value)
                kind = "weight" if is_inexact(value.dtype) and value.shape else "state"
                yield Result(_name(op, value), kind, op.step, value, op.root, start=start)
            elif is_end and is_own and (value.fills_storage or history.is_last(value)):
                if value.version not in viewed:  # or the view is what the program went on with
                    kind = "state" if value.version in read else kind
                    yield Result(_name(op, value), kind, op.step, history.whole(value))
            elif is_last and op.phase == "optimizer":
                yield Result(_name(op, value), "state", op.step, value)


def _comes_from_backward(graph: Graph, value: Value) -> bool:
    op = graph.writer(graph.route(value).base)
    return op is not None and op.phase == "backward"


def _before_updates(graph: Graph, history: _History, weight: Value) -> Value | None:
    versions = history.versions(weight)
    for before, after in itertools.pairwise(versions):
        op = graph.trace[after.writer or 0]
        if any(value.version == before.version for value in traits.read_inputs(op).values()):
            return before
    return None


def _kind(op: Op) -> Kind:
    are_whole = not any(is_inexact(value.dtype) for value in op.output_values)
    if op.phase == "backward" and not are_whole:
        return "gradient"
    is_bookkeeping = in_a_package(op) and are_whole
    return "state" if op.phase != "forward" or op.root or is_bookkeeping else "tensor"


def in_a_package(op: Op) -> bool:
    return op.source is not None and op.source.role != "user"


def _name(op: Op, value: Value) -> str:
    return value.label or f"result of {op.name}" + (f" at {op.source}" if op.source else "")
