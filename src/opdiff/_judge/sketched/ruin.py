"""Every op may stay within what its inputs explain, and a result still be lost to rounding.

Only the first step is held to this. Later ones start from weights that have drifted.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opdiff._findings import SIDES, Estimate, Finding
from opdiff._judge.estimates import Distance, described, rms_of
from opdiff._judge.ledger import Ledger
from opdiff._judge.lineage import on_sides
from opdiff._judge.precision import RUINED
from opdiff._judge.results import ResultPair
from opdiff._judge.sketched.automatic import AutomaticJudge
from opdiff._judge.sketched.bounds import kind_of
from opdiff._judge.sketched.jumps import Excess, overflow
from opdiff._judge.sketched.pairs import SketchedPair
from opdiff._judge.sketched.results import Measured, joint_gap, length_of
from opdiff._ops import sensitivity, traits
from opdiff._ops.numbers import is_inexact, unit

_RUINED_GRADIENTS = 0.9  # they are noisy in healthy low-precision training
_NOISE = 1e-2  # beside the narrower side's, the wider side's size when the truth is zero


def judge_ruin(
    judge: AutomaticJudge,
    results: Measured,
    differing: Sequence[Estimate],
    pair_behind: Callable[[Estimate], SketchedPair],
    ledger: Ledger,
) -> None:
    known = [(result, apart) for result, apart in results if apart]
    step = min((result.step for result, _ in known), default=0)
    first = [(result, apart) for result, apart in known if result.step == step]
    for result, apart, is_grave in _ruined(first):
        before = judge.departures.flows["candidate"].ancestors([result.values[1]], lambda _: True)
        indices = {part.op.index for part in before}
        bar = min(apart.relative, 1) / 4
        far = (
            row for row in differing if row.candidate_index in indices and row.relative_l2 >= bar
        )
        if pair := next(map(pair_behind, far), None):
            finding = _underflow(judge, pair, result, apart)
            if finding or (is_grave and (finding := _blame(judge, pair, result, apart, ledger))):
                ledger.add(finding)
                return
    if flip := judge.first_flip:
        where = f"{flip.candidate.name} at {flip.candidate.source}"
        ledger.notes.append(f"Rounding decides a near tie in {where}, and the sides choose apart")


def _ruined(
    results: list[tuple[ResultPair, Distance]],
) -> Iterator[tuple[ResultPair, Distance, bool]]:
    """One gradient that is far off is grave only if it leaves them all so, taken together."""
    gradients = [entry for entry in results if entry[0].kind == "gradient"]
    is_grave = bool(gradients) and joint_gap(gradients) > _RUINED_GRADIENTS
    gradients.sort(key=lambda entry: -length_of(*entry) * entry[1].relative)
    yield from ((r, d, True) for r, d in results if r.kind != "gradient" and d.relative > RUINED)
    yield from ((r, d, is_grave) for r, d in gradients if d.relative > RUINED)


def _outcome(result: ResultPair, apart: Distance) -> str:
    return f"In the end, the sides' values of {result.name} {described(*result.values, apart)}."


def _underflow(
    judge: AutomaticJudge, pair: SketchedPair, result: ResultPair, apart: Distance
) -> Finding | None:
    """A sum can be tiny because it cancels, so only a cast or a product counts."""
    assert pair.worst is not None
    values = pair.worst[0]
    narrow = [value.dtype == torch.float16 for value in values]
    scales = traits.role(pair.candidate) == "move" or kind_of(pair.candidate) in sensitivity.SCALING
    if not scales or sum(narrow) != 1:
        return None
    wide = narrow.index(False)
    size = rms_of(judge.departures.flows[SIDES[wide]].trace, values[wide])
    if not 0 < size < torch.finfo(torch.float16).tiny:
        return None
    message = f"The result underflows float16. {_outcome(result, apart)}"
    details = {"how": "underflow", "estimate": apart.to_dict()}
    return Finding.at(pair.ops[1 - wide], SIDES[1 - wide], "precision", message, details=details)


def _blame(
    judge: AutomaticJudge, pair: SketchedPair, result: ResultPair, apart: Distance, ledger: Ledger
) -> Finding | None:
    """`pair` is the first on the way to the result whose outputs are far apart."""
    assert pair.worst is not None
    flows, outcome = judge.departures.flows, _outcome(result, apart)
    details: dict[str, Any] = {"estimate": apart.to_dict()}
    flip = judge.first_flip
    if flip and judge.departures.lineage.rerouted.reaches(on_sides(result.values)):
        message = f"A flipped choice: rounding decides a near tie here. {outcome}"
        details["how"] = "flipped choice"
        return Finding.at(flip.candidate, "candidate", "precision", message, details=details)
    values, gap = pair.worst
    if finding := overflow(flows, pair, Excess(values, gap, 0.0), outcome):
        return finding
    if _is_noise(judge, pair, result):
        where = f"{pair.candidate.name} at {pair.candidate.source}"
        ledger.notes.append(f"{where} cancels to rounding noise, and so {result.name} is noise")
        return None
    message = (
        f"Rounding differences grow until here the outputs {described(*values, gap)}. {outcome}"
    )
    return Finding.at(pair.candidate, "candidate", "tolerance", message, details=details)


def _is_noise(judge: AutomaticJudge, pair: SketchedPair, result: ResultPair) -> bool:
    """Whether the op's result is zero in exact arithmetic, as a softmax's summed gradient is."""
    assert pair.worst is not None
    values, gap = pair.worst
    if not (is_inexact(values[0].dtype) and RUINED < gap.relative <= 4):
        return False
    if values[0].dtype == values[1].dtype:
        return result.kind == "gradient" or pair.candidate.phase == "backward"
    sizes = [rms_of(judge.departures.flows[side].trace, value) for side, value in on_sides(values)]
    wide = int(unit(values[1].dtype) < unit(values[0].dtype))
    return sizes[wide] < _NOISE * sizes[1 - wide] or not sizes[1 - wide]
