"""Follows the operand that sets a source apart back to the line that made it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from opdiff._findings import Place, Side
from opdiff._findings.wording import other
from opdiff._graph.graph import Graph
from opdiff._match.links import Links
from opdiff._match.parting import Numbers, Parting, Source, only_moves
from opdiff._ops.numbers import is_inexact
from opdiff._trace import Op, Value

_SHOWN = 8  # elements
_FURTHEST = 64  # values that go into one position, mask or table

Roots = list[tuple[Op, Value]] | None


class Origin(NamedTuple):
    place: Place
    sentence: str


def origin_of(links: Links, parting: Parting, side: Side, source: Source) -> Origin | None:
    """None where that is the source's own line."""
    found = _origins(links, parting, side, source)
    return next((each for each in found if each.place.source != source.op.source), None)


def _origins(links: Links, parting: Parting, side: Side, source: Source) -> Iterator[Origin]:
    """The likeliest first."""
    graph, rival = links.graphs[side], other(side)
    theirs = Numbers([used for _, used in _operands(parting, rival, parting.sources[rival])])
    odd = [value for value, used in _operands(parting, side, [source]) if theirs.lacks(used).any()]
    for value in dict.fromkeys([*odd, *source.used]):
        for op, root in _roots(graph, value, {}) or ():
            if _is_its_own(links, side, root):
                shown = f", which is {_text(root)}" if root.numel <= _SHOWN else ""
                sentence = f"An operand goes back to the {root}{shown}, made at {_where(op)}."
                yield Origin(Place.of(op, side), f"{sentence} The {rival} has no such tensor.")
    makers = [graph.writer(graph.route(value).base) for value in odd or source.used]
    for maker in sorted(filter(None, makers), key=lambda op: -op.index):
        if only_moves(maker) and not links.linked[side][maker.index]:
            sentence = (
                f"If it is as meant, {maker.name} at {_where(maker)} has misplaced its operand."
            )
            yield Origin(Place.of(maker, side), sentence)
        elif len(odd) == 1 and parting.sources[rival] and maker.rng is None:
            sentence = (
                f"The {rival} also has the operand from {_where(maker)}, but uses it otherwise."
            )
            yield Origin(Place.of(maker, side), sentence)


def _where(op: Op) -> object:
    return op.user_source or op.source


def _text(value: Value) -> str:
    items = value.peek().flatten().tolist()
    return ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in items)


def _operands(
    parting: Parting, side: Side, sources: Iterable[Source]
) -> Iterator[tuple[Value, Tensor]]:
    """The numbers that the sources' wrong outputs were made from."""
    for value, mask in (each for source in sources for each in source.used.items()):
        if value.dtype.is_floating_point and not value.skipped and mask.any():
            yield value, parting.twins[side].read(value)[mask]


def _roots(graph: Graph, value: Value, seen: dict[Value, Roots]) -> Roots:
    """What a position, a mask or a table was made from. None for a tensor that needs data."""
    if value in seen or len(seen) > _FURTHEST:
        return seen.get(value)
    seen[value] = None
    parts = graph.writing_parts(value)
    if not (inputs := [each for part in parts for each in part.dependencies]):
        seen[value] = _as_root(graph, value)
        return seen[value]
    found = {each: _roots(graph, each, seen) for each in inputs}
    has_indices = any(own is not None and not is_inexact(each.dtype) for each, own in found.items())
    # A lookup in a learned table is set apart by its indices.
    if None not in found.values() or (has_indices and only_moves(parts[0].op)):
        seen[value] = [root for own in found.values() for root in own or ()]
    return seen[value]


def _as_root(graph: Graph, value: Value) -> Roots:
    base = graph.route(value).base
    if op := graph.writer(base):
        return None if op.rng is not None and is_inexact(base.dtype) else [(op, base)]
    literals = graph.trace.named("aten.lift_fresh")  # as from `torch.tensor`
    if op := next((op for op in literals if op.input_values[0].storage == base.storage), None):
        return [(op, base)]
    return None if is_inexact(base.dtype) and len(base.shape) > 1 else []


def _is_its_own(links: Links, side: Side, value: Value) -> bool:
    """Constants such as zeros say nothing, however many of them there are."""
    if value.skipped or (value.numel > 1 and len(value.peek().unique()) == 1):
        return False
    theirs = (v for op in links.graphs[other(side)].trace for v in op.output_values)
    return not any(each.content_hash == value.content_hash for each in theirs)
