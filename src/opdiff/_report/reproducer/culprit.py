"""A finding's op, and its counterparts on the other side."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Finding, Side
from opdiff._findings.wording import other
from opdiff._match.align import align
from opdiff._match.pairs import Pair, ValuePair
from opdiff._ops import traits
from opdiff._trace import Op, Trace


@dataclass(frozen=True, eq=False)
class Culprit:
    finding: Finding
    traces: Mapping[Side, Trace]

    @property
    def trace(self) -> Trace:
        return self.traces[self.finding.side]

    @property
    def op(self) -> Op:
        return self.trace[self.finding.index]

    @property
    def is_compiled(self) -> bool:
        return self.finding.cause == "compiler" and "graph_record" in self.finding.details

    @functools.cached_property
    def pair(self) -> Pair | None:
        """The op and the one that it is aligned with, if any."""
        reference, candidate = (self.traces[side] for side in SIDES)
        for row in align(reference, candidate):
            is_mine = row[SIDES.index(self.finding.side)] == self.finding.index
            if is_mine and row.reference is not None and row.candidate is not None:
                ops = reference[row.reference], candidate[row.candidate]
                return Pair(*ops, row.same_code, Tolerance())
        return None

    def outside_data(self, pair: Pair | None) -> Iterator[ValuePair]:
        """Each side's form of the weights and data that the finding may be about."""
        label = self.finding.details.get("tensor")
        for values in self._input_pairs(pair, label):
            reference, candidate = (
                traits.origin(self.traces[side], value)
                for side, value in zip(SIDES, values, strict=True)
            )
            is_outside = reference.writer is None and candidate.writer is None
            is_stored = not (reference.skipped or candidate.skipped)
            is_named = not label or label in (reference.label, candidate.label)
            if is_outside and is_stored and is_named and reference.shape == candidate.shape:
                yield reference, candidate

    def _input_pairs(self, pair: Pair | None, label: str | None) -> Iterator[ValuePair]:
        if pair:
            yield from pair.inputs
        # Where the sides run different ops, only a name or a shape says which tensors correspond.
        side = self.finding.side
        for mine in (traits.origin(self.trace, value) for value in self.op.input_values):
            if mine.writer is None and mine.label == (label or ""):
                values = (value for op in self.traces[other(side)] for value in op.input_values)
                alike = (
                    value
                    for value in values
                    if value.writer is None
                    and (value.label, value.shape) == (mine.label, mine.shape)
                )
                if theirs := next(alike, None):
                    yield (theirs, mine) if side == "candidate" else (mine, theirs)
