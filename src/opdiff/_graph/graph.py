"""Which op of one trace feeds which."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from opdiff._findings import Side
from opdiff._graph.edges import Flow
from opdiff._graph.parts import Part, parts_of
from opdiff._graph.versions import Versions
from opdiff._ops import tables, traits
from opdiff._ops.numbers import as_bits, is_inexact
from opdiff._trace import Frame, Op, Trace, Value
from opdiff._trace.schema import NONE, Table

# What these files draw and then never use, such as weights that a checkpoint replaces, is harmless.
_DISPOSABLE = ("torch/nn/init.py", "torch/utils/data/dataloader.py")
UNINITIALISED = "uninitialised"


class Route(NamedTuple):
    """How a value came about: a base that an op computed or that came from outside, then views.

    Casts and copies are left out. Each view comes with which of its outputs was taken.
    """

    base: Value
    views: tuple[tuple[Op, int], ...]

    @property
    def spelling(self) -> Hashable:
        return tuple((op.name, repr(traits.scalar_arguments(op)), at) for op, at in self.views)


def caller(op: Op) -> str:
    """The innermost file, past the one that applies a default device."""
    return next((f.file for f in reversed(op.stack) if f.file != "torch/utils/_device.py"), "")


def garbage_read_by(op: Op) -> list[Value]:
    """A scatter leaves garbage where it was, and the recorder knows which elements those are.

    Nothing says that a custom op or a kernel reads the unwritten part of a tensor, such as a cache.
    """
    if traits.is_foreign(op):
        return [value for value in traits.read_inputs(op).values() if value.state == UNINITIALISED]
    fills = op.written and traits.functional_name(op.name) in tables.SCATTERS
    return [
        value
        for (name, _), value in traits.read_inputs(op).items()
        if value.state != "initialised" and not (fills and name == "self")
    ]


def _copies(trace: Trace) -> dict[int, Value]:
    """Outside data that has an earlier value's bytes, as after `torch.save` and `torch.load`."""
    values = trace.columns.values
    is_outside = values["writer"] == NONE
    is_twice = np.isin(values["buffer"], values["buffer"][is_outside]) & (values["buffer"] != NONE)
    if is_outside[is_twice].all():
        return {}
    latest: dict[int, int] = {}
    found: dict[int, Value | None] = {}
    for serial in np.flatnonzero(is_twice).tolist():
        buffer, storage = int(values["buffer"][serial]), int(values["storage"][serial])
        if not is_outside[serial]:
            latest[buffer] = serial
        elif storage not in found:
            copy, original = trace.value(serial), trace.value(latest.get(buffer, serial))
            found[storage] = original if _is_a_copy(copy, original) else None
    return {storage: original for storage, original in found.items() if original}


def _is_a_copy(copy: Value, original: Value) -> bool:
    """Constants, masks and lone numbers are often equal by chance."""
    if original.writer is None or copy.label or copy.skipped or copy.dtype != original.dtype:
        return False
    return is_inexact(copy.dtype) and len(as_bits(copy.read_memory()[:4096].real).unique()) > 2


class Graph:
    def __init__(self, side: Side, trace: Trace) -> None:
        self.side, self.trace = side, trace
        if copies := _copies(trace):
            trace.rejoin(copies)
        self.environment, self.has_gaps = trace.environment, trace.is_imported

    def parts(self, index: int) -> list[Part]:
        return parts_of(self.trace[index])

    def writer(self, value: Value) -> Op | None:
        return None if value.writer is None else self.trace[value.writer]

    def maker(self, value: Value) -> Op:
        """The op that returned it, or else wrote it. For outside data, the run's last."""
        return self.trace[next((at for at in (value.producer, value.writer) if at is not None), -1)]

    def writing_parts(self, value: Value) -> list[Part]:
        """More than one only where a list op writes several views of one storage."""
        if value.writer is None or traits.role(self.trace[value.writer]) == "allocation":
            return []
        parts = self.parts(value.writer)
        return [p for p in parts if any(out.version == value.version for out in p.output_values)]

    def is_scratch(self, value: Value) -> bool:
        """Whether the value is a workspace, or memory that nothing has written."""
        return value.writer is not None and not self.writing_parts(value)

    def upstream(
        self,
        values: Iterable[Value],
        enters: Callable[[Value], object] = lambda _: True,
        most: float = math.inf,
    ) -> list[int]:
        """The ops that the values come from, in order, going back only through `enters`.

        The search ends once it has found more than `most`.
        """
        seen, found, pending = Versions(), set[int](), list(values)
        while pending and len(found) <= most:
            value = pending.pop()
            if value.writer is None or value.version in seen:
                continue
            seen.update([value.version])
            for part in self.writing_parts(value) if enters(value) else ():
                found.add(value.writer)
                pending += part.dependencies
        return sorted(found)

    def route(self, value: Value) -> Route:
        views = []
        while value.producer is not None:
            op = self.trace[value.producer]
            role, sources = traits.role(op), traits.sources_of(op, value)
            if role not in ("view", "move") or len(sources) != 1:
                break
            if sources[0].serial >= value.serial or (op.written and not value.fills_storage):
                break
            if role == "view" or sources[0].shape != value.shape:
                places = (at for at, v in enumerate(op.output_values) if _lie_alike(v, value))
                views.append((op, next(places, 0)))
            value = sources[0]
        return Route(value, tuple(views))

    @functools.cached_property
    def flow(self) -> Flow:
        return Flow(self.trace, self.roles, lambda op: caller(op) in _DISPOSABLE)

    @functools.cached_property
    def _consumed(self) -> Versions:
        return self.flow.as_set(self.flow.is_consumed)

    def is_consumed(self, value: Value) -> bool:
        """Whether a later op computes with it, itself or through a copy."""
        return value.version in self._consumed

    def is_dead(self, index: int) -> bool:
        """Whether all that the op wrote is overwritten before it can matter."""
        return bool(self.flow.is_dead[index])

    @functools.cached_property
    def roles(self) -> Table:
        """Each op's, as a position in `traits.ROLES`."""
        trace = self.trace
        return trace.columns.by_form(lambda at: traits.ROLES.index(traits.role(trace[at])), np.int8)

    def first_of_each_form(self) -> Iterable[Op]:
        return map(self.trace.__getitem__, np.unique(self.trace.columns.forms).tolist())

    def have_role(self, *roles: traits.Role) -> Table:
        return np.isin(self.roles, [traits.ROLES.index(role) for role in roles])

    @functools.cached_property
    def last_reads(self) -> Table:
        """For each op, the last one that is given anything that it wrote."""
        last = np.arange(len(self.trace) + 1)  # outside data, at -1, has the spare place
        for owners, _, serials in self.trace.columns.inputs():
            np.maximum.at(last, self.trace.columns.values["writer"][serials], owners)
        return last

    @functools.cached_property
    def sources(self) -> frozenset[Frame]:
        """The lines that run ops."""
        firsts = np.unique(self.trace.columns.ops["site"], return_index=True)[1].tolist()
        return frozenset(filter(None, (self.trace[index].source for index in firsts)))

    def runs(self, op: Op) -> bool:
        """Whether it has the text of that op's line, which may be of another trace."""
        return bool(op.source and op.source.code in self._texts)

    @functools.cached_property
    def _texts(self) -> frozenset[str]:
        return frozenset(source.code for source in self.sources)

    @functools.cached_property
    def dtypes(self) -> frozenset[torch.dtype]:
        """The floating dtypes of its tensors."""
        firsts = np.unique(self.trace.columns.values["layout"], return_index=True)[1].tolist()
        every = {self.trace.value(serial).dtype for serial in firsts}
        return frozenset(each for each in every if each.is_floating_point and is_inexact(each))


def _lie_alike(left: Value, right: Value) -> bool:
    return (left.layout, left.offset) == (right.layout, right.offset)
