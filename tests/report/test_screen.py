"""The first screen: the op, the line, why, and what to do next."""

import dataclasses

import pytest
import torch
from faults import planted, scaled
from support import assert_match, blamed, call_cli, trace_of

import opdiff
from opdiff._report.remedies import remedy


def fused():
    opdiff.result("y", torch.nn.functional.silu(torch.randn(8, 8).tanh()))


def by_hand():
    x = torch.randn(8, 8).tanh()
    opdiff.result("y", x * x.sigmoid())


@pytest.fixture
def faulty():
    return trace_of(fused), trace_of(by_hand, fault=planted("tanh", scaled(0.01)))


def test_counts_and_unpaired_ops_wait_for_verbose(faulty, capfd, monkeypatch):
    brief, whole = (call_cli(capfd, monkeypatch, "compare", *faulty, *v) for v in ([], ["-v"]))
    for text in ("Ops that agree before it", "Unpaired, only in the candidate"):
        assert text in whole.stdout
        assert text not in brief.stdout
    for text in ("aten.tanh", "torch.randn(8, 8).tanh()", "kernel is wrong", "Remedy:", "Next:"):
        assert text in brief.stdout
    assert set(brief.stdout.splitlines()) < set(whole.stdout.splitlines())


def test_a_match_still_says_what_it_left_out():
    def program():
        torch.empty(4).fill_(1.0).exp()

    report = opdiff.compare(trace_of(program), trace_of(program))
    assert_match(report)
    assert "Not compared: 1 (uninitialised)" in str(report)
    assert "Unpaired" not in str(opdiff.compare(trace_of(fused), trace_of(by_hand)))


@pytest.mark.parametrize(
    ("op", "overload", "phase", "advice"),
    [
        ("mine.fused_norm", "default", "forward", "register_op"),
        ("aten.addcdiv_", "default", "optimizer", "gradients that reach the optimizer"),
        ("aten._fused_adam_", "default", "optimizer", "gradients that reach the optimizer"),
        ("c10d.allreduce_", "default", "backward", "Record every rank"),
        ("aten.mm", "default", "forward", "this op's inputs"),
    ],
)
def test_only_an_op_without_a_reference_is_told_to_get_one(faulty, op, overload, phase, advice):
    culprit = opdiff.compare(*faulty).culprit
    changes = {"op": op, "overload": overload, "phase": phase, "details": {}}
    text = remedy(dataclasses.replace(culprit, cause="tolerance", **changes))
    assert advice in text
    assert ("register_op" in text) == (advice == "register_op")


def test_a_gradient_that_numpy_made_is_not_blamed_on_the_weights():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by):
            ctx.by = by
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return torch.from_numpy(gradient.numpy() * ctx.by), None

    def program(by):
        Double.apply(torch.randn(4, 4, requires_grad=True).tanh(), by).sum().backward()

    report = opdiff.compare(trace_of(program, 2), trace_of(program, 3))
    assert blamed(report) == ("aten.tanh_backward", "input")
    assert "outside torch" in report.to_dict()["culprit"]["remedy"]
