"""The table of differing pairs that reports show."""

import math
from collections.abc import Mapping

from opdiff._check.kernels import Checks
from opdiff._evidence.likeness import sampled_gap
from opdiff._evidence.metrics import same_bytes
from opdiff._evidence.rounding import working_unit
from opdiff._findings import Difference, Estimate, Side
from opdiff._match.errors import Errors
from opdiff._match.links import Links
from opdiff._match.pairs import Pair
from opdiff._ops import traits
from opdiff._trace import Value


def usual_budget(pair: Pair) -> float:
    """For ops that made no error from which to tell their own."""
    if traits.is_exact(pair.candidate) and not pair.is_cast:
        return 0.0
    return max(
        working_unit(value.dtype) for values in pair.outputs or pair.all_outputs for value in values
    )


class Listing:
    def __init__(self, links: Links, checks: Mapping[Side, Checks], errors: Errors) -> None:
        self._links, self._checks, self._errors = links, checks, errors

    def add(self, row: int, pair: Pair) -> None:
        assert pair.worst is not None
        links, op, apart = self._links, pair.candidate, pair.worst[1]
        where = op.name, pair.reference.index, op.index, op.phase, op.step, op.module, op.source
        links.by_statistics += any(each.statistic for _, each in pair.distances)
        if any(trace.level == "sketch" for trace in links.traces):
            links.estimates.append(Estimate(*where, apart.relative, *apart.bounds))
        elif pair.metrics:
            links.differences.append(row, Difference(*where, pair.metrics, *self._shares(pair)))

    def _shares(self, pair: Pair) -> tuple[float | None, ...]:
        """Its own error, the one that it inherits, and its budget."""
        if pair.tolerance.is_given:
            return ()
        gaps = (self.input_gap(*values) for values in pair.inputs)
        inherited = max((gap for gap in gaps if gap is not None), default=None)
        checks = ((self._checks[side], op.index) for side, op in pair.sides)
        known = [(c.is_wrong(at), float(c.errors[at]), float(c.budgets[at])) for c, at in checks]
        if not (known := [each for each in known if not math.isnan(each[1])]):
            return None, inherited, None
        _, error, budget = max(known)
        budget = usual_budget(pair) if math.isnan(budget) else budget
        # An overflow is correct rounding, and yet infinitely far from float64.
        overflows = pair.gap == math.inf != inherited and not pair.other_shape
        return math.inf if overflows else error, inherited, budget

    def input_gap(self, reference: Value, candidate: Value) -> float | None:
        """As measured where it was written, or else estimated from a few elements."""
        if same_bytes(reference, candidate):
            return 0.0
        if self._errors.knows("candidate", candidate):
            return self._errors.of("candidate", candidate)
        if reference.shape != candidate.shape or reference.skipped or candidate.skipped:
            return None
        return sampled_gap(reference, candidate)
