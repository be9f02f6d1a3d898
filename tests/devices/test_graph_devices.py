"""Real devices whose tensors have no memory: torch's `lazy`, and XLA if torch-xla is installed.

A back end cannot be unloaded, so this file records in a process of its own, as a script.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_match, blamed, line_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opdiff
from opdiff._capture.kernels import run_kernel
from opdiff._devices.targets import parse_target


class Block(nn.Module):
    def __init__(self, slope=0.5):
        super().__init__()
        self.table, self.norm, self.qkv = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 24)
        self.out, self.slope = nn.Linear(8, 9), slope

    def forward(self, tokens):
        x = self.table(tokens)
        heads = self.qkv(self.norm(x)).view(2, 5, 6, 4).transpose(1, 2)
        q, k, v = heads[:, :2], heads[:, 2:4], heads[:, 4:]
        mixed = (q @ k.transpose(2, 3)).softmax(-1) @ v
        hidden = x + torch.tanh(mixed.transpose(1, 2).reshape(2, 5, 8))
        hidden = F.leaky_relu(hidden, self.slope)
        hidden[:, 0].mul_(2)
        return self.out(hidden + torch.ones(8, device=x.device))


class WrongGradient(TorchDispatchMode):
    """Entered first, so it lies beneath the recorder, as a kernel does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = run_kernel(func, args, kwargs or {})
        return result * 1.001 if func is torch.ops.aten.tanh_backward.default else result


def train(device, path=None, slope=0.5, steps=0, rate=0.1):
    torch.manual_seed(0)
    model, tokens = Block(slope).to(device), torch.randint(9, (2, 5))
    optimizer = torch.optim.SGD(model.parameters(), rate, foreach=False)
    with opdiff.record(path) if path else contextlib.nullcontext():
        for _ in range(steps or 1):
            optimizer.zero_grad()
            output = model(tokens.to(device))
            output.square().mean().backward()
            if steps:
                optimizer.step()
    return [t.detach().cpu() for t in (output, *(weight.grad for weight in model.parameters()))]


def record_all(name):
    device = parse_target(name).device()
    torch.save([train(device), train(device, "clean.h5")], "results.pt")
    train("cpu", "cpu.h5")
    train(device, "slope.h5", slope=0.4)
    train("cpu", "cpu-steps.h5", steps=2)
    train(device, "steps.h5", steps=2)
    train("cpu", "cpu-step.h5", steps=1)
    train(device, "rate.h5", steps=1, rate=0.2)
    with WrongGradient():
        train(device, "kernel.h5")


@pytest.fixture(scope="module", params=["lazy", "xla"])
def folder(request, tmp_path_factory):
    if request.param == "xla" and not importlib.util.find_spec("torch_xla"):
        pytest.skip("needs torch-xla")
    made = tmp_path_factory.mktemp(request.param, numbered=False)
    path = os.pathsep.join(map(str, (ROOT / "tests", *sys.path)))
    environment = os.environ | {"PYTHONPATH": path, "PJRT_DEVICE": "CPU"}
    subprocess.run([sys.executable, __file__, request.param], cwd=made, env=environment, check=True)
    return made


def test_recording_changes_no_result_beyond_what_fusion_does(folder):
    exact = {"rtol": 0, "atol": 0} if folder.name == "lazy" else {}
    torch.testing.assert_close(*torch.load(folder / "results.pt"), **exact)


def test_a_clean_pair_matches_and_the_report_says_that_nothing_was_fused(folder):
    report = opdiff.compare(folder / "cpu.h5", folder / "clean.h5")
    assert_match(report)
    assert "Nothing was fused" in " ".join(str(report).split())
    assert not report.to_dict()["coverage"]["skipped"].get("tensor without data")


def test_values_keep_their_device_and_results_their_names(folder):
    with opdiff.open(folder / "cpu.h5") as cpu, opdiff.open(folder / "clean.h5") as trace:
        assert {r.name for r in trace.results} == {r.name for r in cpu.results}
        assert {r.value.device for r in trace.results} == {f"{folder.name}:0"}


def test_training_matches_although_the_device_updates_no_weight_in_place(folder):
    report = opdiff.compare(folder / "cpu-steps.h5", folder / "steps.h5")
    assert_match(report)
    assert "7 updated weights" in " ".join(str(report).split())


def test_another_argument_is_named(folder):
    report = opdiff.compare(folder / "cpu.h5", folder / "slope.h5")
    assert blamed(report) == ("aten.leaky_relu", "argument")
    report = opdiff.compare(folder / "cpu-step.h5", folder / "rate.h5")
    assert (report.culprit.phase, report.culprit.cause) == ("optimizer", "argument")


def test_a_wrong_backward_kernel_is_named(folder):
    report = opdiff.compare(folder / "cpu.h5", folder / "kernel.h5")
    assert blamed(report) == ("aten.tanh_backward", "kernel")
    assert (report.culprit.side, report.culprit.source.line) == (
        "candidate",
        line_of(Block, "tanh"),
    )


if __name__ == "__main__":
    record_all(sys.argv[1])
