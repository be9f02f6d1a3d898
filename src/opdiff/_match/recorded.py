"""Holds results against each other by their recorded values, where there are to be no twins."""

import functools
from collections.abc import Hashable, Mapping

import numpy as np

from opdiff._evidence.distances import Distance, distance, is_close, is_measurable, sketched_source
from opdiff._evidence.likeness import distances
from opdiff._evidence.metrics import Tolerance, measure
from opdiff._findings import SIDES, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._graph.versions import on_sides
from opdiff._match.estimating import Estimator
from opdiff._match.links import Links
from opdiff._match.pairs import ValuePair
from opdiff._trace import Value
from opdiff._trace.schema import Table


def result_distance(
    graphs: Mapping[Side, Graph], values: ValuePair, factor: float
) -> Distance | None:
    """A result may be a view that has no sketch, of a tensor that has one."""
    if apart := distance(*values, (factor,)):
        return apart
    a, b = (sketched_source(graphs[side].trace, value) for side, value in on_sides(values))
    is_alike = values[0].layout.strides == values[1].layout.strides and a.strides == b.strides
    return distance(a, b, (factor,)) if is_alike and a.numel == values[0].numel else None


class Recorded:
    """By the tolerance, if one is given, and otherwise by what the estimator allows."""

    def __init__(
        self,
        links: Links,
        scales: Mapping[Value, float],
        tolerance: Tolerance,
        estimator: Estimator | None,
    ) -> None:
        self._links, self._scales = links, scales
        self._tolerance, self._estimator = tolerance, estimator

    def features(self, value: Value) -> Table | None:
        sketch = value.sketch()
        if sketch is None:
            return None
        found: Table = sketch.projection[::9].astype(float).clip(-1e100, 1e100)
        return found / self._scales.get(value, 1.0)

    def agree(self, values: ValuePair) -> bool:
        left, right = (self._scales.get(value, 1.0) for value in values)
        if (apart := result_distance(self._links.graphs, values, right / left)) is None:
            return False
        if self._estimator:
            return self._estimator.explains(values, apart)
        if left != right and apart.is_exact and not apart.is_identical:
            unscaled = values[0].peek() / left, values[1].peek().reshape(values[0].shape) / right
            return not measure(*unscaled, self._tolerance).share_off
        return is_close(values, apart, self._tolerance)

    def is_shared(self, side: Side, value: Value) -> bool:
        if value.writer is None or self._links.linked[side][value.writer]:
            return True
        if self._estimator and self._estimator.is_shared(side, value):
            return True
        rivals = self._outputs[other(side)].get(self._key(side, value), [])
        nearest = distances([value], rivals)[0].argsort()[:2] if rivals else ()
        pairs = ((value, rivals[at])[:: 1 if side == "reference" else -1] for at in nearest)
        return any(self.agree((a, b)) for a, b in pairs)

    def _key(self, side: Side, value: Value) -> Hashable:
        step = self._links.graphs[side].trace.step_before((value.writer or 0) + 1)
        return value.numel, step * self._links.have_the_same_steps

    @functools.cached_property
    def _outputs(self) -> dict[Side, dict[Hashable, list[Value]]]:
        found: dict[Side, dict[Hashable, list[Value]]] = {side: {} for side in SIDES}
        for side, graph in self._links.graphs.items():
            for index in np.flatnonzero(graph.have_role("compute")).tolist():
                for value in filter(is_measurable, graph.trace[index].output_values):
                    found[side].setdefault(self._key(side, value), []).append(value)
        return found
