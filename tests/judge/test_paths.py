"""Publicly reported bugs between two implementations, with model-labelled culprits.

In each file, `fixed` computes what `reference` does by other code, and `candidate` has the bug.
"""

import runpy

import pytest
from support import ROOT, assert_match, trace_of

import opdiff

CASES = sorted((ROOT / "tests" / "paths").glob("*.py"))
SEEN_AT_ANOTHER_LINE = {"scan_sums_target_chunks"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_clean_pair_matches_and_the_bug_is_seen_and_named(path):
    case = runpy.run_path(str(path))
    reference = trace_of(case["reference"])
    assert_match(opdiff.compare(reference, trace_of(case["fixed"])))
    report = opdiff.compare(reference, trace_of(case["candidate"]))
    # Rounding that moves the results by under 1% is a match that ranks the line first.
    assert report.verdict == ("match" if case.get("SLIGHT") else "diverged"), report
    data = report.to_dict()
    places = [data["culprit"], *map((data["culprit"] or {}).get, ("counterpart", "origin"))]
    sources = [place["source"] for place in [*places, *data["contributions"][:1]] if place]
    is_named = any(source["code"].endswith("# culprit") for source in sources)
    assert is_named == (path.stem not in SEEN_AT_ANOTHER_LINE), report
