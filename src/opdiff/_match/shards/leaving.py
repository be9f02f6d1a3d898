"""Says which of the results that a job does not name count, and how. Each quantity counts once."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping

from opdiff._evidence.distances import distance
from opdiff._evidence.metrics import finite_norm, value_gap
from opdiff._graph.deliveries import Held
from opdiff._graph.graph import Graph
from opdiff._graph.joining import Gathering, Whole
from opdiff._graph.results import Kind, Result, results_of
from opdiff._match.parting import is_plain, only_moves
from opdiff._match.shards.wholes import Asked, are_padded, is_copy, is_padded
from opdiff._ops import traits
from opdiff._ops.tables import names
from opdiff._thresholds import ALIKE
from opdiff._trace import Result as Listed
from opdiff._trace import Value, Version
from opdiff._trace.folders import collectives
from opdiff._trace.model import NAMED

_SCALINGS = names("mul div")


class Leaving:
    """What leaves each rank, taken alone.

    Attributes:
        copies: for each rank, the results that an earlier rank has too, bit for bit.
    """

    def __init__(self, single: Graph, ranks: Mapping[int, Graph]) -> None:
        self._single, self._ranks = results_of(single), ranks
        self._results = {rank: results_of(graph) for rank, graph in ranks.items()}
        self._sent = {rank: _sent(graph) for rank, graph in ranks.items()}
        self._rms = functools.cache(lambda value: finite_norm(value) / math.sqrt(value.numel))
        self.copies: dict[int, set[Version]] = {rank: set() for rank in ranks}
        firsts: defaultdict[Hashable, list[Held]] = defaultdict(list)
        for rank, results in self._results.items():
            for result in (each for each in results if each.kind != "state"):
                value, known = result.value, firsts[result.name, result.step, result.value.shape]
                if not any(r != rank and is_copy(value, earlier) for r, earlier in known):
                    known.append(Held(rank, value))
                elif (
                    value.fills_storage
                    and value.writer is not None
                    and not self._is_a_piece(result)
                ):
                    self.copies[rank].add(value.version)

    def _is_a_piece(self, result: Result) -> bool:
        """Equal tensors may yet be pieces, as of a constant. Their size tells."""
        value, own = result.value, (each.value for each in self._single if each.step == result.step)
        rivals = [v for v in own if is_plain(v) and is_plain(value) and not v.numel % value.numel]
        sizes = {
            v.numel for v in rivals if math.isclose(self._rms(v), self._rms(value), rel_tol=ALIKE)
        }
        return bool(sizes) and value.numel not in sizes

    def gatherings(self) -> Iterator[Gathering]:
        """Outputs and gradients. Those of a weight's slices are added up."""
        groups: defaultdict[Hashable, dict[int, Listed]] = defaultdict(dict)
        for rank, graph in self._ranks.items():
            counts = Counter[Hashable]()
            for at, result in enumerate(self._listed(rank)):
                value = result.value
                is_term = not graph.is_consumed(value) and is_padded(graph, value)
                counts[key := (result.name, value.shape) if is_term else (rank, at)] += 1
                groups[key, counts[key]][rank] = result
        for group in groups.values():
            shares = [Held(rank, result.value) for rank, result in group.items()]
            if are_padded(self._ranks, shares):
                after = {rank: result.after for rank, result in group.items()}
                yield Gathering(group[shares[0].rank], [Whole(shares, "sum")], after)
            else:
                yield from (_alone(rank, result) for rank, result in group.items())

    def _listed(self, rank: int) -> Iterator[Listed]:
        """A gradient that is sent to other ranks counts as it is in the end, if it is kept."""
        results, sent = self._results[rank], self._sent[rank]
        gradients = [each for each in results if each.parameter]
        # Once every rank's parameters are in one trace, a name does not tell them apart.
        leaves = {(r.name, r.value.shape): r.start.storage for r in gradients if r.start}
        lasts = {(r.value.storage, r.value.offset, r.step): r.value for r in gradients}
        trace = self._ranks[rank].trace
        reduced = {storage for storage, _ in sent}
        for result in (each for each in trace.results if each.root != NAMED):
            value, after, leaf = result.value, result.after, result.leaf_storage
            if result.parameter and value.storage in reduced:
                value = lasts.get((value.storage, value.offset, trace.step_before(after)), value)
                after = max(after, value.version[1] + 1, (value.producer or 0) + 1)
            is_passed_on = bool(result.parameter) and value.version in sent
            if not (is_passed_on or value.version in self.copies[rank]):
                leaf = leaves.get((result.name, value.shape)) if leaf is None else leaf
                yield dataclasses.replace(result, value=value, after=after, leaf_storage=leaf)

    def in_need_of_names(self) -> Iterator[Asked]:
        """Results that would pair by value although they are wrong. Named, they must be equal."""
        for result, (rank, value) in (*self._not_terms(), *self._odd_outputs()):
            like = Listed(result.name, NAMED, result.value, result.value.version[1] + 1, 0)
            after = max(value.version[1], value.producer or 0) + 1
            yield Asked([like], _alone(rank, dataclasses.replace(like, value=value, after=after)))

    def _not_terms(self) -> Iterator[tuple[Result, Held]]:
        """Numbers pair with their sum, but copies are no terms, as of a total that was averaged."""
        holders: defaultdict[int, dict[float, dict[int, Value]]] = defaultdict(dict)
        for rank, results in self._results.items():
            for each in filter(_is_a_number, results):
                holders[each.step].setdefault(float(each.value.peek()), {})[rank] = each.value
        for result in filter(_is_a_number, self._single):
            total, held = float(result.value.peek()), holders[result.step]
            if not any(math.isclose(number, total, rel_tol=ALIKE) for number in held):
                for number, ranks in held.items():
                    if math.isclose(number * len(ranks), total, rel_tol=ALIKE):
                        yield result, Held(*min(ranks.items()))

    def _odd_outputs(self) -> Iterator[tuple[Result, Held]]:
        """Where one rank's model gives a whole output, another's may not stop short of one."""
        groups: defaultdict[Hashable, list[tuple[Result, Held, float]]] = defaultdict(list)
        for rank, result, rivals in self._ends("output"):
            gaps = {rival: value_gap(rival.value, result.value) for rival in rivals}
            nearest = min(gaps, key=gaps.__getitem__)
            found = nearest, Held(rank, result.value), gaps[nearest]
            groups[result.name, result.root, result.step, result.value.shape].append(found)
        for group in groups.values():
            if len({held.rank for _, held, _ in group}) > 1 and min(g for *_, g in group) < ALIKE:
                yield from ((rival, held) for rival, held, _ in group)

    def unjudged(self, gaps: Collection[float | None]) -> Iterator[tuple[int, Result]]:
        """What a rank ends with in place of a result. It may be meant as one, or be left over.

        `gaps` are those of the results that were paired, which their names would not tell apart.
        """
        for rank, result, rivals in self._ends("tensor"):
            ends = (r.value for r in self._results[rank] if _is_an_end(r))
            own = [value for value in ends if value.shape == result.value.shape]
            apart = (distance(rival.value, value) for rival in rivals for value in own)
            is_copied = any(value.version in self.copies[rank] for value in own)
            if not (is_copied or any(each and each.relative in gaps for each in apart)):
                yield rank, result

    def _ends(self, kind: Kind) -> Iterator[tuple[int, Result, list[Result]]]:
        """Those that are no copies, each with the single process's of that shape."""
        own = defaultdict(list)
        for result in (r for r in self._single if r.kind in ("output", "tensor") and _is_an_end(r)):
            own[result.step, result.value.shape].append(result)
        for rank, results in self._results.items():
            gone = self._sent[rank] | self.copies[rank]
            for result in (r for r in results if r.kind == kind and _is_an_end(r)):
                rivals = own[result.step, result.value.shape]
                if rivals and result.value.version not in gone:
                    yield rank, result, rivals


def _alone(rank: int, result: Listed) -> Gathering:
    return Gathering(result, [Whole([Held(rank, result.value)])], {rank: result.after})


def _is_a_number(result: Result) -> bool:
    return result.kind != "state" and is_plain(result.value) and not result.value.shape


def _is_an_end(result: Result) -> bool:
    return result.is_end and is_plain(result.value) and bool(result.value.shape)


def _sent(graph: Graph) -> set[Version]:
    """What reaches a collective, but for copies and a scale."""

    def passes(value: Value) -> bool:
        found.add(value.version)
        op = graph.trace[value.version[1]]
        is_scaling = traits.functional_name(op.name) in _SCALINGS and op.forward is None
        return only_moves(op) or is_scaling

    found = set[Version]()
    graph.upstream((v for op in collectives(graph.trace) for v in op.values_of("input")), passes)
    return found
