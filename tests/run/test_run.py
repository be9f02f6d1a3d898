"""`run` starts real processes, which cost seconds each, so one test checks several things."""

import json
import linecache
import runpy
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_match, command, trace_on
from torch import nn

import opdiff
from opdiff._run import pair, sending

CASES = ROOT / "tests" / "cases"


def test_closure_runs_in_fresh_processes_and_a_match_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    width = 8

    def build():
        return Sided(), (torch.randn(5, width),)  # a class from a module that is not on the path

    report = opdiff.run(build, reference="cpu+fp64", candidate="cpu", backward=True)

    assert_match(report)
    assert report.to_dict()["drift"][0]["gradients"] < 1e-6
    assert report.traces == {} and not list(tmp_path.glob("opdiff-*"))


def test_function_from_a_notebook_cell_keeps_its_source_lines(monkeypatch):
    cell = "def build():\n    return (lambda x: x.exp()), (torch.full([4], 20.0),)\n"
    entry = len(cell), None, cell.splitlines(keepends=True), "<cell 1>"
    monkeypatch.setitem(linecache.cache, "<cell 1>", entry)
    exec(compile(cell, "<cell 1>", "exec"), notebook := {"torch": torch, "__name__": "__main__"})

    culprit = opdiff.run(notebook["build"], "cpu", "cpu+fp16", keep="kept").culprit
    assert str(culprit.source) == "<cell 1>:2"
    assert (culprit.op, culprit.source.code) == ("aten.exp", cell.splitlines()[1].strip())


def test_divergence_keeps_its_traces_and_is_confirmed():
    case = CASES / "groupnorm_channels_last_variance.py"
    targets = "--reference", "cpu", "--candidate", "cpu+channels_last"
    done = command("run", f"{case}:build", *targets, "--confirm", "--json", "r.json")

    assert done.returncode == 1, done
    report = json.loads(Path("r.json").read_text())
    assert report["culprit"]["op"] == "aten.native_group_norm"
    assert report["confirmation"]["gone"] is True and "Confirmed." in done.stdout
    for path in report["traces"].values():
        assert Path(path).exists() and path in done.stdout


def test_script_runs_on_both_targets():
    Path("s.py").write_text("import torch\nprint('hello')\ntorch.randn(4, 4) @ torch.randn(4, 4)\n")
    report = opdiff.run("s.py", "cpu", "cpu+autocast-bf16", keep="kept")
    assert_match(report)
    with opdiff.open("kept/candidate.h5") as trace:
        assert trace[-1].outputs[0].dtype == torch.bfloat16
    with pytest.raises(opdiff.OpdiffError, match="already exists"):
        opdiff.run("s.py", "cpu", "cpu", keep="kept")
    with pytest.raises(opdiff.OpdiffError, match="casts a model"):
        opdiff.run("s.py", "cpu", "cpu+fp16")


def test_error_in_a_fresh_process_is_one_clear_error():
    with pytest.raises(opdiff.OpdiffError, match="cuda:63 is not available"):
        opdiff.run(lambda: (torch.sin, (torch.ones(2),)), "cpu", "cuda:63")


def test_function_results_are_moved_and_cast():
    def build():
        x = torch.randn(2, 3, 4, 4, requires_grad=True)
        return (
            (lambda a, b, *, extra: a * b + extra["n"]),
            (x, x),
            {"extra": {"n": torch.arange(4)}},
        )

    with opdiff.open(trace_on(build, "cpu+bf16+channels_last", backward=True)) as trace:
        left, right = trace[0].input_values
        assert left is right and (left.dtype, left.strides) == (torch.bfloat16, (48, 1, 12, 3))
        assert trace[1].input_values[1].dtype == torch.int64
        assert "gradient of args[0]" in [result.name for result in trace.results]


def test_backward_prefers_the_outputs_loss():
    def build():
        x = torch.ones(3, requires_grad=True)
        return (lambda x: {"loss": (x * 5).sum(), "logits": x * 2}), (x,)

    with opdiff.open(trace_on(build, "cpu", backward=True)) as trace:
        assert trace.results[-1].value.tensor().tolist() == [5, 5, 5]


@pytest.fixture
def in_process(monkeypatch):
    """The same jobs without the processes, which the tests above cover."""
    monkeypatch.setattr(pair, "_record", lambda jobs: [job.record() for job in jobs])


@pytest.mark.parametrize(
    "name",
    [
        "embedding_backward_bf16_stall",
        "grad_underflow_fp16",
        "mask_add_fp16_overflow",
        "rmsnorm_fp16_square_overflow",
        "rope_bf16_positions",
        "sdpa_flash_masked_row_backward",
    ],
)
def test_correcting_the_culprit_removes_the_divergence(in_process, name):
    case = runpy.run_path(str(CASES / f"{name}.py"))
    targets, backward = (case["REFERENCE"], case["CANDIDATE"]), case["PHASE"] == "backward"
    report = opdiff.run(case["build"], *targets, backward, confirm=True, keep="kept")
    assert report.confirmation.gone is True, report


class Sided(nn.Module):
    """Differs between float64 and float32 in the ways asked for."""

    def __init__(self, *ways):
        super().__init__()
        self.ways, self.first, self.last = ways, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        ways = self.ways if x.dtype == torch.float32 else ()
        if "input" in ways:
            self.first.weight.detach().numpy()[0, 0] += 1
        hidden = nn.functional.leaky_relu(self.first(x), 0.2 if "argument" in ways else 0.1)
        if "random" in self.ways:
            hidden = hidden + torch.randn_like(hidden)
        out = self.last(hidden)
        return out.tanh() if "structure" in ways else out


@pytest.mark.parametrize(
    ("ways", "gone"),
    [
        (["input"], True),
        (["argument"], True),
        (["random"], True),
        (["structure"], None),
        (["input", "argument"], False),
    ],
)
def test_confirmation_for_each_cause(in_process, ways, gone):
    def build():
        return Sided(*ways), (torch.randn(4, 8),)

    report = opdiff.run(build, "cpu+fp64", "cpu", backward=True, confirm=True, keep="kept")
    assert (report.culprit.cause, report.confirmation.gone) == (ways[0], gone), report


def test_code_that_fx_generated_here_does_not_stand_for_the_workers_own(monkeypatch):
    name = torch.fx.symbolic_trace(nn.ReLU()).forward.__code__.co_filename
    assert linecache.getlines(name)
    message = sending.pack(None, None)
    monkeypatch.setattr(linecache, "cache", {})
    sending.unpack(message)
    assert name not in linecache.cache
