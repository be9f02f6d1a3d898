"""Weights and data from outside the recording: which are the same, and where twins start from."""

import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from opdiff._check.twin import Start, Twin
from opdiff._check.unrounding import FAKED, FUSED, ROUNDS
from opdiff._evidence.blind import blind_bound
from opdiff._evidence.constants import same_data
from opdiff._evidence.metrics import gap, is_mask, same_bytes, value_gap
from opdiff._evidence.rounding import working_unit
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._graph.versions import on_sides
from opdiff._match.pairs import ValuePair
from opdiff._match.quantised import Quantised, is_a_code_and_a_float, quantised_copies, quantisers
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._thresholds import RELATED
from opdiff._trace import Layout, Op, Value, Version
from opdiff._trace.held import held_in
from opdiff._trace.schema import FIRST_STEP, FROM_FILTERED_OPS, NONE

_SAMPLED = 32  # elements of a leaf that are looked for among the other side's
_LEAST_TELLING = 8  # a leaf with fewer elements may be among the other side's by chance


class Leaves:
    def __init__(self, graphs: Mapping[Side, Graph]) -> None:
        self.pairs: dict[Version, tuple[ValuePair, bool]] = {}  # by the candidate's; if the same
        self.first_gap = math.inf  # the step in which the sides first differ at all
        # What only that side quantises: weights before the recording, and by ops within it.
        self.quantised: dict[Side, list[Quantised]] = {side: [] for side in SIDES}
        self.quantisers: dict[Side, set[int]] = {side: set() for side in SIDES}
        self._graphs, self._unmeasured = graphs, 0.0
        self._known: dict[tuple[int, int], bool] = {}

    def note_rewrite(self, op: Op) -> None:
        """The drift of ops that have no partner cannot be measured."""
        self._unmeasured = max(self._unmeasured, 0.0, *(unit(v.dtype) for v in op.output_values))

    def are_same(self, values: ValuePair, op: Op, drift: float) -> bool:
        """`op` reads them, and `drift` is how far rounding has moved the sides apart so far."""
        key = values[0].serial, values[1].serial
        if key not in self._known:
            self._known[key] = same = same_data(
                *values, max(self._allowed(v, op, drift) for v in values)
            )
            earlier = self.pairs.get(values[1].version)
            if earlier is None or (earlier[1] and not same):
                self.pairs[values[1].version] = values, same
        return self._known[key]

    def _allowed(self, value: Value, op: Op, drift: float) -> float:
        """Weights were there from the start. Other data may come from ops that were not seen."""
        graph = self._graphs["candidate"]
        if value.label.endswith(FROM_FILTERED_OPS):  # healthy gradients can be very far apart
            return RELATED if op.phase == "forward" else math.inf
        if graph.has_gaps:
            is_late = op.step or graph.environment.get(FIRST_STEP)
            has_drifted = op.step > self.first_gap or graph.environment.get(FIRST_STEP)
            # Adam turns the noise in a gradient into a whole step, so `updates` answers for these.
            if op.phase == "optimizer" or (has_drifted and op.phase == "forward"):
                return math.inf if is_inexact(value.dtype) else 0.0
            return 0.0 if value.label and not is_late else blind_bound([op], drift, has_gaps=True)
        # Data can come back through numpy only if some has left that way.
        has_left = not value.label and self._first_exit <= op.index
        return min(4 * max(drift, self._unmeasured), 0.2) * has_left

    @functools.cached_property
    def _first_exit(self) -> float:
        """`numpy()` detaches a tensor. So does autograd, to save one that backward then reads."""
        graph = self._graphs["candidate"]
        for op in graph.trace.named("aten.detach"):
            writer = op.input_values[0].writer if op.input_values else None
            is_saved = (
                writer is not None and graph.trace[graph.last_reads[writer]].phase != "forward"
            )
            if op.phase == "forward" and writer is not None and not is_saved:
                return op.index
        return math.inf

    def updates(self) -> list[tuple[Value, ValuePair]]:
        """Where the optimizer's ops are missing: each weight's first value, and its last ones."""
        ops = self._graphs["reference"].trace.select("step", 0)
        named = [value for op in ops for value in op.input_values if value.label]
        firsts = {(value.label, value.shape): value for value in reversed(named)}
        lasts = {(a.label, a.shape): (a, b) for (a, b), _ in self.pairs.values() if a.label}
        return [
            (firsts[key], lasts[key])
            for key in firsts
            if key in lasts and firsts[key] != lasts[key][0]
        ]

    def cast_on(self, side: Side) -> dict[Version, ValuePair]:
        """What this side holds in the narrower dtype: its own form, and the other side's."""
        same = (values for values, is_same in self.pairs.values() if is_same)
        own = ((v[SIDES.index(side)], v[1 - SIDES.index(side)]) for v in same)
        return {
            a.version: (a, b)
            for a, b in own
            if unit(a.dtype) > unit(b.dtype) > 0 and not (a.skipped or b.skipped)
        }

    def starts(self) -> dict[Side, Start]:
        """For a new pair of twins to change."""
        return {side: start.copy() for side, start in self._starts.items()}

    @functools.cached_property
    def _starts(self) -> dict[Side, Start]:
        """Where one side holds a rounded copy of the other's numbers, both start from that."""
        starts = {side: Start() for side in SIDES}
        rest = {side: _leaves_of(graph) for side, graph in self._graphs.items()}
        named = {(v.label, v.shape): v for v in rest["reference"].values() if v.label}
        pairs = {
            version: (values, is_same)
            for version, (values, is_same) in self.pairs.items()
            if is_same or not is_a_code_and_a_float(values)
        }
        for value in rest["candidate"].values():
            namesake = named.get((value.label, value.shape))
            if value.version not in pairs and namesake and same_data(namesake, value, 0.0):
                pairs[value.version] = (namesake, value), True
        differing: dict[Side, set[Version]] = {side: set() for side in SIDES}
        for values, is_same in pairs.values():
            if not any(value.skipped for value in values):
                share(starts, values, is_same)
            for side, value in on_sides(values):
                if is_same:
                    rest[side].pop(value.version, None)
                else:  # its op may be misaligned, and its copy lie elsewhere
                    differing[side].add(value.version)
        hashes = {side: {v.content_hash for v in leaves.values()} for side, leaves in rest.items()}
        rest = {
            side: {at: v for at, v in leaves.items() if v.content_hash not in hashes[other(side)]}
            for side, leaves in rest.items()
        }
        self._start_from_codes(starts, rest)
        for side, leaves in rest.items():
            _find_copies(starts[side], list(leaves.values()), list(rest[other(side)].values()))
        for side, start in starts.items():
            start.loose -= differing[side]
            for leaf in [rest[side][version] for version in start.loose]:
                tables = _computed_like(leaf, self._graphs[other(side)], starts[other(side)])
                for exact, recorded in tables:
                    start.loose.discard(leaf.version)  # if none rounds to it, it is another table
                    if _rounds_to(exact, leaf) or _rounds_to(recorded, leaf):
                        layout = Layout(torch.float64, leaf.shape, exact.stride(), leaf.device)
                        start.borrowed[leaf.version] = leaf, held_in(exact.view(-1), leaf, layout)
                        break
        return starts

    def _start_from_codes(
        self, starts: dict[Side, Start], rest: dict[Side, dict[Version, Value]]
    ) -> None:
        """The float side starts from what the codes stand for, and the other does not round."""
        for side in SIDES:
            weights, graph = rest[other(side)], self._graphs[side]
            theirs = self._graphs[other(side)].trace
            if not any(op for name in (*ROUNDS, *FUSED, *FAKED) for op in theirs.named(name)):
                starts[side].quantisers = self.quantisers[side] = quantisers(graph)
            self.quantised[side] = list(quantised_copies(list(weights.values()), graph))
            for weight, code, restored, parameters in self.quantised[side]:
                if restored:
                    starts[other(side)].borrowed[weight.version] = weight, restored
                weights.pop(weight.version, None)  # either way, none of these is open to doubt
                for value in (code, *parameters):
                    rest[side].pop(value.version, None)


def share(starts: Mapping[Side, Start], values: ValuePair, is_same: bool = True) -> None:
    """The wider side takes the narrower one's numbers, or if they differ, just its rounding."""
    taker = int(unit(values[1].dtype) <= unit(values[0].dtype))
    mine, theirs = values[taker], values[1 - taker]
    start = starts[SIDES[taker]]
    if is_same and mine.fills_storage and not same_bytes(*values):
        start.borrowed[mine.version] = mine, theirs
    elif unit(theirs.dtype) > unit(mine.dtype) > 0:
        start.rounded[mine.version] = theirs.dtype
    elif is_same and not same_bytes(*values):
        start.borrowed[mine.version] = mine, theirs


def _leaves_of(graph: Graph) -> dict[Version, Value]:
    values = graph.trace.columns.values
    serials = np.flatnonzero(values["writer"] == NONE)
    found: dict[Version, Value] = {}
    for value in map(graph.trace.value, serials.tolist()):
        is_usable = value.dtype.is_floating_point and is_inexact(value.dtype) and value.numel
        if is_usable and not value.skipped:
            known = found.get(value.version)
            if known is None or (value.label and not known.label and value.shape == known.shape):
                found[value.version] = value
    return found


def _find_copies(start: Start, own: list[Value], theirs: list[Value]) -> None:
    """In any layout: transposed, fused or split. A number is its own name."""
    if not own:
        return
    wanted = [_sampled(value) for value in own]
    dtypes = sorted({value.dtype for value in theirs}, key=unit)
    found = {dtype: _which_occur(wanted, dtype, theirs) for dtype in dtypes}
    for at, value in enumerate(own):
        # A fused leaf is found in pieces, and each piece whole.
        dtype = next((dtype for dtype in dtypes if found[dtype][at]), None)
        if dtype is None or (value.numel < _LEAST_TELLING and not _has_like(value, dtype, theirs)):
            if not _is_typed_in(wanted[at]):
                start.loose.add(value.version)
        elif unit(dtype) > unit(value.dtype):
            start.rounded[value.version] = dtype


def _sampled(value: Value) -> Tensor:
    memory = value.read_memory()
    return memory[torch.linspace(0, len(memory) - 1, _SAMPLED, dtype=torch.float64).long()]


def _which_occur(wanted: list[Tensor], dtype: torch.dtype, pool: list[Value]) -> list[bool]:
    """Whether all of each leaf's sample is among the pool's leaves of this dtype, once rounded."""
    found = []
    for own in dict.fromkeys(sample.dtype for sample in wanted):
        narrow = max(own, dtype, key=unit)
        numbers = torch.stack([sample.to(narrow).double() for sample in wanted])
        sought, places = numbers.unique(return_inverse=True)
        is_met = torch.zeros(len(sought), dtype=torch.bool)
        for value in (value for value in pool if value.dtype == dtype):
            for chunk in value.read_memory().split(1 << 20):
                chunk = chunk.to(narrow).double()
                at = torch.searchsorted(sought, chunk).clamp_(max=len(sought) - 1)
                is_met[at[sought[at] == chunk]] = True
        found.append(is_met[places].all(1) & torch.tensor([s.dtype == own for s in wanted]))
    return torch.stack(found).any(0).tolist()


def _has_like(value: Value, dtype: torch.dtype, pool: list[Value]) -> bool:
    narrow = max(value.dtype, dtype, key=unit)
    mine = value.read_memory().to(narrow).double()
    small = (v for v in pool if v.dtype == dtype and v.numel < 4 * _LEAST_TELLING)
    return any(torch.isin(mine, v.read_memory().to(narrow).double()).all() for v in small)


def _is_typed_in(sample: Tensor) -> bool:
    """Zeros, ones, masks and the like, which no rounding has touched."""
    numbers = sample.double().masked_fill(is_mask(sample), 0)
    return bool((numbers * 4 == (numbers * 4).round()).all() and numbers.abs().max() <= 32)


def _computed_like(leaf: Value, graph: Graph, start: Start) -> Iterator[tuple[Tensor, Tensor]]:
    """What a table that one side brought may stand for, in the other's twin and in its run."""
    rounding = 2 * working_unit(leaf.dtype)
    for op in graph.first_of_each_form() if leaf.fills_storage else ():
        scalars = traits.scalar_arguments(op).values() if leaf.numel == 1 else ()
        numbers = (torch.tensor(x, dtype=torch.float64) for x in scalars if type(x) is float)
        found = [(number, number) for number in numbers]
        limit = rounding
        for value in op.output_values[:1] if op.phase == "forward" else ():
            is_fit = value.numel == leaf.numel and value.dtype.is_floating_point
            if not is_fit or value.skipped or (apart := value_gap(leaf, value)) > RELATED:
                continue
            route = graph.upstream([value])
            if leaf.numel > 1 and route and _needs_no_data(graph, route):
                limit = RELATED
            if apart <= limit + 2 * unit(value.dtype):
                found.append((Twin(graph, start).values(route, [value])[0], value.peek()))
        for both in found:
            exact, recorded = (tensor.double().reshape(leaf.shape).contiguous() for tensor in both)
            if gap(leaf.peek(), exact) <= limit:
                yield exact, recorded


def _needs_no_data(graph: Graph, route: list[int]) -> bool:
    inputs = (value for index in route for value in traits.read_inputs(graph.trace[index]).values())
    return not any(value.writer is None and is_inexact(value.dtype) for value in inputs)


def _rounds_to(table: Tensor, leaf: Value) -> bool:
    """By one cast, of a table that was computed in float32 and perhaps saved in float16."""
    size, brought = table.nan_to_num(0, 0, 0).abs(), leaf.peek()
    slack = working_unit(torch.float32) * (2 * size + size.max())
    if leaf.dtype == torch.bfloat16:
        slack += unit(torch.float16) * size
    low, high = ((table + sign * slack).to(leaf.dtype).double() for sign in (-1, 1))
    is_between = (low <= brought.double()) & (brought.double() <= high)
    return bool((is_between | (table.isnan() & brought.isnan())).all())
