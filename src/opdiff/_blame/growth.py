"""`precision` where nothing can be rerun: names the op at which the sides' estimated gap grows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opdiff._blame import symptoms
from opdiff._blame.damage import (
    by_step,
    first_far_apart,
    gaps_before,
    lost_updates,
    outputs_among,
    ruins,
    weighed_gap,
)
from opdiff._blame.jumps import overflow
from opdiff._blame.ledger import Ledger
from opdiff._evidence.bounds import kind_of
from opdiff._evidence.distances import SPREAD, described, estimate_details, rms_of
from opdiff._evidence.rounding import coarsest_unit
from opdiff._findings import Finding
from opdiff._findings.wording import percent
from opdiff._graph.results import Result
from opdiff._graph.versions import on_sides
from opdiff._match.jumps import Excess
from opdiff._match.links import Links
from opdiff._match.pairs import Pair
from opdiff._match.results import ResultPair, paired
from opdiff._ops import sensitivity, traits
from opdiff._ops.numbers import is_inexact, unit
from opdiff._thresholds import DOMINANT, NOTICEABLE, RUINED, UNRELATED

_NOISE = 1e-2  # beside the narrower side's, the wider side's size when the truth is zero


def harm_by_estimate(links: Links, results: Sequence[ResultPair], ledger: Ledger) -> list[Finding]:
    for step in ruins(links.graphs, results):
        for result, is_grave in step:
            index = first_far_apart(links, result, min(result.gap, 1) / 4)
            pair = None if index is None else links.pair("candidate", index)
            if pair and (found := _underflow(links, pair, result)):
                return [found]
            if is_grave and (found := _blame(links, pair, result, ledger)):
                return [found]
    graph = links.graphs["candidate"]
    if updates := lost_updates([*results, *_dumped_weights(links)]):
        weight = updates.values[1]
        op = graph.writer(weight) or next(op for op in graph.trace if weight in op.input_values)
        facts = f"The sides' updates to {updates.name} differ by over {percent(RUINED)}."
        message, details = f"{facts} {_outcome(updates)}", _details(updates, symptoms.ACCUMULATED)
        return [Finding.at(op, "candidate", "precision", message, details=details)]
    first = next(iter(by_step(results).values()), [])
    outputs = (result for result in outputs_among(first) if is_inexact(result.values[1].dtype))
    gaps = {result: weighed_gap(links.graphs, result) for result in outputs}
    worst = max(gaps, key=gaps.__getitem__, default=None)
    found = _sudden(links, worst) if worst and gaps[worst] > NOTICEABLE else None
    return [found] if found else []


def _dumped_weights(links: Links) -> Iterator[ResultPair]:
    """A dump shows an update only as the weight that the next step reads."""
    for start, values in links.leaves.updates() if links.graphs["candidate"].has_gaps else ():
        a, b = (Result(start.label, "weight", 0, value, start=start) for value in values)
        yield paired(links.graphs, a, b, "values")


def _outcome(result: ResultPair) -> str:
    assert result.apart is not None
    return (
        f"In the end, the sides' values of {result.name} {described(*result.values, result.apart)}."
    )


def _details(result: ResultPair, how: str) -> dict[str, Any]:
    return {"how": how, "result": result.name} | (
        estimate_details(result.apart) if result.apart else {}
    )


def _underflow(links: Links, pair: Pair, result: ResultPair) -> Finding | None:
    """A sum can be tiny because it cancels, so only a cast or a product counts."""
    assert pair.worst is not None
    values = pair.worst[0]
    narrow = [value.dtype == torch.float16 for value in values]
    scales = traits.role(pair.candidate) == "move" or kind_of(pair.candidate) in sensitivity.SCALING
    if not scales or sum(narrow) != 1:
        return None
    wide = narrow.index(False)
    if not 0 < rms_of(links.traces[wide], values[wide]) < torch.finfo(torch.float16).tiny:
        return None
    message = f"The result underflows float16. {_outcome(result)}"
    side, op = pair.sides[1 - wide]
    return Finding.at(op, side, "precision", message, details=_details(result, "underflow"))


def _blame(links: Links, pair: Pair | None, result: ResultPair, ledger: Ledger) -> Finding | None:
    """`pair` is the first on the way to the result whose outputs are far apart."""
    at = result.values[1].writer
    if at is not None and links.rerouted[at] and links.first_rerouting <= at:
        flip = links.pair("candidate", links.first_rerouting)
        assert flip is not None
        return symptoms.flipped_choice(
            flip, f"the {result.name} ends up different", result=result.name
        )
    if pair is None or pair.worst is None:
        op = links.graphs["candidate"].trace[at or 0]
        return symptoms.accumulated("candidate", op, result, result.gap)
    values, gap = pair.worst
    if found := overflow(links.graphs, pair, Excess(values, gap, 0.0), _outcome(result)):
        return found
    if _is_noise(links, pair, result):
        where = f"{pair.candidate.name} at {pair.candidate.source}"
        ledger.notes.append(f"{where} cancels to rounding noise, and so {result.name} is noise")
        return None
    return _grown(pair, result)


def _grown(pair: Pair, result: ResultPair) -> Finding:
    assert pair.worst is not None
    values, gap = pair.worst
    message = f"Rounding differences grow until here the outputs {described(*values, gap)}. "
    message += _outcome(result)
    return Finding.at(
        pair.candidate, "candidate", "tolerance", message, details=estimate_details(gap)
    )


def _is_noise(links: Links, pair: Pair, result: ResultPair) -> bool:
    """Whether the result is zero in exact arithmetic, as a softmax's summed gradient is.

    Then the first op to be far apart is wholly so, and noise is as small as its dtype is fine.
    """
    assert pair.worst is not None
    values, gap = pair.worst
    if not (is_inexact(values[0].dtype) and UNRELATED < gap.relative <= 4):
        return False
    if values[0].dtype == values[1].dtype:
        return pair.candidate.phase == "backward"
    sizes = [rms_of(links.graphs[side].trace, value) for side, value in on_sides(values)]
    wide = int(unit(values[1].dtype) < unit(values[0].dtype))
    return sizes[wide] < _NOISE * sizes[1 - wide] or not sizes[1 - wide]


def _sudden(links: Links, result: ResultPair) -> Finding | None:
    """An op at which the sides' gap goes from small to about what it ends as."""
    before = 0.0
    for index, gap in gaps_before(links, result):
        if gap >= result.gap / SPREAD:
            pair = links.pair("candidate", index)
            floor = max(before, coarsest_unit(*pair.ops) if pair else 0.0)
            return _grown(pair, result) if pair and result.gap > SPREAD * DOMINANT * floor else None
        before = max(before, gap)
    return None
