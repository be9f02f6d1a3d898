"""Results that found no partner: each is a mismatch, unless a rule here makes it an aside."""

import functools
from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch

from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph, caller
from opdiff._graph.results import Result, in_a_package, is_filled_in
from opdiff._graph.versions import Inputs
from opdiff._match.recorded import Recorded
from opdiff._match.results import Pool
from opdiff._match.twins import Twins
from opdiff._ops import tables
from opdiff._ops.numbers import is_inexact

Why = Literal["differs", "lone", "repeated", "continues", "unnamed"]


class Mismatch(NamedTuple):
    """Two results that should be one quantity and are not, or one that only one side has."""

    results: dict[Side, Result]
    why: Why = "differs"

    @property
    def values(self) -> Inputs:
        return [(side, result.value) for side, result in self.results.items()]


class Leftovers:
    """Attributes:
    mismatches: what keeps the runs from matching.
    asides: what only one side gives and does not bear on the rest, such as a line for a log.
    """

    def __init__(self, pool: Pool, oracle: Twins | Recorded, *, has_mismatches: bool) -> None:
        self.mismatches: list[Mismatch] = []
        self.asides: list[tuple[Side, Result]] = []
        self._pool, self._oracle = pool, oracle
        self._lost: dict[Side, list[Result]] = {side: [] for side in SIDES}
        self._stops = {side: self._ends_that_the_other_reads(side) for side in SIDES}
        for side, left in pool.left.items():
            for result in (each for each in left if not self._is_no_result(side, each)):
                if self._is_lost(side, result):
                    self._lost[side].append(result)
                elif result.kind != "gradient":
                    self._stops[side].append(result)
        if not (pool.pairs or has_mismatches) and all(pool.left.values()):
            a, b = ((self._lost[side] or list(pool.left[side]))[-1] for side in SIDES)
            self.mismatches.append(Mismatch({"reference": a, "candidate": b}))
            return
        self._set_against_each_other()
        for side, lost in self._lost.items():
            for result in lost:
                if why := self._why_it_counts(side, result):
                    self.mismatches.append(Mismatch({side: result}, why))
                else:
                    self.asides.append((side, result))

    def _ends_that_the_other_reads(self, side: Side) -> list[Result]:
        ends = (r for r in self._pool.results[side] if r.is_end and r.kind != "state")
        rivals = ((result, self._pool.partners.get(result)) for result in ends)
        return [
            own for own, rival in rivals if rival and rival.kind == "output" and not rival.is_end
        ]

    def _is_no_result(self, side: Side, result: Result) -> bool:
        is_zero = isinstance(self._oracle, Twins) and self._oracle.is_zero(result.value)
        return result.kind == "state" or (is_zero and not self._is_filled_in(side, result))

    def _is_lost(self, side: Side, result: Result) -> bool:
        """Otherwise the other side has these numbers too, and goes on from them."""
        if result in self._pool.in_part or self._is_filled_in(side, result):
            return True
        return result.is_last_view or not self._oracle.is_shared(side, result.value)

    def _is_filled_in(self, side: Side, result: Result) -> bool:
        """Zeros that compiled code gives in place of None, and that the optimizer then acts on."""
        return result.kind == "gradient" and is_filled_in(self._pool.graphs[side], result.value)

    def _set_against_each_other(self) -> None:
        """What one side alone adds may be no fault. Two that do not fit are one."""
        has_gradients = any(pair.kind == "gradient" for pair in self._pool.pairs)
        for sort in ("tensor", "number", "condition"):
            left, right = (
                [r for r in self._lost[side] if _sort(r) == sort and not r.parameter]
                for side in SIDES
            )
            if sort != "tensor" and len(left) != len(right) and has_gradients:
                continue  # the losses of uneven micro-batches, for which the gradients answer
            for a, b in zip(left, right, strict=False):
                self._lost["reference"].remove(a)
                self._lost["candidate"].remove(b)
                self.mismatches.append(Mismatch({"reference": a, "candidate": b}))

    def _why_it_counts(self, side: Side, result: Result) -> Why | None:
        """None for an aside."""
        graph = self._pool.graphs[side]
        op = graph.maker(result.value)
        if result.kind == "gradient":
            return None if self._is_unasked(graph, result) else "lone"
        if (result.name, result.root) in self._paired_names[side]:
            return "repeated"
        if self._goes_on(side, result):
            return "continues"
        if result in self._pool.in_part or (result.kind == "weight" and not result.root):
            return "lone"
        # A golden vouches for all that its run gave, so neither side may give another output.
        if self._pool.graphs["reference"].trace.golden is not None:
            is_checked = side == "reference" and (
                is_inexact(result.value.dtype) or result.value.numel > 1
            )
            return "lone" if is_checked or result.kind == "output" else None
        is_a_librarys = in_a_package(op) and result.kind != "output"
        if result.is_read or result.kind == "weight" or is_a_librarys:
            return None
        is_of_a_call = result.call is not None or caller(op).startswith("torch/")
        if is_of_a_call and _call_of(graph, result) in self._paired_calls[side]:
            return None  # such as the weights that attention returns beside its output
        # The candidate may give more than the reference, but not less.
        is_extra = side == "candidate" and result.kind != "output" and self._pool.pairs
        return None if is_extra else "lone"

    def _goes_on(self, side: Side, result: Result) -> bool:
        """From where the other side stops. A number that sums up a tensor is only for a log."""
        stops = self._stops[other(side)]
        if result.value.numel > 1 or not stops:
            return bool(stops)
        is_logged = result.is_read or all(each.kind == "output" for each in stops)
        is_summary = is_logged and all(each.value.numel > 1 for each in stops)
        return is_inexact(result.value.dtype) and not is_summary

    def _is_unasked(self, graph: Graph, gradient: Result) -> bool:
        """A backward op that cannot be told which gradients are wanted returns them all."""
        op = graph.maker(graph.route(gradient.value).base)
        is_told = any(name in op.arguments for name in tables.OUTPUT_MASKS)
        kept = {graph.route(result.value).base.version for result in self._accounted[graph.side]}
        is_used = any(graph.is_consumed(v) or v.version in kept for v in op.output_values)
        return is_used and not (is_told or gradient.parameter)

    @functools.cached_property
    def _accounted(self) -> dict[Side, list[Result]]:
        pool = self._pool
        return {
            side: [r for r in pool.results[side] if r not in pool.left[side] and r.kind != "state"]
            for side in SIDES
        }

    @functools.cached_property
    def _paired_names(self) -> dict[Side, set[tuple[str, str]]]:
        return {
            side: {(result.name, result.root) for result in own if result in self._pool.partners}
            for side, own in self._accounted.items()
        }

    @functools.cached_property
    def _paired_calls(self) -> dict[Side, set[Hashable]]:
        return {
            side: {_call_of(self._pool.graphs[side], result) for result in own}
            for side, own in self._accounted.items()
        }


def _sort(result: Result) -> str:
    if result.value.numel != 1:
        return "tensor"
    return "condition" if result.value.dtype == torch.bool else "number"


def _call_of(graph: Graph, result: Result) -> Hashable:
    """Of a module, or of a function of torch's."""
    op = graph.maker(result.value)
    frames = (frame for frame in op.stack if frame.role != "library")
    return (op.step, *frames) if result.call is None else result.call
