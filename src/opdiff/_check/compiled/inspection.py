"""Walks through a call's buffers and outputs to the first that is wrong.

A buffer that is right replaces its twin's value, so that each later one answers only for the ops
since. One that looks wrong may just be a step inside a decomposed op. It is a suspect until a later
value shows that the compiled code went on from it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from opdiff._check.compiled.distances import (
    QUICK,
    THOROUGH,
    Measured,
    apart,
    is_plainly_equal,
    measure,
    probe,
)
from opdiff._check.compiled.probes import Probe
from opdiff._evidence.likeness import distances
from opdiff._graph.calls import Pass, Sighting, region
from opdiff._graph.graph import UNINITIALISED, Graph, garbage_read_by
from opdiff._graph.parts import Part
from opdiff._graph.versions import Taint, inputs_of
from opdiff._ops import tables, traits
from opdiff._ops.graphs import is_users_narrowing
from opdiff._ops.numbers import is_inexact, is_precise
from opdiff._trace import Op, Value, Version

_RELATED = 0.3  # relative distance
_LONGEST_REGION = 300
_MOST_SUSPECTS = _MOST_WRONG_OUTPUTS = 4


class Fault(NamedTuple):
    """`measured` is None where not even the shape or dtype is right."""

    sighting: Sighting
    parts: list[Part]
    measured: Measured | None


def _family(name: str) -> str:
    name = traits.functional_name(name)
    return tables.EQUIVALENTS.get(name, name)


def _place(op: Op, value: Value) -> Hashable:
    return op.source, op.module, value.numel, is_inexact(value.dtype)


class Inspection:
    """Of one forward pass, and then of its backward passes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.twin: set[int] = set()
        self.known: dict[Version, Sighting] = {}
        self.skipped: list[str] = []
        self.other_draw: Op | None = None  # a random op that compiled code drew differently
        self._by_place: defaultdict[Hashable, list[Value]] = defaultdict(list)
        self._suspects: dict[Version, Measured] = {}
        self._garbage, self._drawn, self._cast = Taint(), Taint(), Taint()
        self._first_draw: Op | None = None

    def faults(self, call: Pass) -> Iterator[Fault]:
        """Each wrong value stands for its twin's from then on, so a later fault is another."""
        spoilt: set[int] = set()
        for fault in self._wrong_values(call):
            ops = {part.op.index for part in fault.parts}
            if not ops & spoilt:  # or it may have been computed again, in another kernel
                yield fault
            spoilt |= ops
            # Kernels disagree about NaNs, so nothing can be told of what comes after one.
            if fault.measured is None or fault.measured.errors[0].length == math.inf:
                return
            self._accept(fault.sighting)

    def _wrong_values(self, call: Pass) -> Iterator[Fault]:
        self.index(call)
        for buffer in call.buffers:
            sighting = self.identify(self.graph.trace[buffer])
            while sighting and (wrong := self._look_at(sighting, call)):
                yield self._output_inside(wrong, call) or self._earliest(wrong)
                self._accept(wrong.sighting)
        outputs = call.outputs
        for _ in range(_MOST_WRONG_OUTPUTS):
            if (fault := self._wrong_output(outputs)) is None:
                return
            yield fault
            outputs = [s for s in outputs if s != fault.sighting and self._is_comparable(s)]

    def index(self, call: Pass) -> None:
        self.twin.update(call.twin)
        self.skipped = []
        side = self.graph.side
        for op in (self.graph.trace[index] for index in call.twin):
            if (role := traits.role(op)) in ("view", "read"):
                continue
            if op.rng is not None and not call.end.arguments.get("same_stream"):
                self._first_draw = self._first_draw or op
                self._drawn.add_op(side, op)
            if role != "allocation" and garbage_read_by(op):
                self._garbage.add_op(side, op)
            # One kernel may honour a cast that another skips, so its result proves nothing.
            is_recast = role == "move" and self._cast.reaches(inputs_of((side, op)))
            if is_recast or is_users_narrowing(op):
                self._cast.add_op(side, op)
            for part in self.graph.parts(op.index):
                for taint in (self._garbage, self._drawn):
                    if taint.reaches((side, value) for value in part.dependencies):
                        taint.add(side, part.output_values)
                for value in part.output_values:
                    is_widened_cast = is_recast and is_precise(value.dtype)
                    if value.fills_storage and not (is_widened_cast or self.why_not_judged(value)):
                        self._by_place[_place(op, value)].append(value)

    def why_not_judged(self, twin: Value) -> str | None:
        inputs = [(self.graph.side, twin)]
        if twin.state != "initialised" or self._garbage.reaches(inputs):
            return UNINITIALISED
        return twin.skipped or ("random" if self._drawn.reaches(inputs) else None)

    def identify(self, buffer: Op) -> Sighting | None:
        """The twin's value that the buffer holds, or is meant to: one of its line and size."""
        seen = next(iter(buffer.output_values), None)
        if seen is None or seen.skipped:
            return None
        if not (rivals := self._by_place[_place(buffer, seen)]):
            return None
        nearness: list[float] = distances([seen], rivals)[0].tolist()
        ranked = zip(nearness, rivals, strict=True)
        sightings = [(distance, Sighting(twin, seen, buffer)) for distance, twin in ranked]
        fitting = [(d, s) for d, s in sightings if d < _RELATED or self.is_named_alike(s)]
        if not fitting:  # then it is a step towards the next value of its line
            return next((s for _, s in sightings if s.twin.version not in self.known), None)
        # Among equals, such as a value and its copy, one that is new and late accounts for more.
        ranks = {s: (d, s.twin.version in self.known) for d, s in reversed(fitting)}
        return min(ranks, key=ranks.__getitem__)

    def is_named_alike(self, sighting: Sighting) -> bool:
        writer = self.graph.writer(sighting.twin)
        named = str(sighting.record.arguments.get("op"))
        return writer is not None and _family(writer.name) == _family(named)

    def parts_behind(self, *twins: Value) -> list[Part]:
        return region(self.graph, twins, self.twin, self.known)

    def _measure(self, sightings: list[Sighting]) -> list[Measured]:
        """Past any buffer that stood for these same values, which may have been an earlier step."""
        twins = [sighting.twin for sighting in sightings]
        own = {twin.version for twin in twins}
        known = {version: found for version, found in self.known.items() if version not in own}
        return measure(sightings, region(self.graph, twins, self.twin, known), known)

    def _accept(self, sighting: Sighting) -> None:
        self.known[sighting.twin.version] = sighting
        self._suspects.pop(sighting.twin.version, None)

    def _look_at(self, sighting: Sighting, call: Pass) -> Measured | None:
        """Returns an earlier suspect, if this buffer shows it to be really wrong."""
        parts = self.parts_behind(sighting.twin)
        if is_plainly_equal(sighting.twin, sighting):
            for suspect in self._suspects_in(parts):
                del self._suspects[suspect.sighting.twin.version]
            self._accept(sighting)
            return None
        earlier = self.known.get(sighting.twin.version)
        if len(parts) > _LONGEST_REGION or (earlier and is_plainly_equal(earlier.seen, sighting)):
            return None
        (measured,) = self._measure([sighting])
        if wrong := self._confirmed_by(measured, call):
            return wrong
        if probe([measured], QUICK):
            rival = self._suspects.get(sighting.twin.version)
            if rival is None or measured.errors[0] < rival.errors[0]:
                self._suspects[sighting.twin.version] = measured
        else:
            self._accept(sighting)
        return None

    def _suspects_in(self, parts: list[Part]) -> list[Measured]:
        read = {value.version for part in parts for value in part.dependencies}
        return [suspect for version, suspect in self._suspects.items() if version in read]

    def _error_going_on_from(self, suspect: Measured | None, later: list[Sighting]) -> float:
        known = self.known | ({suspect.sighting.twin.version: suspect.sighting} if suspect else {})
        twins = [sighting.twin for sighting in later]
        found = Probe(known).values(region(self.graph, twins, self.twin, known), twins)
        errors = (apart(want, s.seen.peek()) for want, s in zip(found, later, strict=True))
        return max((error.length / (size.length or 1) for error, size in errors), default=0.0)

    def _confirmed_by(self, later: Measured, call: Pass) -> Measured | None:
        without = later.errors[0].length / (later.size.length or 1)
        for suspect in self._suspects_in(later.parts)[-_MOST_SUSPECTS:]:
            going_on = self._error_going_on_from(suspect, [later.sighting])
            is_confirmed = going_on < without / 2
            if is_confirmed and not probe([suspect], THOROUGH):
                self._accept(suspect.sighting)
                vars(later).update(vars(self._measure([later.sighting])[0]))
            elif is_confirmed and not self._is_undone_later(suspect, call):
                return suspect
            elif is_confirmed or going_on > 2 * without:
                del self._suspects[suspect.sighting.twin.version]
        return None

    def _is_undone_later(self, suspect: Measured, call: Pass) -> bool:
        """A compiler may move a scale past several ops. Then the outputs are better without it."""
        outputs = [s for s in call.outputs if self._is_comparable(s)]
        without = self._error_going_on_from(None, outputs)
        return without < math.inf and self._error_going_on_from(suspect, outputs) > 2 * without

    def _is_comparable(self, output: Sighting) -> bool:
        twin, seen, _ = output
        return twin.shape == seen.shape and not (seen.skipped or self.why_not_judged(twin))

    def _output_inside(self, wrong: Measured, call: Pass) -> Fault | None:
        """An input that the graph writes to is no buffer, yet the fault may first show in it."""
        fused = {part.op.index for part in wrong.parts} - {wrong.sighting.twin.writer}
        return self._wrong_output([s for s in call.outputs if s.twin.writer in fused])

    def _wrong_output(self, outputs: list[Sighting]) -> Fault | None:
        doubtful = []
        for output in outputs:
            twin, seen, _ = output
            if (twin.shape, twin.dtype) != (seen.shape, seen.dtype):
                return Fault(output, self.parts_behind(twin), None)
            if reason := seen.skipped or self.why_not_judged(twin):
                self.skipped.append(reason)
                if reason == "random" and not is_plainly_equal(twin, output):
                    self.other_draw = self._first_draw
            elif not self._is_as_known(output):
                doubtful.append(output)
        wrong = probe(self._measure(doubtful), THOROUGH)
        if not wrong:
            return None
        first = min(wrong, key=lambda measured: measured.sighting.twin.version[1])
        others = {each.twin.version for each in doubtful} - {first.sighting.twin.version}
        first.parts = region(self.graph, [first.sighting.twin], self.twin, {*first.known, *others})
        return self._earliest(first)

    def _is_as_known(self, output: Sighting) -> bool:
        buffer = self.known.get(output.twin.version)
        is_whole = buffer is not None and buffer.twin.serial == output.twin.serial
        wanted = [buffer.seen] if buffer and is_whole else []
        return any(is_plainly_equal(want, output) for want in (*wanted, output.twin))

    def _earliest(self, wrong: Measured) -> Fault:
        """Back to a buffer before it that was wrong too, although nothing could confirm that."""
        own = self._suspects.get(wrong.sighting.twin.version)
        if own and self.is_named_alike(own.sighting):
            wrong = own
        while earlier := [
            s for s in self._suspects_in(wrong.parts) if self.is_named_alike(s.sighting)
        ]:
            if not probe(earlier[:1], THOROUGH):
                del self._suspects[earlier[0].sighting.twin.version]
            elif earlier[0] is wrong:
                break
            else:
                wrong = earlier[0]
        return Fault(wrong.sighting, wrong.parts, wrong)
