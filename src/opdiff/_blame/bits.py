"""With no tolerance at all: the first op whose bits differ, however the work is laid out.

The twins say which elements are one quantity. Each is then marked with its recorded bits, so that
a quantity which both sides have, and whose marked form only one has, was rounded otherwise.
"""

from collections.abc import Iterator

import numpy as np

from opdiff._check.twin import Start, Twin
from opdiff._findings import Finding, Place
from opdiff._findings.wording import percent
from opdiff._graph.graph import Graph
from opdiff._match.links import Links
from opdiff._match.numbers import Numbers, Sample, sample_of
from opdiff._match.parting import is_plain
from opdiff._ops import traits
from opdiff._trace import Op, Value

_MOST_NUMBERS = 1 << 23
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _marked(exact: Sample, value: Value) -> Sample:
    recorded = value.peek().double().reshape(-1).contiguous().numpy()
    bits = (recorded if exact.places is None else recorded[exact.places]).view(np.uint64)
    marks = ((bits ^ bits >> np.uint64(29)) * _MIXER >> np.uint64(40)) / (1 << 24)
    return exact._replace(numbers=exact.numbers * (1 + marks))


def _outputs(graph: Graph, start: Start, thinning: int) -> Iterator[tuple[Op, Sample, Sample]]:
    twin = Twin(graph, start)
    for op in twin.play(np.flatnonzero(~graph.have_role("view")).tolist()):
        results = traits.result_outputs(op) if traits.role(op) in ("compute", "move") else []
        values = (op.output_values[at] for at in results)
        for value in (each for each in values if is_plain(each) and not _only_copies(op, each)):
            exact = sample_of(twin.read(value), thinning)
            yield op, exact, _marked(exact, value)


def _only_copies(op: Op, value: Value) -> bool:
    dtypes = {each.dtype for each in op.input_values if is_plain(each)}
    return traits.is_exact(op) and dtypes <= {value.dtype}


def _size(graph: Graph) -> int:
    ops = map(graph.trace.__getitem__, np.flatnonzero(graph.have_role("compute")).tolist())
    return sum(value.numel for op in ops for value in op.output_values)


def first_other_bits(links: Links) -> Finding | None:
    graphs, starts = links.graphs, links.leaves.starts()
    thinning = max(map(_size, graphs.values())) // _MOST_NUMBERS + 1
    theirs = list(_outputs(graphs["reference"], starts["reference"], thinning))
    quantities = Numbers([exact for _, exact, _ in theirs], thinning)
    roundings = Numbers([marked for _, _, marked in theirs])
    for op, exact, marked in _outputs(graphs["candidate"], starts["candidate"], thinning):
        is_shared = quantities.look_up(exact).shared.reshape(-1)
        is_shared = is_shared if exact.places is None else is_shared[exact.places]
        flat = Sample((len(marked.numbers),), marked.numbers, None)
        if (differs := is_shared & roundings.look_up(flat).lacking).any():
            own = Numbers([exact._replace(numbers=exact.numbers[differs.numpy()])])
            rivals = (rival for rival, sample, _ in theirs if own.holds_any(sample))
            return _finding(op, next(rivals, None), float(differs.sum() / is_shared.sum()))
    return None


def _elements(op: Op) -> int:
    return op.output_values[0].numel


def _finding(op: Op, rival: Op | None, share: float) -> Finding:
    message = (
        f"It is the first op to round otherwise than the reference does: {percent(share)} of its "
        "elements have other bits, though they are equal in exact arithmetic."
    )
    shapes = [[list(v.shape) for v in each.input_values] for each in (op, rival) if each]
    if rival and rival.name == op.name and _elements(rival) != _elements(op):
        message += (
            f" It is not batch-invariant: it is given {', '.join(map(str, shapes[0]))} here, and "
            f"{', '.join(map(str, shapes[1]))} on the reference."
        )
    details = {"rtol": 0.0, "atol": 0.0, "bit_exact": True}
    counterpart = Place.of(rival, "reference") if rival else None
    return Finding.at(
        op, "candidate", "tolerance", message, details=details, counterpart=counterpart
    )
