"""A trace that declares too much is refused at once, or its op is not run."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuzzing.editing import Editable
from recording_support import read_whole, run_script
from support import ROOT, call_cli, trace_of

import opdiff
from opdiff._trace import limits
from opdiff._trace.outline import Outline


def program():
    x = torch.randn(2, 2, 8, 8, requires_grad=True)
    torch.nn.functional.max_pool2d(x.tanh().repeat(1, 2, 1, 1), 2).sum().backward()


@pytest.fixture
def trace():
    return Editable(trace_of(program))


def a_long_name(trace):
    trace.find("aten.tanh")["name"] = trace.add_string(b"a" * (limits.LONGEST_NAME + 1))


def deep_json(trace):
    nested = b'{"self":' + b"[" * 101 + b"]" * 101 + b"}"
    trace.find("aten.tanh")["arguments"] = trace.add_string(nested)


def many_dimensions(trace):
    value = trace.operands(trace.find("aten.tanh"))[0]
    trace.update(value, "layout", shape=[1] * 1025, skipped="sparse tensor")


def shared_operands(trace):
    trace.append("ops", np.repeat(trace["ops"], 50))


def shared_bytes(trace):
    trace["buffers"]["start"] = 0
    trace["buffers"]["stored"] = trace["buffers"]["size"] = len(trace.heap)


def a_buffer_larger_than_its_bytes(trace):
    trace["buffers"]["size"][0] = 1 << 40


@pytest.mark.parametrize("form", ["sealed", "log"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (a_long_name, "past a limit of the trace format: a name in /ops has more than 65,536"),
        (deep_json, "past a limit of the trace format: its JSON is nested more than 100 deep"),
        (many_dimensions, "past a limit of the trace format: a tensor has 1,025 dimensions"),
        (shared_operands, "damaged: its ops share their rows"),
        (shared_bytes, "damaged: its buffers overlap"),
        (a_buffer_larger_than_its_bytes, "damaged: a buffer's size is not that of its bytes"),
    ],
)
def test_a_trace_past_a_limit_is_refused(trace, form, spoil, cause):
    spoil(trace)
    path = trace.write("spoilt.h5", form)
    with pytest.raises(opdiff.TraceError, match=cause), opdiff.open(path) as opened:
        read_whole(opened)


def skips(trace):
    return " ".join(opdiff.check(trace.write("edited.h5")).coverage.skipped)


def test_a_sound_trace_is_replayed_whole(trace):
    assert skips(trace) in ("", "random")


def test_one_number_cannot_stand_for_billions(trace):
    for value in trace.operands(trace.find("aten.tanh")):
        trace.update(value, "layout", shape=[1 << 17, 1 << 17], strides=[0, 0])
    assert "too large" in skips(trace)


def test_what_an_op_wrote_cannot_be_a_large_expansion(trace):
    written = trace.operands(trace.find("aten.tanh"))[-1]
    trace.update(written, "layout", shape=[1 << 11, 1 << 11], strides=[0, 0])
    assert "too large" in skips(trace)


def test_an_argument_cannot_ask_for_more_memory_than_the_recorded_result_took(trace):
    trace.update(trace.find("aten.repeat"), "arguments", repeats=[1 << 14, 1 << 14, 1, 1])
    assert "sizes that do not fit its output" in skips(trace)


def test_indices_cannot_steer_a_kernel_outside_its_tensor(trace):
    op = trace.find("aten.max_pool2d_with_indices_backward")
    buffer = trace.operands(op)[op["inputs"] - 1]["buffer"]
    trace.store(buffer, np.full(len(trace.stored(buffer)) // 8, 1 << 40, "<i8").tobytes())
    assert "arguments that do not fit each other" in skips(trace)


def with_forged_input(trace, name, position, number=None, **layout):
    value = trace.operands(trace.find(name))[position]
    trace.update(value, "layout", **layout)
    if number is not None:
        count = len(trace.stored(value["buffer"])) // 8
        trace.store(value["buffer"], np.full(count, number, "<i8").tobytes())
    return trace.write("forged.h5")


def classify():
    x = torch.randn(4, 3, 6, 6, requires_grad=True)
    y = F.adaptive_max_pool2d(F.avg_pool2d(F.batch_norm(x, None, None, training=True), 2), 2)
    F.cross_entropy(y.flatten(1), torch.arange(4), reduction="none").sum().backward()
    F.embedding_bag(torch.arange(3), torch.ones(4, 2), torch.tensor([0, 2]))


@pytest.mark.parametrize(
    ("name", "position", "forgery"),
    [
        ("aten.nll_loss_backward", 2, {"number": 1 << 30}),
        ("aten.adaptive_max_pool2d_backward", 2, {"number": -1}),
        ("aten.avg_pool2d_backward", 0, {"shape": [9999, 3, 3, 3], "strides": [0, 9, 3, 1]}),
        ("aten.native_batch_norm_backward", 2, {"shape": [0]}),
        ("aten._log_softmax_backward_data", 0, {"shape": [4, 0]}),
        ("aten._embedding_bag_forward_only", 2, {"shape": [128], "strides": [0]}),
    ],
)
def test_a_call_that_would_crash_its_kernel_is_named_and_not_run(
    name, position, forgery, capfd, monkeypatch
):
    path = with_forged_input(Editable(trace_of(classify)), name, position, **forgery)
    done = call_cli(capfd, monkeypatch, "check", path)
    assert done.returncode in (1, 2) and "Traceback" not in done.stderr
    doubt = f"{name} could not be checked: arguments that do not fit each other"
    assert doubt in opdiff.check(path).to_dict()["doubts"]


UNGUARDED = """
import sys
from opdiff._cli import main
from opdiff._ops import growth

growth.keeps_its_contract = lambda op: True
sys.argv[1:] = ["check", "forged.h5"]
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
def test_a_kernel_that_crashes_all_the_same_ends_in_an_error():
    trace = Editable(trace_of(classify))
    with_forged_input(trace, "aten.nll_loss_backward", 2, 1 << 50)
    done = run_script(UNGUARDED)
    assert done.returncode == 2, done
    assert done.stderr.startswith("opdiff: error: a kernel crashed with SIGSEGV at op ")
    assert "(aten.nll_loss_backward). The trace may be forged" in done.stderr


def test_a_stack_is_cut_to_its_innermost_frames(trace):
    op = trace.find("aten.tanh")
    for _ in range(2000):
        op["stack"] = trace.append("stacks", [(op["stack"], 0)])
    with opdiff.open(trace.write("deep.h5")) as opened:
        assert max(len(each.stack) for each in opened) == limits.DEEPEST_STACK
        assert len(Outline(opened).stack(int(op["stack"]))) == limits.DEEPEST_STACK


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_forged_call_kills_a_replay():
    line = [sys.executable, ROOT / "tools/fuzz_kernels.py"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "refused" not in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_fuzzer_finds_nothing():
    line = [sys.executable, ROOT / "tools/fuzz.py", "--cases", "200"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "refused" in done.stdout and "compared" in done.stdout, done
