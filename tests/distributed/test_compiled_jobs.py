"""Compiled FSDP2 and tensor parallelism against eager, on two gloo ranks."""

import distributed_programs as programs
import pytest
from distributed_support import only_finding, recorded
from support import assert_match, line_of

import opdiff

STYLES = ["fsdp", "tp"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    scenarios = {
        "fsdp": {},
        "fsdp-compiled": {"variant": "compiled"},
        "fsdp-wrong": {"variant": "compiled miscompiled"},
        "tp": {},
        "tp-compiled": {"variant": "compiled", "is_rerun": True},
        "tp-wrong": {"variant": "compiled miscompiled backward"},
        "tp-alone": {"variant": "compiled", "is_rerun": True, "is_alone": True},
    }
    return recorded(tmp_path_factory.mktemp("compiled"), 2, scenarios)


def test_compiled_jobs(jobs):
    """As one test, since each worker of pytest would record the jobs again."""
    for style, op in zip(STYLES, ["aten.gelu", "aten.gelu_backward"], strict=True):
        assert_match(opdiff.compare(jobs / style, jobs / f"{style}-compiled"))
        report = opdiff.compare(jobs / style, jobs / f"{style}-wrong")
        assert only_finding(report) == (1, 0, op, "compiler")
        assert report.culprit.source.line == line_of(programs.Block, "F.gelu")
    alone = opdiff.check(jobs / "tp-alone" / "rank0.h5")
    assert "not every rank was recording" in " ".join(str(alone).split())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_inductor_matches_eager(dtype, tmp_path, inductor):
    scenarios = {style: {"dtype": dtype} for style in STYLES}
    scenarios |= {f"{s}-inductor": {"dtype": dtype, "variant": "compiled inductor"} for s in STYLES}
    recorded(tmp_path, 2, scenarios)
    for style in STYLES:
        assert_match(opdiff.compare(tmp_path / style, tmp_path / f"{style}-inductor"))
