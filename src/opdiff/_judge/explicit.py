"""The comparison with `rtol` or `atol` given: the first aligned op outside `torch.isclose`."""

from opdiff._align import Row
from opdiff._findings import SIDES, Side
from opdiff._judge import explanations
from opdiff._judge.dataflow import Dataflow
from opdiff._judge.garbage import UNINITIALISED, Garbage
from opdiff._judge.ledger import UNPAIRED, Ledger, Taint
from opdiff._judge.metrics import Tolerance, measure, outside, same_bytes
from opdiff._judge.pairs import Pair, ValuePair
from opdiff._judge.replay import parts_of
from opdiff._judge.results import ResultPair, named_results
from opdiff._ops import traits
from opdiff._trace import Op


class ExplicitJudge:
    def __init__(self, flows: dict[Side, Dataflow], ledger: Ledger, tolerance: Tolerance) -> None:
        self.results: list[ResultPair] = []
        self._flows, self._ledger, self._tolerance = flows, ledger, tolerance
        self._garbage = Garbage()
        self._inherited = {side: Taint() for side in SIDES}

    def judge_row(self, row: Row) -> None:
        ops = {
            s: self._flows[s].trace[i] for s, i in zip(SIDES, row, strict=False) if i is not None
        }
        roles = {traits.role(op) for op in ops.values()}
        if "read" in roles:
            return
        inherits = [self._pass_on(side, op) for side, op in ops.items()]
        if "allocation" in roles:
            self._ledger.skipped(UNINITIALISED)
        elif len(ops) == 2:
            pair = Pair(ops["reference"], ops["candidate"], row.same_code, self._tolerance)
            self._judge_pair(pair, any(inherits))
        else:
            side, op = ops.popitem()
            if self._garbage.is_read_by(side, op):
                self._garbage.spread(side, op)
            if roles == {"compute"}:
                self._ledger.unpaired(side, op)
            self._ledger.skipped(UNPAIRED if roles == {"compute"} else "cast or copy on one side")

    def finish(self) -> None:
        """A result that unpaired ops made is held to the tolerance too."""
        self.results = named_results(*(flow.trace for flow in self._flows.values()))
        for result in self.results:
            sides = list(zip(SIDES, result.values, strict=True))
            if any(v in self._inherited[side] or self._garbage.holds(side, v) for side, v in sides):
                continue
            op = self._flows["candidate"].writer(result.values[1])
            if op is None or result.loss_scales[0] != result.loss_scales[1]:
                continue
            reference, candidate = result.values
            if reference.shape != candidate.shape:
                self._ledger.add(explanations.other_shape(op, result.values, f"The {result.name}"))
            elif not self._is_close(result.values):
                metrics = measure(reference.peek(), candidate.peek(), self._tolerance)
                limits = self._tolerance.resolved(reference.dtype, candidate.dtype)
                self._ledger.add(explanations.past_tolerance(op, "candidate", metrics, limits))

    def _pass_on(self, side: Side, op: Op) -> bool:
        inputs = (value for part in parts_of(op) for value in part.dependencies)
        if inherits := self._inherited[side].reaches(inputs):
            self._inherited[side].add(op)
        return inherits

    def _is_close(self, values: ValuePair) -> bool:
        reference, candidate = values
        if reference.skipped or candidate.skipped or reference.shape != candidate.shape:
            return False
        limits = self._tolerance.resolved(reference.dtype, candidate.dtype)
        return same_bytes(*values) or not outside(reference.peek(), candidate.peek(), *limits).any()

    def _judge_pair(self, pair: Pair, inherits: bool) -> None:
        off = [] if pair.skipped else [entry for entry in pair.differing if entry[1].share_off]
        if reason := pair.skipped or self._garbage_explains(pair, bool(off)):
            self._ledger.skipped(reason)
            return
        self._ledger.compared_pair(pair)
        if not (off or pair.other_shape):
            return
        for side, op in zip(SIDES, pair.ops, strict=True):
            self._inherited[side].add(op)
        if inherits:
            self._ledger.inheriting += 1
        elif pair.other_shape:
            self._ledger.add(explanations.other_shape(pair.candidate, pair.other_shape))
        else:
            values, metrics = off[0]
            limits = self._tolerance.resolved(*(value.dtype for value in values))
            self._ledger.add(
                explanations.past_tolerance(pair.candidate, "candidate", metrics, limits)
            )

    def _garbage_explains(self, pair: Pair, is_off: bool) -> str | None:
        sides = list(zip(SIDES, pair.ops, strict=True))
        if not any(self._garbage.is_read_by(side, op) for side, op in sides):
            partly = any(
                value.state != "initialised" for values in pair.outputs for value in values
            )
            return UNINITIALISED if partly and is_off else None
        holders = [
            values
            for values in pair.inputs
            if any(self._garbage.holds(side, v) for side, v in zip(SIDES, values, strict=True))
        ]
        has_raw = any(value.state != "initialised" for values in holders for value in values)
        if holders and not has_raw and (pair.is_identical or all(map(self._is_close, holders))):
            return None
        for side, op in sides:
            self._garbage.spread(side, op)
        return UNINITIALISED
