"""Publicly reported bugs between two implementations, with model-labelled culprits.

In each file, `fixed` computes what `reference` does by other code, and `candidate` has the bug.
"""

import runpy

import pytest
from support import ROOT, assert_match, trace_of

import opdiff

CASES = sorted((ROOT / "tests" / "paths").glob("*.py"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_clean_pair_matches_and_the_bug_is_seen(path):
    case = runpy.run_path(str(path))
    reference = trace_of(case["reference"])
    assert_match(opdiff.compare(reference, trace_of(case["fixed"])))
    report = opdiff.compare(reference, trace_of(case["candidate"]))
    if case.get("SLIGHT"):  # rounding that moves the results by under 1%
        line = report.to_dict()["contributions"][0]["source"]["line"]
        assert path.read_text().splitlines()[line - 1].endswith("# culprit")
    else:
        assert report.verdict == "diverged", report
