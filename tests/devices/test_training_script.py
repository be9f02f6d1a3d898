"""An unmodified training script, recorded by the command line on the CPU and on an NPU.

Set OPDIFF_TEST_NPU to a Python file that registers another simulated `npu`, to test that one too.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_match, blamed, call_cli

import opdiff
from opdiff._graph.graph import UNINITIALISED

SCRIPT = ROOT / "examples" / "train_transformer.py"
OPTIONS = {
    "tanh": ["--gelu", "tanh"],
    "exact": [],
    "dropout": ["--gelu", "tanh", "--dropout", "0.1"],
    "synced tanh": ["--gelu", "tanh", "--dropout", "0.1"],
    "synced exact": ["--dropout", "0.1"],
}
BACKENDS = [ROOT / "tools" / "simulated_npu", *filter(None, [os.environ.get("OPDIFF_TEST_NPU")])]
# Starting torch takes longer than recording, so one process runs the command for each case.
RECORD_EACH = """
import contextlib, json, sys
from opdiff._cli import main
for sys.argv in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit):
        main()
"""


def arguments(name):
    return ["--sync-rng"] * name.startswith("synced") + [str(SCRIPT), *OPTIONS[name]]


@pytest.fixture(scope="module", params=map(Path, BACKENDS), ids=lambda backend: backend.stem)
def npu_traces(request, tmp_path_factory, run_python):
    folder, backend = tmp_path_factory.mktemp("npu"), request.param
    lines = [
        ["opdiff", "record", "-o", f"{name}.h5", *arguments(name), "--npu", backend.stem]
        for name in OPTIONS
    ]
    done = run_python("-c", RECORD_EACH, json.dumps(lines), folder=folder, path=[backend.parent])
    assert (done.returncode, done.stdout.count("loss")) == (0, len(lines)), done.stderr
    return folder


@pytest.fixture
def compared(npu_traces, capfd, monkeypatch):
    def compare(name):
        call_cli(capfd, monkeypatch, "record", "-o", "cpu.h5", *arguments(name))
        assert not hasattr(torch, "npu")
        return opdiff.compare("cpu.h5", npu_traces / f"{name}.h5")

    return compare


def test_tanh_gelu_matches_with_every_computing_op_judged(compared, npu_traces):
    report = compared("tanh")
    assert_match(report)
    assert report.coverage.compared > 0.95 * report.coverage.ops
    assert report.coverage.skipped.keys() == {UNINITIALISED}  # allocations
    assert not report.coverage.not_replayed
    with opdiff.open(npu_traces / "tanh.h5") as trace:
        sources = {op.name: op.source.code for op in trace if op.source}
        assert trace.steps >= 3
    assert {"aten.matmul", "aten.matmul_backward", "aten._foreach_lerp_"} <= sources.keys()
    for name in ("npu.npu_fusion_attention_v3", "npu.npu_fusion_attention_grad_v3"):
        assert "F.scaled_dot_product_attention" in sources[name]


def test_exact_gelu_is_a_kernel_fault_at_its_line(compared):
    report = compared("exact")
    assert blamed(report) == ("aten.gelu", "kernel")
    assert (report.culprit.side, report.culprit.module) == ("candidate", "blocks.0")
    assert "F.gelu(" in report.culprit.source.code
    assert [finding.op for finding in report.findings] == ["aten.gelu", "aten.gelu_backward"]
    assert "TORCH_NPU_USE_COMPATIBLE_IMPL=1" in str(report)


def test_dropout_is_random_at_its_line(compared):
    (finding,) = compared("dropout").findings
    assert (finding.op, finding.cause) == ("aten.native_dropout", "random")
    assert "F.dropout(" in finding.source.code


def test_synchronised_dropout_matches(compared):
    assert_match(compared("synced tanh"))


def test_the_gelu_fault_is_still_found_beside_synchronised_dropout(compared):
    report = compared("synced exact")
    assert [(finding.op, finding.cause) for finding in report.findings] == [
        ("aten.gelu", "kernel"),
        ("aten.gelu_backward", "kernel"),
    ]
