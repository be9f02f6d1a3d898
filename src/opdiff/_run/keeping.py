"""Where a runner's two traces go, and for how long."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from opdiff._findings import SIDES, Side
from opdiff._report import Report
from opdiff._report.report import keep_figures
from opdiff._trace.writer import check_destination


def kept_unless_matching(
    keep: Path | None, overwrite: bool, compare: Callable[[dict[Side, Path]], Report]
) -> Report:
    """In `keep` they always stay."""
    for side in SIDES:
        if keep:
            check_destination(keep / f"{side}.h5", overwrite)
    folder = keep or Path(tempfile.mkdtemp(prefix="opdiff-"))
    report = None
    try:
        report = compare({side: folder / f"{side}.h5" for side in SIDES})
        if keep is None and report.verdict == "match":
            keep_figures(report)
        return report
    finally:
        if keep is None and (report is None or report.verdict == "match"):
            shutil.rmtree(folder, ignore_errors=True)
            if report:
                report.traces.clear()
