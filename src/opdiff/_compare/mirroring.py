"""Says the same outcome with the sides' names exchanged."""

import dataclasses
import re
from collections.abc import Mapping
from copy import copy
from typing import Any, TypeVar

from opdiff._findings import SIDES, Finding, Metrics, Outcome
from opdiff._findings.wording import other

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")
_OTHER: dict[Any, Any] = {side: other(side) for side in SIDES}
# With its article, so that a file or a parameter of that name is left alone.
_SIDE = re.compile(r"(?<=\b[Tt]he )(reference|candidate)\b(?![./]\w)")


def swapped(items: Mapping[_Key, _Item]) -> dict[_Key, _Item]:
    """Keys other than the sides keep their items."""
    found = {_OTHER.get(key, key): item for key, item in items.items()}
    return {key: found[key] for key in (*items, *found) if key in found}


def _reworded(text: str) -> str:
    return _SIDE.sub(lambda match: _OTHER[match[0]], text)


def _across(item: Any) -> Any:
    return item and dataclasses.replace(item, side=other(item.side))


def _metrics(metrics: Metrics) -> Metrics:
    return dataclasses.replace(
        metrics,
        worst_reference=metrics.worst_candidate,
        worst_candidate=metrics.worst_reference,
        reference_nans=metrics.candidate_nans,
        candidate_nans=metrics.reference_nans,
        reference_infinities=metrics.candidate_infinities,
        candidate_infinities=metrics.reference_infinities,
    )


def _finding(finding: Finding) -> Finding:
    return dataclasses.replace(
        finding,
        side=other(finding.side),
        message=_reworded(finding.message),
        metrics=finding.metrics and _metrics(finding.metrics),
        details=swapped(finding.details),
        counterpart=_across(finding.counterpart),
        origin=_across(finding.origin),
    )


def mirrored(outcome: Outcome) -> Outcome:
    """For one that lists no pairs of ops, as that of a job against a single process."""
    alignment = copy(outcome.alignment)
    alignment.reference, alignment.candidate = alignment.candidate, alignment.reference
    return dataclasses.replace(
        outcome,
        findings=tuple(map(_finding, outcome.findings)),
        trace_lengths=swapped(outcome.trace_lengths),
        doubts=tuple(map(_reworded, outcome.doubts)),
        notes=tuple(map(_reworded, outcome.notes)),
        unpaired=tuple(map(_across, outcome.unpaired)),
        contributions=tuple(map(_across, outcome.contributions)),
        basis=_reworded(outcome.basis),
        alignment=alignment,
    )
