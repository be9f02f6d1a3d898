"""Compiler bugs from public reports, rewritten as small models with model-labelled culprits.

They are bugs of torch 2.13.0. One that plain torch no longer shows here must be a match.
"""

import runpy

import pytest
import torch
from support import ROOT

import opdiff

CASES = sorted((ROOT / "tests" / "cases" / "compiled").glob("*.py"))


def still_diverges(case):
    def results(backend):
        model, args = case["build"]()
        output = (torch.compile(model, backend=backend) if backend else model)(*args)
        if case["PHASE"] == "backward":
            output.float().sum().backward()
        return output, list(model.buffers()), [p.grad for p in model.parameters()]

    try:
        sides = results(None), results(case["CANDIDATE"].rpartition("+")[2])
        torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-5, equal_nan=True)
    except AssertionError:
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_reported_case_gets_its_op_and_line(path):
    case = runpy.run_path(str(path))
    lines = path.read_text().splitlines()
    marked = [number for number, code in enumerate(lines, 1) if code.endswith("# culprit")]
    targets = case["REFERENCE"], case["CANDIDATE"]

    report = opdiff.run(f"{path}:build", *targets, backward=case["PHASE"] == "backward")

    if not marked or (report.verdict == "match" and not still_diverges(case)):
        assert report.verdict == "match", report
        return
    assert report.verdict == "diverged", report
    assert (report.culprit.cause, report.culprit.side) == ("compiler", "candidate"), report
    assert report.culprit.op in case["CULPRIT_OPS"], report
    assert [report.culprit.source.line] == marked, report
