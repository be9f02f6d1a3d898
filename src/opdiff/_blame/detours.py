"""Two runs that round alike, until one of them passes a value through a narrower dtype."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdiff._findings import SIDES, Finding
from opdiff._findings.wording import percent
from opdiff._graph.graph import Graph
from opdiff._match.links import Links
from opdiff._ops import traits
from opdiff._ops.numbers import dtype_name, unit
from opdiff._trace import Op, Value


def _copies(graph: Graph, value: Value) -> Iterator[tuple[Op, Value]]:
    """The casts and copies that made the value, the latest first, each with what it read."""
    while (op := graph.writer(value)) and traits.role(op) == "move":
        sources = [each for part in graph.writing_parts(value) for each in part.inputs]
        if len(sources) != 1:
            return
        yield op, (value := sources[0])


def detour(links: Links, built_up: Finding) -> Finding:
    """Rounding that builds up is the same on both sides, so their gap begins where they part."""
    first = next(iter(links.differences), None)
    pair = links.pair("candidate", first.candidate_index) if first else None
    if not pair or any(a.dtype != b.dtype for a, b in (*pair.inputs, *pair.outputs)):
        return built_up
    for values in (each for each in pair.inputs if not any(value.skipped for value in each)):
        for side, (own, theirs) in zip(SIDES, (values, values[::-1]), strict=True):
            for op, read in _copies(links.graphs[side], own):
                if _is_rounded(own.peek(), theirs.peek(), read.dtype):
                    message = (
                        f"The runs are identical until the {side} takes this {own} from a copy in "
                        f"{dtype_name(read.dtype)}. In the end, `{built_up.details['result']}` is "
                        f"{percent(min(built_up.details['damage'], 1))} off."
                    )
                    details = {**built_up.details, "how": "narrow copy"}
                    return Finding.at(op, side, "precision", message, details=details)
    return built_up


def _is_rounded(own: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    is_narrower = unit(dtype) > unit(own.dtype) > 0
    return is_narrower and not own.equal(theirs) and own.equal(theirs.to(dtype).to(own.dtype))
