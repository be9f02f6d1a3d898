"""Splits a pair's difference into what the op added and what came in with its inputs."""

import functools
import math

import numpy as np

from opdiff._align.likeness import sample
from opdiff._judge.budget import working_unit
from opdiff._judge.kernels import Check
from opdiff._judge.metrics import relative, same_bytes
from opdiff._judge.pairs import Errors, Pair
from opdiff._ops import traits
from opdiff._trace import Trace, Value


class ErrorTracker:
    def __init__(self, candidate: Trace) -> None:
        self._gaps = np.full(len(candidate), math.nan)  # of the first output, by op
        self._sampled = functools.lru_cache(4096)(_sampled)

    def of(self, pair: Pair, checks: list[Check]) -> Errors:
        gaps = (self._gap(*values) for values in pair.inputs)
        inherited = max((gap for gap in gaps if gap is not None), default=None)
        if len(pair.candidate.output_values) == 1:
            self._gaps[pair.candidate.index] = pair.gap
        known = [c.judgement for c in checks if c.judgement and c.judgement.error is not None]
        if not known:
            return Errors(inherited_error=inherited)
        worse = max(known, key=lambda judgement: (judgement.is_wrong, judgement.error))
        budget = worse.budget
        if budget is None:
            units = (working_unit(value.dtype) for values in pair.outputs for value in values)
            is_exact = traits.is_exact(pair.candidate) and not pair.is_cast
            budget = 0.0 if is_exact else max(units, default=None)
        # An overflow is correct rounding, and yet infinitely far from float64.
        overflows = pair.gap == math.inf != inherited and not pair.other_shape
        return Errors(math.inf if overflows else worse.error, inherited, budget)

    def _gap(self, reference: Value, candidate: Value) -> float | None:
        """As measured where it was written, or else estimated from a few elements."""
        if same_bytes(reference, candidate):
            return 0.0
        if candidate.writer is not None and (gap := float(self._gaps[candidate.writer])) > 0:
            return gap
        if reference.shape != candidate.shape or reference.skipped or candidate.skipped:
            return None
        return self._sampled(reference, candidate)


def _sampled(reference: Value, candidate: Value) -> float:
    a, b = sample(reference), sample(candidate)
    return relative(math.hypot(*(a - b)), max(math.hypot(*a), math.hypot(*b)))
