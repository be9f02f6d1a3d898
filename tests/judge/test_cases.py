"""Divergences from public reports, rewritten as small models with model-labelled culprits."""

import runpy

import pytest
from support import ROOT, trace_on

import opdiff

CASES = sorted((ROOT / "tests" / "cases").glob("*.py"))


@pytest.mark.parametrize("swapped", [False, True], ids=["as-reported", "swapped"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_reported_case_gets_its_op_and_line(path, swapped):
    case = runpy.run_path(str(path))
    lines = path.read_text().splitlines()
    marked = [number for number, code in enumerate(lines, 1) if code.endswith("# culprit")]
    targets = [case["REFERENCE"], case["CANDIDATE"]][:: -1 if swapped else 1]
    backward = case["PHASE"] == "backward"

    report = opdiff.compare(*(trace_on(case["build"], t, backward=backward) for t in targets))

    if not marked:
        assert report.verdict == "match", report
        return
    assert report.verdict == "diverged", report
    assert report.culprit.op in case["CULPRIT_OPS"], report
    assert [report.culprit.source.line] == marked, report
    assert report.culprit.side == ("reference" if swapped else "candidate"), report
