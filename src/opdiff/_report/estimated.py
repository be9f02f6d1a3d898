"""The report of a comparison that rests on sketches."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdiff._judge.sketched import SketchedOutcome
from opdiff._judge.wording import number
from opdiff._report.report import Report, plain
from opdiff._report.sentences import Context
from opdiff._report.text import table
from opdiff._report.zoom import zoom_advice, zoom_of


class EstimatedReport(Report):
    """Its `to_dict()` has `estimates` where that of two full traces has `differences`."""

    def to_dict(self) -> dict[str, Any]:
        assert isinstance(self._outcome, SketchedOutcome)
        estimates = list(map(plain, self._outcome.estimates))
        return super().to_dict() | {"estimates": estimates, "zoom": zoom_of(self)}

    @property
    def _context(self) -> Context:
        assert isinstance(self._outcome, SketchedOutcome)
        return super()._context._replace(advice=zoom_advice(self._outcome, self.traces))


def estimate_table(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Every pair that is not identical, from the `estimates` of `to_dict()`."""
    cells = [["op", "name", "module", "relative L2, estimated", "at least", "at most"]]
    for row in rows:
        figures = (number(float(row[name])) for name in ("relative_l2", "low", "high"))
        cells.append([str(row["candidate_index"]), row["op"], row["module"], *figures])
    return table(cells, "")
