"""The two forms share no call site, so they are aligned by their values."""

import runpy

import pytest
from faults import planted, scaled
from support import ROOT, assert_match, trace_on

import opdiff

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "bert_aten.py"))


def record(form, mask, fault=None):
    return trace_on(lambda: EXAMPLE["build"](form, mask), "cpu", backward=True, fault=fault)


@pytest.mark.parametrize("mask", EXAMPLE["MASKS"])
def test_aten_form_matches_its_twin(mask):
    report = opdiff.compare(record("modules", mask), record("aten", mask))
    assert_match(report)
    assert report.coverage.compared >= 0.9 * report.coverage.ops, report


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("aten", "erf"),
        ("aten", "exp"),
        ("aten", "rsqrt"),
        ("modules", "gelu"),
        ("modules", "native_layer_norm_backward"),
    ],
)
def test_fault_in_either_form_is_named(form, name):
    mask = next(iter(EXAMPLE["MASKS"]))
    faults = {form: planted(name, scaled(1e-2), call=0)}
    report = opdiff.compare(*(record(each, mask, faults.get(each)) for each in ("modules", "aten")))

    side = "candidate" if form == "aten" else "reference"
    assert [(f.op, f.cause, f.side) for f in report.findings] == [(f"aten.{name}", "kernel", side)]
    assert report.culprit.source.file.endswith("bert_aten.py")


def test_other_mask_is_not_a_match():
    first, second, *_ = EXAMPLE["MASKS"]
    assert opdiff.compare(record("modules", first), record("aten", second)).verdict == "diverged"
