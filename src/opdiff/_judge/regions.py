"""Where the sides ran different ops, tests whether they still computed the same function.

Both sides' ops are rerun in float64 from the same entering values: the reference's.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from opdiff._align import Rows
from opdiff._findings import SIDES, Side
from opdiff._judge.dataflow import Dataflow, TooManyOps
from opdiff._judge.metrics import differences, norm
from opdiff._judge.pairs import ValuePair, coarsest_unit
from opdiff._judge.replay import Part
from opdiff._judge.rerun import Rerun
from opdiff._ops import traits
from opdiff._ops.numbers import unit
from opdiff._trace import Op, Value
from opdiff._trace.schema import NONE

_LARGEST_REGION = 600
_STEPS_BACK = 3  # optimizer state reaches back to the first step


class Route(NamedTuple):
    """How an input came about: a base that some op wrote or that came from outside, then views."""

    base: Value
    views: tuple[Op, ...]

    @property
    def spelling(self) -> Hashable:
        return tuple((op.name, repr(traits.scalar_arguments(op))) for op in self.views)


class Anchors:
    """The pairs of ops that are known to stand for the same thing."""

    def __init__(self, flows: dict[Side, Dataflow]) -> None:
        self.flows = flows
        self._ops = {side: np.zeros(len(flow.trace), bool) for side, flow in flows.items()}
        # For each of the candidate's values, the reference's.
        self._twins = np.full(len(flows["candidate"].trace.columns.values), NONE, np.int32)
        self._twins_of = functools.lru_cache(256)(self._twins_written_by)

    def add(self, reference: Op, candidate: Op, outputs: list[ValuePair]) -> None:
        self._ops["reference"][reference.index] = self._ops["candidate"][candidate.index] = True
        for left, right in outputs:
            self._twins[right.serial] = left.serial

    def add_rows(self, rows: Rows) -> None:
        """Pairs whose outputs correspond one to one."""
        self._ops["reference"][rows.reference] = self._ops["candidate"][rows.candidate] = True
        left, right = (self.flows[side].trace.columns for side in SIDES)
        for a, b in zip(left.outputs(rows.reference), right.outputs(rows.candidate), strict=True):
            self._twins[b.serials] = a.serials

    def holds(self, side: Side, op: Op) -> bool:
        return bool(self._ops[side][op.index])

    def twins(self, candidate: Value) -> list[ValuePair]:
        """The anchored outputs in the same version of the same storage."""
        if candidate.writer is None or not self._ops["candidate"][candidate.writer]:
            return []
        return self._twins_of(candidate.writer).get(candidate.storage, [])

    def _twins_written_by(self, index: int) -> dict[int, list[ValuePair]]:
        reference, candidate = (self.flows[side].trace for side in SIDES)
        by_storage: dict[int, list[ValuePair]] = {}
        for value in candidate[index].output_values:
            if value.writer == index and (twin := int(self._twins[value.serial])) != NONE:
                by_storage.setdefault(value.storage, []).append((reference.value(twin), value))
        return by_storage

    def route(self, side: Side, value: Value) -> Route:
        """Casts and copies are looked through, and left out."""
        trace, views = self.flows[side].trace, []
        while value.producer is not None and not self._ops[side][value.producer]:
            op = trace[value.producer]
            role, sources = traits.role(op), traits.sources_of(op, value)
            if role not in ("view", "move") or len(sources) != 1:
                break
            if role == "view" or sources[0].shape != value.shape:
                views.append(op)
                if len(op.output_values) > 1:  # which piece of a split matters too
                    return Route(value, tuple(views[:-1]))
            value = sources[0]
        return Route(value, tuple(views))

    def is_plain(self, reference: Value, candidate: Value) -> bool:
        """Whether both are the same view of one anchored output."""
        if reference.shape != candidate.shape:
            return False
        left, right = self.route("reference", reference), self.route("candidate", candidate)
        if left.spelling != right.spelling:
            return False
        return any(
            a.version == left.base.version and _same_place(left.base, a, right.base, b)
            for a, b in self.twins(right.base)
        )

    def outside_data(self, reference: Value, candidate: Value) -> ValuePair | None:
        """The tensors from outside the recording that both are the same view of, if they are."""
        left, right = self.route("reference", reference), self.route("candidate", candidate)
        from_outside = left.base.writer is None and right.base.writer is None
        if (
            not from_outside
            or left.spelling != right.spelling
            or left.base.shape != right.base.shape
        ):
            return None
        only_a_slice = left.base.numel > 4 * reference.numel and reference.shape == candidate.shape
        return (reference, candidate) if only_a_slice else (left.base, right.base)


def _same_place(left: Value, left_output: Value, right: Value, right_output: Value) -> bool:
    if (left.serial, right.serial) == (left_output.serial, right_output.serial):
        return True
    return all(
        (a.shape, a.strides, a.offset) == (b.shape, b.strides, b.offset)
        for a, b in ((left, right), (left_output, right_output))
    )


@dataclass(slots=True)
class Region:
    """The ops that lead from anchors to a pair of exits, and what the rerun found.

    `apart` is the relative distance of the exits in float64; `agrees` is None where it cannot be
    told, because an op cannot be replayed or the region is too long.
    """

    parts: dict[Side, list[Part]] = field(default_factory=lambda: {side: [] for side in SIDES})
    agrees: bool | None = None
    apart: float = math.inf
    is_too_long: bool = False
    as_recorded: list[tuple[Side, Op]] = field(default_factory=list)

    def ops(self, side: Side) -> list[Op]:
        return list({part.op.index: part.op for part in self.parts[side]}.values())


def collect(anchors: Anchors, exits: Sequence[ValuePair]) -> Region:
    region = Region()
    for side, values in zip(SIDES, zip(*exits, strict=True), strict=True):
        flow = anchors.flows[side]
        step = max((op.step for op in map(flow.writer, values) if op), default=0)

        def enters(part: Part, side: Side = side, step: int = step) -> bool:
            if anchors.holds(side, part.op):
                return False
            if part.op.step < step - _STEPS_BACK:
                raise TooManyOps
            return True

        try:
            region.parts[side] = flow.ancestors(values, enters, _LARGEST_REGION)
        except TooManyOps:
            region.is_too_long = True
    return region


class StandIn(NamedTuple):
    """What both sides are rerun from, in place of a pair of entering values."""

    values: ValuePair
    tensor: Tensor


def examine(
    anchors: Anchors, exits: Sequence[ValuePair], stand_ins: Sequence[StandIn] = ()
) -> Region:
    region = collect(anchors, exits)
    if any(a.numel != b.numel for a, b in exits):
        region.agrees = False
    if region.is_too_long or region.agrees is not None:
        return region
    reference_exits, candidate_exits = zip(*exits, strict=True)
    reference = Rerun(unscaled=True)
    for (value, _), tensor in stand_ins:
        reference.substitute(value, tensor)
    starts = [(b, a.peek()) for a, b in entering(anchors, region, candidate_exits)]
    starts += [(b, tensor) for (_, b), tensor in stand_ins]
    left = reference.run(region.parts["reference"], reference_exits)
    candidate = _rerun_from(starts, noise=0.0)
    right = candidate.run(region.parts["candidate"], candidate_exits)
    region.as_recorded = [("reference", op) for op in reference.as_recorded]
    region.as_recorded += [("candidate", op) for op in candidate.as_recorded]
    rounding = max(
        coarsest_unit(*region.ops("reference"), *region.ops("candidate")),
        *(unit(value.dtype) for values in exits for value in values),
        1e-13,
    )
    suspects = []
    region.apart = 0.0
    for place, ((a, b), x, y) in enumerate(zip(exits, left, right, strict=True)):
        *sizes, apart = map(norm, differences(x, y.reshape(x.shape)))
        observed = norm(differences(a.peek(), b.peek().reshape(a.shape))[2])
        # A result that is zero in exact arithmetic holds only noise, far below what was recorded.
        is_zero = max(sizes) < 1e-4 * observed < math.inf
        relative = (
            0.0 if is_zero or not apart else apart / max(sizes) if apart < math.inf else apart
        )
        region.apart = max(region.apart, relative)
        if relative > 4 * rounding and apart >= 0.3 * observed:
            suspects.append((place, apart))
    if suspects:  # constants that were rounded before the recording may be amplified
        noisy = _rerun_from(starts, noise=2 * rounding)
        probes = noisy.run(region.parts["candidate"], candidate_exits)
        noise = [norm(differences(y, probe)[2]) for y, probe in zip(right, probes, strict=True)]
        suspects = [
            (p, apart) for p, apart in suspects if apart == math.inf or apart > 4 * noise[p]
        ]
    region.agrees = True if not suspects else None if region.as_recorded else False
    return region


def entering(anchors: Anchors, region: Region, exits: Sequence[Value]) -> list[ValuePair]:
    """The anchored values that the candidate's side starts from. `exits` are the candidate's."""
    read = [value for part in region.parts["candidate"] for value in part.dependencies]
    distinct = {value.version: value for value in (*read, *exits)}.values()
    return [values for value in distinct for values in anchors.twins(value)]


def _rerun_from(starts: list[tuple[Value, Tensor]], noise: float) -> Rerun:
    rerun = Rerun(noise=noise, unscaled=True)
    for value, tensor in starts:
        rerun.substitute(value, tensor)
    return rerun
