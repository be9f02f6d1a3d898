"""Publicly reported bugs between two implementations, with model-labelled culprits.

In each file, `fixed` computes what `reference` does by other code, and `candidate` has the bug.
"""

import runpy

import pytest
from support import ROOT, assert_match, trace_of

import opdiff

CASES = sorted((ROOT / "tests" / "paths").glob("*.py"))
# In each, a fair rewrite comes just before the fault, and leads to no shared number.
SEEN_AT_ANOTHER_LINE = {
    "clips_every_micro_batch",
    "expert_bias_unweighted",
    "fused_loss_first_upstream",
    "position_grid_axes_swapped",
    "scan_sums_target_chunks",
}


# Without names, one has a further evaluation among its results, and one a step's inner output.
NEEDS_NAMES = {"resume_restarts_ema_warmup", "pooled_prompts_tiled"}


def both_ways():
    for path in CASES:
        is_needed = path.stem in NEEDS_NAMES
        marks = [] if is_needed else pytest.mark.slow
        yield pytest.param(path, True, id=f"{path.stem}-named", marks=marks)
        yield from [pytest.param(path, False, id=path.stem)] * (not is_needed)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("path", "is_named"), list(both_ways()))
def test_the_clean_pair_matches_and_the_bug_is_seen_and_named(path, is_named):
    case = runpy.run_path(str(path))

    def trace(side):
        return trace_of(lambda: opdiff.result("return", case[side]()) if is_named else case[side]())

    reference = trace("reference")
    assert_match(opdiff.compare(reference, trace("fixed")))
    report = opdiff.compare(reference, trace("candidate"))
    # Rounding that moves the results by under 1% is a match that ranks the line first.
    assert report.verdict == ("match" if case.get("SLIGHT") else "diverged"), report
    data = report.to_dict()
    places = [data["culprit"], *map((data["culprit"] or {}).get, ("counterpart", "origin"))]
    sources = [place["source"] for place in [*places, *data["contributions"][:1]] if place]
    is_found = any(source["code"].endswith("# culprit") for source in sources)
    assert is_found == (path.stem not in SEEN_AT_ANOTHER_LINE), report
