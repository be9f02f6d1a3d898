"""What differs beside named results. They alone are judged, so it is only noted."""

from collections.abc import Iterator, Sequence

import numpy as np

from opdiff._evidence.distances import distance
from opdiff._graph.graph import Graph
from opdiff._graph.results import are_named, results_of
from opdiff._match.links import Links
from opdiff._match.results import ResultPair
from opdiff._ops.numbers import dtype_name
from opdiff._thresholds import NOTICEABLE
from opdiff._trace import Value
from opdiff._trace.schema import BESIDE_NAMES, NONE


def beside_the_results(links: Links, pairs: Sequence[ResultPair]) -> Iterator[str]:
    if not are_named(*links.traces):
        return
    targets = {trace.environment.get("target") for trace in links.traces}
    cast = (pair for pair in pairs if pair.values[0].dtype != pair.values[1].dtype)
    if len(targets) == 1 and (pair := next(cast, None)):
        theirs, own = (dtype_name(value.dtype) for value in pair.values)
        yield f"`{pair.name}` is {own} on the candidate, but {theirs} on the reference"
    if links.traces[1].environment.get(BESIDE_NAMES) == "all":
        return
    judged = {v.label for pair in pairs if all(v.label for v in pair.values) for v in pair.values}
    left, right = map(_written, links.graphs.values())
    unjudged = (name for name in right | left if name not in judged)
    if names := [name for name in unjudged if not _alike(left.get(name), right.get(name))]:
        more = f" and {len(names) - 1:,} more" * (len(names) > 1)
        yield (
            f"Written on one side only, or with other numbers: `{names[0]}`{more}. Only results "
            "are judged, so return or name what matters"
        )


def _written(graph: Graph) -> dict[str, Value]:
    """The last state of each argument, buffer and weight that an op wrote to."""
    values = graph.trace.columns.values
    if not np.any((values["label"] != 0) & (values["writer"] != NONE)):
        return {}
    lasts = (result.value for result in results_of(graph))
    return {value.label: value for value in lasts if value.label and value.writer is not None}


def _alike(left: Value | None, right: Value | None) -> bool:
    apart = distance(left, right) if left and right else None
    return apart is not None and apart.relative < NOTICEABLE
