"""All that the page is given of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opdiff._findings import Outcome, Side
from opdiff._report.parts import Part
from opdiff._report.sentences import Context

if TYPE_CHECKING:
    from opdiff._report.page.cards import Figure


@dataclass(frozen=True, slots=True)
class Subject:
    outcome: Outcome
    context: Context
    environments: Mapping[Side, Mapping[str, Any]]
    parts: Sequence[Part]
    figures: Sequence["Figure | str"]  # drawn by a runner before it deleted the traces
