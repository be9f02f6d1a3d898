"""Two aligned ops whose outputs may be only sketches."""

import functools
from dataclasses import dataclass

from opdiff._findings import Metrics
from opdiff._judge.estimates import Distance, distance, is_measurable
from opdiff._judge.pairs import Pair, ValuePair


@dataclass(frozen=True, eq=False)
class SketchedPair(Pair):
    """`factors` holds the ratio of the sides' loss scales, where that may lie between them."""

    factors: tuple[float, ...] = (1.0,)

    @functools.cached_property
    def outputs(self) -> list[ValuePair]:
        return [
            (a, b)
            for a, b in self.all_outputs
            if a.shape == b.shape
            and all(is_measurable(v) and v.state == "initialised" for v in (a, b))
        ]

    @functools.cached_property
    def distances(self) -> list[tuple[ValuePair, Distance]]:
        """Of the outputs that are not identical."""
        found = ((values, distance(*values, self.factors)) for values in self.outputs)
        return [(values, apart) for values, apart in found if apart and not apart.is_identical]

    @functools.cached_property
    def differing(self) -> list[tuple[ValuePair, Metrics]]:
        """Only stored tensors have elements to point at."""
        return []

    @property
    def skipped(self) -> str | None:
        is_garbage = any(v.state != "initialised" for values in self.all_outputs for v in values)
        return "uninitialised" if is_garbage and not self.outputs else super().skipped

    @property
    def is_identical(self) -> bool:
        return not (self.distances or self.other_shape)

    @property
    def worst(self) -> tuple[ValuePair, Distance] | None:
        return max(self.distances, key=lambda entry: entry[1].relative, default=None)
