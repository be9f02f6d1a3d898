"""Triton launches as ops. All but the last test need `triton`, and two of them more packages."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_match, blamed, trace_of

import opdiff
from opdiff._ops import registry


def recorded(family, package, folder):
    if not all(map(importlib.util.find_spec, ("triton", package))):
        pytest.skip(f"needs triton and {package}")
    command = [sys.executable, Path(__file__).with_name("triton_programs.py"), family]
    subprocess.run(command, cwd=folder, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return folder


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return recorded("own", "triton", tmp_path_factory.mktemp("triton"))


def assert_each_bug_names_its_kernel(folder, family, count):
    plain, bugs = folder / f"plain-{family}.h5", list(folder.glob(f"{family}-*_*.h5"))
    assert_match(opdiff.compare(plain, folder / f"{family}.h5"))
    assert len(bugs) == count
    for path in bugs:
        kernel = path.stem.partition("-")[2].partition(" ")[0]
        report = opdiff.compare(plain, path)
        assert blamed(report) == (f"triton.{kernel}", "kernel")
        assert (report.culprit.side, len(report.findings)) == ("candidate", 1)
        assert kernel in report.culprit.source.code


def test_a_launch_is_one_op_with_its_arguments_writes_and_line(own):
    with opdiff.open(own / "own-first.h5") as trace:  # in which the autotuner ran its trials
        forward, backward = (op for op in trace if op.kind == "opaque")
        assert (forward.name, forward.arguments["n"]) == ("triton.softmax_forward", 24)
        assert forward.written == {1: 0}
        torch.testing.assert_close(forward.outputs[0], forward.inputs[0].softmax(-1))
        assert forward.input_values[2].skipped == "uninitialised"
        assert (backward.phase, backward.written) == ("backward", {0: 0})
        assert list(backward.arguments) == ["grad", "out", "n", "BLOCK"]
        assert backward.source.code.startswith("softmax_backward[")
        assert backward.input_values[1].writer == forward.index


def test_a_write_of_the_bytes_that_were_there_is_not_lost(own):
    with opdiff.open(own / "own-stale.h5") as trace:
        first, second = (op.inputs[0] for op in trace.named("aten.sum"))
        assert torch.equal(first, second)


def test_rows_that_a_kernel_did_not_write_are_not_stored(own):
    with opdiff.open(own / "own-half.h5") as trace:
        (launch,) = trace.named("triton.softmax_forward")
        assert launch.outputs[0].sum(1).round().tolist() == [1, 1, 0, 0]


def test_a_bug_names_its_kernel_forward_or_backward(own):
    assert_each_bug_names_its_kernel(own, "own", 2)


def test_the_kernel_is_named_as_the_reference_and_against_itself(own):
    wrong = own / "own-softmax_forward.h5"
    report = opdiff.compare(wrong, own / "plain-own.h5")
    assert (report.culprit.op, report.culprit.side) == ("triton.softmax_forward", "reference")
    assert opdiff.compare(own / "own.h5", wrong).culprit.op == "triton.softmax_forward"


def test_a_right_kernel_is_not_blamed_for_a_later_line(own):
    report = opdiff.compare(own / "plain-own.h5", own / "own-sigmoid.h5")
    assert blamed(report) == ("aten.sigmoid", "structure")
    assert_match(opdiff.compare(own / "plain-own.h5", own / "own-sketch.h5"))


def test_a_registered_reference_judges_one_trace_alone(own, monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "triton.softmax_forward", None)
    opdiff.register_op(
        "triton::softmax_forward", reference=lambda x, out, *_: out.copy_(x.softmax(-1))
    )
    report = opdiff.check(own / "own-softmax_forward.h5")
    assert blamed(report) == ("triton.softmax_forward", "kernel")
    assert not opdiff.check(own / "own.h5").findings


@pytest.mark.slow
def test_ligers_kernels_in_llama(tmp_path):
    assert_each_bug_names_its_kernel(recorded("liger", "liger_kernel", tmp_path), "liger", 8)


@pytest.mark.slow
def test_flash_linear_attentions_kernels(tmp_path):
    recorded("fla", "fla", tmp_path)
    assert_each_bug_names_its_kernel(tmp_path, "hgrn", 2)
    assert_each_bug_names_its_kernel(tmp_path, "gla", 4)


def launch(name, function, x):
    with opdiff.opaque(f"triton::{name}", x):
        out = torch.empty_like(x)
        out.numpy()[:] = function(x.numpy())
    return out


@pytest.mark.parametrize("slip", ["double", "square"])
def test_of_two_kernels_in_a_row_the_wrong_one_is_named(slip):
    def fused(x):
        doubled = launch("double", lambda a: a * (2.1 if slip == "double" else 2), x.tanh())
        return launch("square", lambda a: a * a + (slip == "square"), doubled).cumsum(0)

    x = torch.randn(8, 16)
    plain = trace_of(lambda: (x.tanh() * 2).square().cumsum(0))
    assert blamed(opdiff.compare(plain, trace_of(fused, x))) == (f"triton.{slip}", "kernel")
