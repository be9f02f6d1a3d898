"""Pairs the two runs' results: by dataflow where the ops are linked, and otherwise by value."""

import copy
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opdiff._evidence.distances import Distance
from opdiff._evidence.likeness import distances
from opdiff._evidence.metrics import finite_norm
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._graph.results import Kind, Result, results_of
from opdiff._match.links import Links
from opdiff._match.pairs import ValuePair
from opdiff._match.recorded import Recorded, result_distance
from opdiff._match.twins import Twins
from opdiff._trace import Trace, Value

Proof = Literal["identical", "same ops", "twins", "values"]
_NEAREST = 4
_SAME_PARAMETER = 0.02  # no two are this close, while a cast to 16 bits moves one less


@dataclass(frozen=True, eq=False)
class ResultPair:
    """One quantity, as each side computed it.

    `sides` are those whose value is a tensor of their own run. Another's was put together from
    pieces, or could not be, and `apart` is then the first side's distance from its twin.
    """

    result: Result
    values: ValuePair
    apart: Distance | None
    proof: Proof
    scales: tuple[float, float] = (1.0, 1.0)
    sides: tuple[Side, ...] = SIDES
    start: Value | None = None

    @property
    def name(self) -> str:
        return self.result.name

    @property
    def kind(self) -> Kind:
        return self.result.kind

    @property
    def step(self) -> int:
        return self.result.step

    @property
    def elements(self) -> int:
        return self.values[0].numel

    @property
    def gap(self) -> float:
        return self.apart.relative if self.apart else 0.0

    @functools.cached_property
    def size(self) -> float:
        """The L2 norm of the reference's finite elements."""
        value = self.values[0]
        if not value.skipped:
            return finite_norm(value) / self.scales[0]
        rms = self.apart.rms if self.apart else 0.0
        sketch = value.stored_sketch
        return (sketch.norm if sketch else rms * math.sqrt(value.numel)) / self.scales[0]


def paired(graphs: Mapping[Side, Graph], a: Result, b: Result, proof: Proof) -> ResultPair:
    values = a.value, b.value
    apart = result_distance(graphs, values, b.scale / a.scale)
    proof = "identical" if apart and apart.is_identical else proof
    named = min(b, a, key=lambda each: (_is_state(each), each.kind == "tensor"))
    return ResultPair(named, values, apart, proof, (a.scale, b.scale), start=a.start)


class Pool:
    """The results of both sides, of which `left` holds those that have yet to be paired."""

    def __init__(self, links: Links, results: Mapping[Side, Sequence[Result]]) -> None:
        self.links, self.graphs, self.results = links, links.graphs, results
        self.pairs: list[ResultPair] = []
        self.left = {side: dict.fromkeys(results[side]) for side in SIDES}
        self.partners: dict[Result, Result] = {}
        self.in_part: set[Result] = set()  # only some of their rows are in the other's results

    def copy(self) -> "Pool":
        twin = copy.copy(self)
        twin.pairs, twin.partners, twin.in_part = list(self.pairs), dict(self.partners), set()
        twin.left = {side: dict(left) for side, left in self.left.items()}
        return twin

    def holding(self, results: Mapping[Side, Sequence[Result]]) -> "Pool":
        """One with only these left, whose pairs are added to this one's."""
        part = copy.copy(self)
        part.left = {side: dict.fromkeys(results[side]) for side in SIDES}
        return part

    @functools.cached_property
    def name_counts(self) -> dict[Side, Counter[str]]:
        return {s: Counter(r.name for r in own if r.is_named) for s, own in self.results.items()}

    def is_named_as_often(self, name: str) -> bool:
        return self.name_counts["reference"][name] == self.name_counts["candidate"][name]

    def settle(self, side: Side, result: Result) -> None:
        self.left[side].pop(result, None)
        if result.earlier:
            self.left[side].pop(result.earlier, None)

    def add(self, a: Result, b: Result, proof: Proof) -> None:
        if any(each.kind != "state" and each not in self.partners for each in (a, b)):
            self.pairs.append(paired(self.graphs, a, b, proof))
        self.partners |= {a: b, b: a}
        self.settle("reference", a)
        self.settle("candidate", b)

    def add_alone(self, side: Side, result: Result, own_error: float) -> None:
        """One whose numbers the other side has too, but in no order that is known."""
        values, scales = (result.value, result.value), (result.scale, result.scale)
        self.pairs.append(ResultPair(result, values, Distance(own_error), "twins", scales, (side,)))
        self.settle(side, result)

    def step_of(self, result: Result) -> int:
        return result.step * self.links.have_the_same_steps

    def by_links(self) -> None:
        """Those that the same ops made from the same leaves, and those with the same bytes."""
        by_writer, by_bytes = defaultdict(list), defaultdict(list)
        for a in self.results["reference"]:
            for value in {a.value, self.graphs["reference"].route(a.value).base}:
                by_writer[value.writer].append(a)
            by_bytes[_bytes_of(a.value)].append(a)
        for b in sorted(self.results["candidate"], key=_is_state):
            base = self.graphs["candidate"].route(b.value).base
            writers = {value.writer for value in (b.value, base) if value.writer is not None}
            rivals = (
                a
                for at in writers
                for a in by_writer.get(int(self.links.partners["candidate"][at]), ())
            )
            same = [
                a for a in rivals if self.links.are_linked(a.value, b.value) and self.may_pair(a, b)
            ]
            for a in sorted(dict.fromkeys(same), key=_is_state):
                if not (a.is_named and {a, b} & self.partners.keys()):
                    self.add(a, b, "same ops")
        for b in list(self.left["candidate"]):
            equal = by_bytes.get(key, ()) if (key := _bytes_of(b.value)) else ()
            usable = (a for a in equal if a in self.left["reference"] and self.may_pair(a, b))
            if found := next(usable, None):
                self.add(found, b, "identical")

    def reopen(self, pairs: Sequence[ResultPair]) -> None:
        self.pairs[:] = [pair for pair in self.pairs if pair not in pairs]
        for pair in pairs:
            a = self.partners.pop(pair.result)
            del self.partners[a]
            self.left["reference"][a] = self.left["candidate"][pair.result] = None

    def by_values(self, oracle: Twins | Recorded, proof: Proof) -> None:
        """Those with the same elements in the same order. Several may be copies of one."""
        from scipy.spatial import KDTree  # slow to import

        groups: dict[Side, dict[int, list[Result]]] = {side: {} for side in SIDES}
        for side in SIDES:
            for result in self.left[side]:
                groups[side].setdefault(result.value.numel, []).append(result)
        for side in reversed(SIDES):
            for count, own in groups[side].items():
                theirs = groups[other(side)].get(count, [])
                known = [(r, f) for r in theirs if (f := oracle.features(r.value)) is not None]
                tree = KDTree([features for _, features in known]) if known else None
                namesakes = defaultdict(list)
                for result in theirs:
                    namesakes[result.name, self.step_of(result)].append(result)
                for result in (r for r in own if r in self.left[side]):
                    rivals = namesakes[result.name, self.step_of(result)][:_NEAREST]
                    if tree and (features := oracle.features(result.value)) is not None:
                        places = tree.query(features, range(1, min(_NEAREST, len(known)) + 1))[1]
                        rivals = [*(known[at][0] for at in places if at < len(known)), *rivals]
                    self._take_first(side, result, rivals, oracle, proof)

    def _take_first(
        self, side: Side, own: Result, rivals: list[Result], oracle: Twins | Recorded, proof: Proof
    ) -> None:
        for rival in sorted(rivals, key=lambda each: each not in self.left[other(side)]):
            a, b = (own, rival) if side == "reference" else (rival, own)
            if _fit(a, b) and self.may_pair(a, b) and oracle.agree((a.value, b.value)):
                self.add(a, b, proof)
                return

    def may_pair(self, a: Result, b: Result) -> bool:
        """Equal values are not enough where two outputs, or two gradients, have changed places."""
        if a.is_named or b.is_named:
            return (a.name, a.call, a.value.shape) == (b.name, b.call, b.value.shape) and (
                a.is_named and b.is_named
            )
        if a.kind == b.kind == "output" and a.root == b.root and a.name != b.name:
            return not all({(a.root, a.name), (b.root, b.name)} <= own for own in self._names)
        if a.kind == b.kind and a.start and b.start and b.start.storage in self._parameters:
            return self.share_a_parameter(a, b)
        # A tensor that backward dropped is not the gradient of a parameter that got another.
        return not (a.kind == b.kind == "gradient" and {a, b} & self._namesakes)

    def share_a_parameter(self, a: Result, b: Result) -> bool:
        known = self._parameters.get(b.start.storage, ()) if b.start else ()
        return a.start is not None and a.start.storage in known

    @functools.cached_property
    def _names(self) -> list[set[tuple[str, str]]]:
        return [{(r.root, r.name) for r in own} for own in self.results.values()]

    @functools.cached_property
    def _parameters(self) -> dict[int, set[int]]:
        """For each of the candidate's, by storage, the reference's that began with its values."""
        groups: defaultdict[Hashable, tuple[dict[int, Value], ...]] = defaultdict(lambda: ({}, {}))
        for at, side in enumerate(SIDES):
            for start in filter(None, (result.start for result in self.results[side])):
                groups[start.shape][at].setdefault(start.storage, start)
        found = defaultdict(set)
        for left, right in (group for group in groups.values() if all(group)):
            is_alike = distances(list(left.values()), list(right.values())) < _SAME_PARAMETER
            storages = list(left), list(right)
            for row, column in np.argwhere(is_alike).tolist():
                found[storages[1][column]].add(storages[0][row])
        return dict(found)

    @functools.cached_property
    def _namesakes(self) -> set[Result]:
        """The gradients of the parameters that have one on both sides."""
        left, right = (
            {r: r.start.storage for r in self.results[side] if r.kind == "gradient" and r.start}
            for side in SIDES
        )
        ours = set(left.values())
        shared = {s: self._parameters.get(s, set()) & ours for s in set(right.values())}
        theirs = set().union(*shared.values())
        return {r for r, s in left.items() if s in theirs} | {
            r for r, s in right.items() if shared[s]
        }

    def counterparts(self) -> list[tuple[Result, Result]]:
        """Results that are left, yet must be one quantity, in this order, by what they are."""
        found, taken = [], set()
        groups = defaultdict(list)
        for a in self.left["reference"]:
            groups[a.value.numel, self.step_of(a)].append(a)
        for rank in (self._are_aligned, self.share_a_parameter, _are_named_alike, _look_alike):
            for b in self.left["candidate"]:
                rivals = (a for a in groups[b.value.numel, self.step_of(b)] if a not in taken)
                usable = (a for a in rivals if bool(a.earlier) == bool(b.earlier) and rank(a, b))
                if b not in taken and (rival := next(usable, None)):
                    taken |= {rival, b}
                    found.append((rival, b))
        return found

    def _are_aligned(self, a: Result, b: Result) -> bool:
        at = b.value.writer
        is_aligned = at is not None and self.links.partners["candidate"][at] == a.value.writer
        is_alike = (a.kind, a.value.shape) == (b.kind, b.value.shape)
        is_laid_out_alike = not (a.start and b.start) or self.share_a_parameter(a, b)
        is_alike &= self.may_pair(a, b)
        return bool(is_aligned and self.links.same_code[at] and is_alike and is_laid_out_alike)


def _bytes_of(value: Value) -> Hashable:
    if value.stored_sketch:
        return value.dtype, value.shape, value.stored_sketch.digest
    return value.content_hash and (
        value.layout.dtype,
        value.shape,
        value.strides,
        value.offset,
        value.content_hash,
    )


def _fit(a: Result, b: Result) -> bool:
    """Code may keep a batch of one, or flatten. Two shapes that are not so related differ."""
    left, right = ([size for size in r.value.shape if size != 1] for r in (a, b))
    return left == right or len(left) != len(right)


def _are_named_alike(a: Result, b: Result) -> bool:
    is_alike = (a.kind, a.name, a.root, a.value.shape) == (b.kind, b.name, b.root, b.value.shape)
    return is_alike and a.kind == "output"


def _look_alike(a: Result, b: Result) -> bool:
    """A gradient or a weight may be laid out in another way, if its parameter is."""
    kinds = {a.kind, b.kind}
    if "state" in kinds or not (a.is_end and b.is_end) or a.value.numel == 1:
        return False
    return kinds <= {"output", "tensor"} or (
        a.value.shape == b.value.shape and not (a.start and b.start)
    )


def named_results(reference: Trace, candidate: Trace) -> list[ResultPair]:
    """The outputs and gradients that both sides name alike, for a look that judges nothing."""
    graphs = {side: Graph(side, t) for side, t in zip(SIDES, (reference, candidate), strict=True)}
    groups: defaultdict[Hashable, tuple[list[Result], ...]] = defaultdict(lambda: ([], []))
    for at, graph in enumerate(graphs.values()):
        for result in results_of(graph):
            groups[result.name, result.root, result.step, result.value.shape][at].append(result)
    both = (pair for left, right in groups.values() for pair in zip(left, right, strict=False))
    return [paired(graphs, a, b, "values") for a, b in both]


def _is_state(result: Result) -> bool:
    return result.kind == "state"
