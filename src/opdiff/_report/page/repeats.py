"""Finds the rows in which a finding recurs. A finding itself knows only how many there are."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from opdiff._findings import Finding
from opdiff._report.rows import Rows
from opdiff._trace.schema import NONE, PHASES, Table


def first_rows(rows: Rows, findings: Sequence[Finding]) -> Table:
    """For each repeat, the row of its finding. -1 for any other row."""
    firsts = np.full(len(rows), NONE)
    for finding, row in zip(findings, rows.of_finding, strict=True):
        if finding.count > 1:
            # A guess is taken only if it holds just as many ops as the judge counted.
            guesses = (each for each in _guesses(rows, finding, row) if len(each) == finding.count)
            for found in guesses:
                if found[0] == row:
                    firsts[found[1:]] = row
                    break
    return firsts


def _guesses(rows: Rows, finding: Finding, first: int) -> Iterator[Table]:
    outline, column = rows.outline(finding.side), functools.partial(rows.ops, finding.side)
    later = (np.arange(len(rows)) >= first) & (column("name") != NONE)
    if finding.cause == "random":
        yield np.flatnonzero(later & (column("rng") != 0) & (rows.figures["relative_l2"] != 0))
        return
    names, modules, sites = column("name"), column("module"), column("site")
    alike = later & (names == names[first]) & (column("phase") == PHASES.index(finding.phase))
    inside = [n for n in np.unique(modules[alike]).tolist() if outline.string(n) in finding.modules]
    alike &= np.isin(modules, inside)
    lines = [n for n in np.unique(sites[alike]).tolist() if outline.source(n) == finding.source]
    alike &= np.isin(sites, lines)
    differs = alike & (rows.figures["relative_l2"] != 0)
    yield np.flatnonzero(alike & (rows.figures["own_error"] > rows.figures["budget"]))
    yield np.flatnonzero(differs)
    yield np.flatnonzero(alike)
    if finding.cause == "input":  # a weight is named once, however often it is used
        yield np.flatnonzero(differs)[np.sort(np.unique(modules[differs], return_index=True)[1])]
