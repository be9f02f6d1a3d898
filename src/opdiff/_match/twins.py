"""Two runs' twins side by side: which of their values are one quantity in exact arithmetic."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opdiff._check.replay import obstacle
from opdiff._check.twin import EXACT, Adjust, Twin
from opdiff._evidence.fingerprints import (
    ORDERED,
    SAMPLES,
    Fingerprint,
    block_prints,
    fingerprint,
    numbers_of,
    row_prints,
    samples_of,
    totals_apart,
)
from opdiff._evidence.metrics import relative
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._graph.results import Result
from opdiff._graph.versions import on_sides
from opdiff._match.leaves import share
from opdiff._match.links import Links, Mark
from opdiff._match.pairs import ValuePair
from opdiff._match.scalars import after_reads, has_float32_factor
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._thresholds import (
    BLUR,
    NEGLIGIBLE,
    SAME_CALL,
    SAME_CHANGE,
    SAME_NUMBER,
    SAME_PROGRAM,
    ZERO,
)
from opdiff._trace import Op, Value
from opdiff._trace.schema import NONE, Table

_BUCKETS = 1 << 20
_PROBES = 3  # one alone now and then misses what a value is sensitive to


class _Seen(NamedTuple):
    """Of a value's twin. `own` is the recorded value's distance from it, and so in each block."""

    print: Fingerprint
    rows: Table
    blocks: Table
    own: float
    own_in_blocks: Table
    blur: float


class Twins:
    """Runs both twins, and keeps fingerprints of the `wanted` values only.

    Attributes:
        obligations: the inputs of ops that cannot be replayed. Both twins go on from one side's
            recorded outputs, which is sound only if these agree.
        has_chosen: whether a twin picked another index than its run did.
    """

    def __init__(
        self,
        links: Links,
        wanted: Mapping[Side, Sequence[Result]],
        progress: Callable[[int], None],
        *,
        keeps_choices: bool = False,
    ) -> None:
        self._links, self._progress, self._keeps_choices = links, progress, keeps_choices
        self._wanted = wanted
        self._tolerance = SAME_PROGRAM if links.is_rewritten else SAME_CALL
        self._starts = links.leaves.starts()
        self.obligations = self._align_starts()
        self._probes: dict[int, dict[Value, float]] = {}
        self._seen: dict[Value, _Seen] = {}
        self._given: dict[tuple[int, ...], list[Fingerprint]] = {}
        self._samples = {
            side: np.full((len(graph.trace.columns.values), SAMPLES), math.nan)
            for side, graph in links.graphs.items()
        }
        results = [result for side in SIDES for result in wanted[side]]
        scales = {result.value: result.scale for result in results}
        self._due: defaultdict[tuple[Side, int | None], list[Value]] = defaultdict(list)
        asked = [(side, result.value) for side in SIDES for result in wanted[side]]
        for side, value in (*asked, *(v for values in self.obligations for v in on_sides(values))):
            self._due[side, value.writer].append(value)
        repeated = {result.name for result in results if result.is_named and result.call}
        pieces = {result.value for result in results if result.name in repeated}
        self._tensors: dict[Value, Tensor] = {}
        twins = self.fresh()
        for side, op in self._play(twins):
            for value in self._due.get((side, op.index if op else None), ()):
                self._seen[value] = _look(twins[side], value, scales.get(value, 1.0))
                if value in pieces:
                    self._tensors[value] = twins[side].read(value).clone()
            for value in _outputs(op) if op and not links.linked[side][op.index] else ():
                self._samples[side][value.serial] = samples_of(twins[side].read(value))
        self.has_chosen = any(twin.has_chosen for twin in twins.values())
        self.as_recorded = {side: twin.as_recorded for side, twin in twins.items()}
        self._gradients = {
            r.value for r in results if r.kind == "gradient" and r.value in self._seen
        }
        sizes = (self._seen[v].print.length / math.sqrt(v.numel) for v in self._gradients)
        self._usual_gradient = statistics.median_high(sizes) if self._gradients else 0.0

    def features(self, value: Value) -> Table | None:
        return self._seen[value].print.ordered if value in self._seen else None

    def tensor(self, value: Value) -> Tensor:
        """Only of a result whose name is given more than once."""
        return self._tensors.get(value, torch.empty(0))

    def rows(self, value: Value) -> Table:
        return self._seen[value].rows

    def agree(self, values: ValuePair) -> bool:
        a, b = (self._seen.get(value) for value in values)
        apart = a.print.apart(b.print) if a and b else math.inf
        if apart == math.inf:
            return False
        bounds = (self.allowed(values, probes) for probes in range(_PROBES + 1))
        return any(
            apart <= bound
            and self._agree_in_each_block(values, bound)
            and self._agree_in_their_change(values, bound)
            for bound in bounds
        )

    def _agree_in_their_change(self, values: ValuePair, bound: float) -> bool:
        """A small step, or a branch beside a residual, may be all wrong and hardly move the sum."""
        a, b = (self._seen[value].print for value in values)
        size = max(a.length, b.length)
        excess = a.apart(b) - max(bound - size * self._tolerance, 0)
        if excess <= size * SAME_CALL:
            return True
        if excess <= size * unit(torch.float32) and self._has_float32_factor:
            return True
        changes = (min(a.apart(given), b.apart(given)) for given in self._data(values[1].shape))
        change = min(changes, default=math.inf)
        # If one side gives its input back, as in normalising it again, that is no step.
        rounding = min(max(unit(value.dtype) for value in values), unit(torch.float32))
        return change <= size * max(2 * rounding, ZERO) or excess <= change * SAME_CHANGE

    @functools.cached_property
    def _has_float32_factor(self) -> bool:
        return has_float32_factor(self._links)

    def _data(self, shape: tuple[int, ...]) -> list[Fingerprint]:
        """Of the tensors of that shape that the twins start from."""
        if shape not in self._given:
            self._given[shape] = [
                fingerprint(numbers_of(twin.read(value)))
                for side, twin in self.fresh().items()
                for value in _starting_points(self._links.graphs[side], self._wanted[side])
                if value.shape == shape and is_inexact(value.dtype) and not value.skipped
            ]
        return self._given[shape]

    def _agree_in_each_block(self, values: ValuePair, bound: float) -> bool:
        """Beside large elements, or very many, a few wrong ones hardly move the whole."""
        a, b = (self._seen[value] for value in values)
        if a.blocks.shape != b.blocks.shape:
            return False
        size = max(a.print.length, b.print.length)
        noise = max(bound - size * self._tolerance, size * NEGLIGIBLE)
        sizes, apart = (np.linalg.norm(each, axis=1) for each in (a.blocks, a.blocks - b.blocks))
        # Float32's rounding shows how much a block magnifies that of a constant.
        own = sum(
            each.own_in_blocks * max(unit(torch.float32) / (unit(value.dtype) or 1), 1)
            for each, value in zip((a, b), values, strict=True)
        )
        return bool((apart <= BLUR * (SAME_PROGRAM * sizes + BLUR * own) + noise).all())

    def apart(self, values: ValuePair) -> float:
        """In relative L2."""
        a, b = (self._seen.get(value) for value in values)
        if not (a and b and values[0].numel == values[1].numel):
            return math.inf
        return relative(a.print.apart(b.print), max(a.print.length, b.print.length))

    def hold_the_same_numbers(self, left: Sequence[Value], right: Sequence[Value]) -> bool:
        """In any order and in any pieces."""
        if not all(value in self._seen for value in (*left, *right)):
            return False
        a, b = (np.sum([self._seen[v].print.totals for v in own], 0) for own in (left, right))
        size = math.sqrt(max(a[3], b[3]))
        allowed = math.hypot(*(self.allowed([value]) for value in (*left, *right)))
        return totals_apart(a, b) * size <= allowed

    def total(self, values: Sequence[Value]) -> tuple[float, float]:
        """The sum of their elements, and how far off that may be."""
        known = [value for value in values if value in self._seen]
        total = sum(float(self._seen[value].print.totals[1]) for value in known)
        return total, sum(self.allowed([value]) for value in known)

    def own_error(self, value: Value) -> float:
        return relative(self._seen[value].own, self._seen[value].print.length)

    def is_zero(self, value: Value) -> bool:
        """Whether all that was recorded of a gradient is noise."""
        seen = self._seen.get(value)
        return seen is not None and seen.print.length <= ZERO * self._usual_length(value)

    def _usual_length(self, value: Value) -> float:
        """A gradient that is zero in exact arithmetic is as noisy as the others."""
        return self._usual_gradient * math.sqrt(value.numel) * (value in self._gradients)

    def blur(self, values: Iterable[Value]) -> float:
        return max((self._seen[value].blur for value in values if value in self._seen), default=0.0)

    def allowed(self, values: Sequence[Value], probes: int = _PROBES) -> float:
        """The L2 distance that twins of one program may show."""
        seen = [self._seen[value] for value in values if value.numel]
        size = max((each.print.length for each in seen), default=0.0)
        if not any(is_inexact(value.dtype) for value in values):
            return size * EXACT * 16
        # The recorded run shows how much the program magnifies an error the size of its rounding.
        finest = max(min(unit(value.dtype) or 1.0 for value in values), unit(torch.float32))
        noise = sum(each.own for each in seen) * EXACT / finest
        if probes and self.blur(values) > EXACT:
            moves = map(self._probed, range(1, probes + 1))
            noise += max(sum(moved.get(value, 0.0) for value in values) for moved in moves)
        return size * self._tolerance + BLUR * noise + ZERO * self._usual_length(values[0])

    def _probed(self, shake: int) -> dict[Value, float]:
        """How far each value moves when the recorded numbers that its twin rests on are shaken."""
        if shake not in self._probes:
            twins, found = self.fresh(shake=shake), self._probes.setdefault(shake, {})
            for side, op in self._play(twins):
                for value in self._due.get((side, op.index if op else None), ()):
                    shaken = fingerprint(numbers_of(twins[side].read(value)))
                    found[value] = shaken.apart(self._seen[value].print)
        return self._probes[shake]

    def is_shared(self, side: Side, value: Value) -> bool:
        """Whether the other side's twin has these numbers too, wherever that may be."""
        if value.writer is None or self._links.linked[side][value.writer]:
            return True
        outputs = [
            v for p in self._links.graphs[side].writing_parts(value) for v in p.output_values
        ]
        return all(
            v.fills_storage and self._shared[side][v.serial]
            for v in outputs
            if v.storage == value.storage
        )

    def _align_starts(self) -> list[ValuePair]:
        links = self._links
        obligations: list[ValuePair] = []
        for pair in filter(None, (links.pair("candidate", index) for index in links.pinned)):
            theirs = traits.scalar_arguments(pair.reference)
            own = {name: theirs.get(name, item) for name, item in pair.candidate.arguments.items()}
            self._starts["candidate"].arguments[pair.candidate.index] = own
            self._starts["reference"].arguments[pair.reference.index] = pair.reference.arguments
        for pair in filter(None, (links.pair("candidate", index) for index in links.blind)):
            for values in pair.outputs:
                share(self._starts, values)
                for side, value in on_sides(values):
                    self._starts[side].borrowed.setdefault(value.version, (value, value))
            obligations += (
                values
                for values in pair.inputs
                if not (links.are_linked(*values) or links.outside_data(*values))
                and not any(v.skipped or v.state != "initialised" or not v.numel for v in values)
                and not any(links.graphs[side].is_scratch(v) for side, v in on_sides(values))
            )
        # A twin can say nothing of what an argument or data does to an op that it cannot replay.
        marked = np.flatnonzero(links.marks["candidate"] & (Mark.ARGUMENT | Mark.DATA)).tolist()
        for pair in filter(None, (links.pair("candidate", index) for index in marked)):
            if obstacle(pair.candidate):
                for side, value in (each for values in pair.outputs for each in on_sides(values)):
                    self._starts[side].borrowed[value.version] = value, value
                obligations += pair.outputs
        for side, start in self._starts.items():
            start.derived = after_reads(links, side)
        return obligations

    def fresh(self, *, shake: int = 0, operands: Adjust | None = None) -> dict[Side, Twin]:
        new = functools.partial(
            Twin, keeps_choices=self._keeps_choices, shake=shake, operands=operands
        )
        return {side: new(graph, self._starts[side]) for side, graph in self._links.graphs.items()}

    def _play(self, twins: Mapping[Side, Twin]) -> Iterator[tuple[Side, Op | None]]:
        """Both twins, a step at a time. None stands for the moment before the first op."""
        yield from ((side, None) for side in SIDES)
        graphs, done = self._links.graphs, 0
        steps = {
            side: np.maximum.accumulate(g.trace.columns.ops["step"]) for side, g in graphs.items()
        }
        counts = {graph.trace.steps for graph in graphs.values()}
        for step in range(max(counts)):
            for side, graph in graphs.items():
                start, stop = steps[side].searchsorted([step, step + 1])
                runs = graph.roles[start:stop] != traits.ROLES.index("view")
                for op in twins[side].play((np.flatnonzero(runs) + start).tolist()):
                    self._progress(done + op.index - start)
                    yield side, op
                done += stop - start
            if len(counts) == 1 and step + 1 < max(counts):
                _bring_together(*twins.values())

    @functools.cached_property
    def _shared(self) -> dict[Side, Table]:
        """By serial, from a second run: a value is shared if the other side has an equal one.

        One without a counterpart of its shape is looked for by a sample of its elements.
        """
        graphs, twins = self._links.graphs, self.fresh()
        sought = {side: _Sought(self._samples[side]) for side in SIDES}
        features = {
            side: np.full((len(self._samples[side]), ORDERED + 2), math.nan) for side in SIDES
        }
        blurs = {side: np.zeros(len(self._samples[side])) for side in SIDES}
        for side, op in self._play(twins):
            for value in _outputs(op) if op else ():
                numbers = numbers_of(twins[side].read(value))
                features[side][value.serial] = _features(fingerprint(numbers))
                blurs[side][value.serial] = twins[side].blur(value)
                if is_inexact(value.dtype):
                    sought[other(side)].meet(numbers)
        found = {}
        for side, graph in graphs.items():
            apart = _nearest(features[side], features[other(side)])
            found[side] = apart <= self._tolerance + 4 * BLUR * blurs[side]
            for serial in np.flatnonzero(sought[side].are_met() & ~found[side]).tolist():
                value = graph.trace.value(serial)
                pair = self._links.pair(side, value.writer or 0)
                is_rivalled = pair and pair.same_code and not pair.has_other_shapes
                is_varied = (
                    value.numel == 1 or len(set(np.abs(self._samples[side][serial])) - {0}) > 1
                )
                found[side][serial] = is_inexact(value.dtype) and is_varied and not is_rivalled
        return found


def _starting_points(graph: Graph, results: Sequence[Result]) -> list[Value]:
    """Data from outside, and weights that were initialised in the recording."""
    values = graph.trace.columns.values
    serials = np.flatnonzero((values["writer"] == NONE) & (values["producer"] == NONE))
    return [*map(graph.trace.value, serials.tolist()), *(r.start for r in results if r.start)]


def _outputs(op: Op) -> list[Value]:
    if traits.role(op) in ("read", "allocation"):
        return []
    values = (op.output_values[at] for at in traits.result_outputs(op))
    return [value for value in values if value.numel and not value.skipped]


def _look(twin: Twin, value: Value, scale: float) -> _Seen:
    exact, given = numbers_of(twin.read(value)), numbers_of(value.peek()) / scale
    found, recorded, blocks = fingerprint(exact), fingerprint(given), block_prints(exact)
    own = min(found.apart(recorded), found.length + recorded.length)
    in_blocks = np.linalg.norm(blocks - block_prints(given), axis=1)
    return _Seen(found, row_prints(exact, value.shape), blocks, own, in_blocks, twin.blur(value))


def _features(found: Fingerprint) -> list[float]:
    """The largest difference between two values' features is about their relative distance."""
    length = max(found.length, 1e-300)
    return [found.totals[0], math.log(length), *(found.ordered / length).tolist()]


def _nearest(own: Table, theirs: Table) -> Table:
    from scipy.spatial import KDTree  # slow to import

    apart, is_known = np.full(len(own), math.inf), ~np.isnan(own[:, 0])
    if len(pool := np.unique(theirs[~np.isnan(theirs[:, 0])], axis=0)):
        apart[is_known] = KDTree(pool).query(own[is_known], p=math.inf, distance_upper_bound=1)[0]
    return apart


def _buckets(numbers: Table) -> Table:
    """By the first 20 bits of the mantissa."""
    found: Table = numbers.view(np.uint32)[1::2] % _BUCKETS
    return found


class _Sought:
    """Samples of one side's values, and which of them have turned up on the other."""

    def __init__(self, samples: Table) -> None:
        # Round numbers, masks and constants occur everywhere, and name nothing.
        self._is_telling = (np.abs(samples) < 1e30) & (samples * 1024 % 1 != 0)
        ordered = np.sort(samples[self._is_telling])
        is_new = np.diff(ordered, prepend=-math.inf) > SAME_NUMBER * np.abs(ordered)
        self._numbers = np.append(ordered[is_new], math.inf)
        self._places = self._numbers.searchsorted(samples, "right") - 1
        self._is_met = np.zeros(len(self._numbers), bool)
        self._is_near = np.zeros(_BUCKETS, bool)  # which spares most numbers the search
        for edge in (1 - 2 * SAME_NUMBER, 1 + 2 * SAME_NUMBER):
            self._is_near[_buckets(self._numbers * edge)] = True

    def meet(self, numbers: Table) -> None:
        numbers = numbers[self._is_near[_buckets(numbers)]]
        slack = SAME_NUMBER * np.abs(numbers)
        at = self._numbers.searchsorted(numbers - slack)
        self._is_met[at[self._numbers[at] <= numbers + slack]] = True

    def are_met(self) -> Table:
        is_met = self._is_met[self._places] | ~self._is_telling
        found: Table = is_met.all(1) & self._is_telling.any(1)
        return found


def _bring_together(reference: Twin, candidate: Twin) -> None:
    """Training magnifies even float64's rounding, so what agrees after a step is made equal."""

    def key(memory: Tensor) -> Hashable:
        return len(memory), memory.dtype, f"{float(memory.abs().sum()):.6e}"

    floats = ((v, d, m) for v, (d, m) in candidate.shadows.items() if is_inexact(d))
    theirs = {
        key(memory): memory for dtype, memory in reference.shadows.values() if is_inexact(dtype)
    }
    for _, _, memory in floats:
        rival = theirs.get(key(memory))
        if rival is not None and (memory - rival).norm() <= SAME_NUMBER * rival.norm():
            memory.copy_(rival)
