"""Names the culprit before the rest is judged, where nothing earlier can replace it."""

import copy
import dataclasses
from collections.abc import Mapping

from opdiff._blame.ledger import Ledger, is_weak
from opdiff._blame.rules import Rules
from opdiff._check.kernels import Checks
from opdiff._compare.summary import outcome_of
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Outcome, Side
from opdiff._match.links import Links
from opdiff._match.pairing import Pairing
from opdiff._trace.schema import NONE

_LEFT = "after the first finding"


def outcome_at(
    row: int, links: Links, checks: Mapping[Side, Checks], tolerance: Tolerance, ledger: Ledger
) -> Outcome | None:
    """The links have been walked as far as that row, whose op is suspect.

    Whether a difference between the programs matters is known only from the results. So it is
    None unless the sides have run one program until there.
    """
    for side in () if tolerance.is_given else SIDES:
        indices = getattr(links.rows, side)[:row]
        indices = indices[indices != NONE]
        if (links.graphs[side].have_role("compute") & ~links.linked[side])[indices].any():
            return None
    ledger = copy.deepcopy(ledger)
    Rules(links, checks, Pairing([]), tolerance, ledger).apply_to_first(row)
    if not ledger.findings or is_weak(ledger.findings[0]):
        return None
    ledger.notes.append("The comparison stopped here, so there may be later findings")
    alignment = copy.deepcopy(links.alignment)
    alignment.settle(slice(row + 1, None), _LEFT)
    lengths = {side: len(graph.trace) for side, graph in links.graphs.items()}
    outcome = outcome_of(alignment, ledger, lengths)
    return dataclasses.replace(outcome, differences=links.differences)
