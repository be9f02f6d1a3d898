"""Traces from the simulated NPU, compared in a process that has no such device."""

import json
from pathlib import Path

import pytest
import torch
from devices import npu_programs as programs
from devices.cuda_sequence import ATTENTION, as_on_cuda
from faults import scaled
from support import assert_match, blamed, line_of

import opdiff


@pytest.fixture(scope="module")
def folder(tmp_path_factory, run_python):
    recorded = tmp_path_factory.mktemp("npu")
    done = run_python(programs.__file__, recorded)
    assert done.returncode == 0, done.stderr
    return recorded


@pytest.fixture
def compared(folder):
    def compare(function, *options):
        assert not hasattr(torch, "npu")
        name = programs.name_of(function, *options)
        return opdiff.compare(programs.record(name, "cpu", Path()), folder / f"{name}.npu.h5")

    return compare


def causes(report):
    return [(finding.op, finding.cause) for finding in report.findings]


def notes(report):
    return " ".join(report.to_dict()["notes"])


def assert_judged(report):
    assert_match(report)
    assert not report.coverage.not_replayed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("how", ["causal", "boolean", "additive", "grouped"])
def test_sdpa_matches(compared, how, dtype):
    assert_judged(compared(programs.sdpa, how, dtype))


def test_dropout_inside_attention_is_random(compared, folder):
    report = compared(programs.sdpa, "dropout", "float32")
    assert causes(report) == [("npu.npu_fusion_attention_v3", "random")]
    alone = opdiff.check(folder / "sdpa-dropout-float32.npu.h5")
    assert_match(alone)
    assert alone.coverage.skipped["dropout inside the kernel"] == 1


@pytest.mark.parametrize("layout", ["BNSD", "BSH", "SBH"])
def test_attention_ported_to_any_layout_matches(compared, layout):
    assert_judged(compared(programs.ported_attention, layout))


@pytest.mark.parametrize(
    ("slip", "op", "cause"),
    [
        ("no scale", "npu.npu_fusion_attention", "argument"),
        ("no mask", "npu.npu_fusion_attention", "structure"),
        ("inverted mask", "npu.npu_fusion_attention", "structure"),
        ("wrong kernel", "npu.npu_fusion_attention", "kernel"),
        ("wrong backward", "npu.npu_fusion_attention_grad", "kernel"),
    ],
)
def test_slip_in_ported_attention_is_the_only_finding(compared, slip, op, cause):
    assert causes(compared(programs.ported_attention, slip)) == [(op, cause)]


def test_paired_ops_are_not_taken_to_mean_the_same(compared):
    assert causes(compared(programs.one_line_for_both)) == [
        ("npu.npu_fusion_attention", "structure")
    ]


@pytest.mark.parametrize("name", programs.FUSED)
def test_fused_op_matches_its_composition_unless_it_is_wrong(compared, name):
    for dtype in ("float32", "bfloat16"):
        assert_judged(compared(programs.fused, name, dtype))
    for how, op in (("forward", f"npu.npu_{name}"), ("backward", f"npu.npu_{name}_backward")):
        assert causes(compared(programs.fused, name, how)) == [(op, "kernel")]


def test_fused_norm_with_another_epsilon_diverges(compared):
    assert compared(programs.other_epsilon).culprit.op == "npu.npu_rms_norm"


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (programs.matmuls, "aten.matmul_backward"),
        (programs.adamw, "npu.npu_apply_adam_w"),
        (programs.private_format, "aten.tanh"),
    ],
)
def test_program_matches_until_a_kernel_is_wrong(compared, function, op):
    report = compared(function, "right")
    assert_judged(report)
    assert "unpaired" not in report.coverage.skipped
    assert causes(compared(function, "wrong")) == [(op, "kernel")]


@pytest.mark.parametrize(
    "call",
    [
        (programs.autocast,),
        (programs.inference,),
        (programs.asynchronous_copy,),
        (programs.learned_positions, "rotary"),
        (programs.learned_positions, "attention"),
    ],
    ids=lambda call: programs.name_of(*call),
)
def test_healthy_program_matches(compared, call):
    report = compared(*call)
    assert_judged(report)
    assert "opaque_write" not in str(report)


def test_dropout_is_judged_by_its_own_packed_mask(compared):
    assert causes(compared(programs.dropout, "right")) == [("aten.native_dropout", "random")]
    assert blamed(compared(programs.dropout, "unscaled")) == ("aten.native_dropout", "kernel")
    report = compared(programs.dropout, "wrong backward")
    assert blamed(report) == ("aten.native_dropout_backward", "kernel")


@pytest.mark.parametrize(("kind", "switch"), [("addmm", "matmul"), ("convolution", "conv")])
def test_hf32_is_named_with_its_switch_and_hides_no_fault(compared, kind, switch):
    """The matmul's switch is off again when the recording ends, and the faults are below HF32's."""
    report = compared(programs.hf32, kind, "right")
    assert_judged(report)
    assert "run in HF32" in notes(report)
    assert f"torch.npu.{switch}.allow_hf32 = False" in notes(report)
    for fault in ("scaled", "noisy", "element"):
        assert causes(compared(programs.hf32, kind, fault)) == [(f"aten.{kind}", "kernel")]


def test_saturation_is_no_kernel_fault(compared):
    report = compared(programs.saturating, "harmless")
    assert_match(report)
    assert "INF_NAN_MODE_ENABLE=1" in notes(report)
    assert causes(compared(programs.saturating, "harmful")) == [("aten.pow", "precision")]


def test_cast_to_float64_that_gives_float32_is_noted(compared, folder):
    report = compared(programs.double)
    assert_match(report)
    assert "npu:0 has no float64" in notes(report)
    checks = json.loads((folder / "checks.json").read_text())
    assert checks["npu+fp64"]["verdict"] == "inconclusive"
    assert "npu has no float64" in checks["npu+fp64"]["coverage"]["skipped"]


def test_check_on_the_device_finds_its_gelu(folder):
    assert json.loads((folder / "checks.json").read_text())["npu"]["culprit"]["op"] == "aten.gelu"


@pytest.mark.parametrize("how", ["right", "950"])
def test_private_format_is_stored_in_logical_order(folder, compared, how):
    assert_judged(compared(programs.private_format, how))
    with opdiff.open(folder / f"private_format-{how}.npu.h5") as trace:
        (cast,) = (op for op in trace if op.name == "npu.npu_format_cast")
        assert cast.output_values[0].storage_bytes > cast.input_values[0].storage_bytes
        assert torch.equal(cast.outputs[0], cast.inputs[0])
        assert not [op for op in trace if op.kind == "opaque"]


def test_nothing_is_read_while_a_graph_is_captured(folder):
    with opdiff.open(folder / "captured.npu.h5") as trace:
        skipped = {op.name: op.output_values[0].skipped for op in trace}
    assert (skipped["aten.exp"], skipped["aten.tanh"]) == ("graph capture", None)


def test_device_with_only_plain_copies_is_still_compared(compared):
    report = compared(programs.bare_device)
    assert causes(report) == [("aten.rand", "random")]
    assert "opaque_write" not in str(report)


def test_kernel_that_writes_through_numpy_matches_when_right_and_is_named_when_wrong(compared):
    assert_match(compared(programs.numpy_kernel, 1.0))
    (finding,) = compared(programs.numpy_kernel, 1.001).findings
    assert finding.op == "opdiff.opaque_write"
    assert finding.source.line == line_of(programs.numpy_kernel, "empty_like")


@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ("flash", (12, "causal", "float32")),
        ("flash", (8, "causal", "bfloat16")),
        ("efficient", (8, "masked", "float32")),
        ("cudnn", (8, "causal", "float32")),
    ],
)
def test_cudas_op_sequence_aligns_with_the_npus(folder, attention, options):
    name = programs.name_of(programs.tagger, *options, 0.0)
    with as_on_cuda(attention):
        path = programs.record(name, "cpu", Path())
    with opdiff.open(path) as trace:
        ran = {op.name.removeprefix("aten.") for op in trace}
    fused = (ATTENTION(attention), "cudnn_batch_norm", "_fused_rms_norm")
    assert {*fused, *(f"{name}_backward" for name in fused), "_fused_adamw_"} <= ran
    report = opdiff.compare(path, folder / f"{name}.npu.h5")
    assert_judged(report)
    assert "unpaired" not in report.coverage.skipped


def test_dropout_on_cuda_and_the_npu_is_the_only_finding(folder):
    name = programs.name_of(programs.tagger, 8, "causal", "float32", 0.2)
    with as_on_cuda():
        path = programs.record(name, "cpu", Path())
    report = opdiff.compare(path, folder / f"{name}.npu.h5")
    assert causes(report) == [("aten.native_dropout", "random")]


def test_faults_in_cudas_own_ops_are_blamed_on_that_side(folder):
    names = [ATTENTION("flash"), "cudnn_batch_norm", "_fused_rms_norm"]
    names += [f"{name}_backward" for name in names]
    name = programs.name_of(programs.tagger, 8, "causal", "float32", 0.0)
    with as_on_cuda(spoiled=dict.fromkeys(names, scaled(5e-5))):
        path = programs.record(name, "cpu", Path())
    report = opdiff.compare(path, folder / f"{name}.npu.h5")
    found = {(finding.op, finding.cause, finding.side) for finding in report.findings}
    assert found == {(f"aten.{name}", "kernel", "reference") for name in names}
