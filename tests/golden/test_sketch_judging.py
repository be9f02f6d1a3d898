"""Sketches against sketches, and against full traces."""

import functools
import json
import math
from pathlib import Path

import pytest
import torch
from faults import noisy, one_element, planted, scaled, swapped_rows
from sketch_support import Block, build, by_hand, fused, last_bits, record, scaled_early, step
from support import assert_match, blamed, call_cli, line_of
from torch import nn
from torch.nn import functional as F

import opdiff

LEVELS = ["sketch", "full"]
both_levels = pytest.mark.parametrize("level", LEVELS)
# Where the candidate's level makes little difference to the path taken.
mostly_sketches = pytest.mark.parametrize(
    "level", ["sketch", pytest.param("full", marks=pytest.mark.slow)]
)


@functools.cache
def reference():
    return record("sketch", step, *build()).read_bytes()


def compare(level, candidate=(), fault=None, drift=False, **tolerance):
    (left := Path("reference.h5")).write_bytes(reference())
    built = build(*candidate)
    with planted("addmm", last_bits, when=lambda *_, **__: drift):
        return opdiff.compare(left, record(level, step, *built, fault=fault), **tolerance)


def compare_programs(level, program, reference, candidate, **tolerance):
    torch.manual_seed(0)
    left = record("sketch", program, reference)
    torch.manual_seed(0)
    return opdiff.compare(left, record(level, program, candidate), **tolerance)


@both_levels
def test_a_rerun_is_identical(level):
    report = compare(level)
    assert_match(report)
    assert report.coverage.identical == report.coverage.compared == report.coverage.ops


@both_levels
@pytest.mark.parametrize(
    "candidate",
    [(), (fused,), (scaled_early,), (by_hand, 1e-5, torch.float64), (fused, 1e-5, torch.bfloat16)],
    ids=["last bits", "fused", "rewritten", "float64", "bfloat16"],
)
def test_drift_is_no_finding(level, candidate):
    report = compare(level, candidate=candidate, drift=True)
    assert_match(report)
    assert report.coverage.compared > 0.75 * report.coverage.ops
    assert "estimates" in str(report) and report.to_dict()["drift"][0]["output"] > 0


@pytest.mark.parametrize(("level", "cause"), [("sketch", "tolerance"), ("full", "kernel")])
@pytest.mark.parametrize(
    ("drift", "spoil"), [(False, scaled(1e-4)), (True, swapped_rows()), (True, one_element(0.05))]
)
def test_a_jump_is_told_from_the_drift_before_and_after_it(level, cause, drift, spoil):
    (finding,) = compare(level, fault=planted("gelu", spoil, call=1), drift=drift).findings
    assert (finding.op, finding.cause, finding.module) == ("aten.gelu", cause, "1.act")
    assert finding.source.line == line_of(Block, "self.act(")


@mostly_sketches
def test_fault_in_backward_after_a_rewrite(level):
    fault = planted("native_layer_norm_backward", scaled(0.01), call=1)
    culprit = compare(level, candidate=(fused,), fault=fault).culprit
    assert (culprit.op, culprit.phase) == ("aten.native_layer_norm_backward", "backward")
    assert culprit.module == "1.norm"


@mostly_sketches
def test_estimates_come_with_bounds_that_hold(level):
    report = compare(level, fault=planted("gelu", noisy(0.02), call=0))
    estimate = report.culprit.details["estimate"]
    assert estimate["low"] < 0.02 < estimate["high"] and "an estimated 0.0" in str(report)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data["estimates"][0]["op"] == "aten.gelu" and data["estimates"][0]["low"] > 0


def test_a_live_op_that_is_right_clears_its_side():
    wrong = record("sketch", step, *build(), fault=planted("gelu", scaled(0.01), call=0))
    culprit = opdiff.compare(wrong, record("full", step, *build())).culprit
    assert (culprit.op, culprit.cause, culprit.side) == ("aten.gelu", "kernel", "reference")
    drifting = record("full", step, *build(), fault=planted("addmm", last_bits))
    culprit = opdiff.compare(wrong, drifting).culprit
    assert (culprit.op, culprit.cause) == ("aten.gelu", "tolerance")
    assert "only different, not wrong" in culprit.message


def test_the_full_trace_may_be_the_reference():
    wrong = record("sketch", step, *build(), fault=planted("gelu", scaled(0.01), call=0))
    culprit = opdiff.compare(record("full", step, *build()), wrong).culprit
    assert (culprit.op, culprit.cause, culprit.side) == ("aten.gelu", "kernel", "candidate")


@both_levels
def test_other_eps_is_an_argument(level):
    (finding,) = compare(level, candidate=(by_hand, 1e-6)).findings
    assert (finding.op, finding.cause) == ("aten.native_layer_norm", "argument")
    assert finding.details["argument"] == "eps" and finding.count == 3


@mostly_sketches
def test_other_weights_are_an_input(level):
    model, x = build()
    left = record("sketch", step, model, x)
    model[2].up.weight.data[3] *= 1.01
    (finding,) = opdiff.compare(left, record(level, step, model, x)).findings
    assert (finding.cause, finding.details["tensor"]) == ("input", "2.up.weight")


@both_levels
@pytest.mark.parametrize(
    ("change", "op"),
    [
        (lambda h: h * 1.01, "aten.mul"),
        (lambda h: h[[1, 0]], "aten.index"),
        (torch.abs, "aten.abs"),
    ],
)
def test_an_added_op_is_structure(level, change, op):
    model, x = build()
    left = record("sketch", step, model, x)
    model[1].act.register_forward_hook(lambda _module, _inputs, output: change(output))
    culprit = opdiff.compare(left, record(level, step, model, x)).culprit
    assert (culprit.op, culprit.cause, culprit.phase) == (op, "structure", "forward")


@mostly_sketches
def test_attention_without_its_mask_is_structure(level):
    unmasked = torch.nn.functional.scaled_dot_product_attention
    assert compare(level, candidate=(unmasked,)).culprit.cause == "structure"


@mostly_sketches
def test_a_nan_is_blamed_on_the_op_that_made_it(level):
    fault = planted("gelu", lambda out: out.view(-1)[5].fill_(math.nan), call=1)
    (finding,) = compare(level, fault=fault).findings
    assert (finding.op, finding.module) == ("aten.gelu", "1.act")


@both_levels
def test_another_seed_is_random(level):
    def program(seed):
        torch.manual_seed(seed)
        nn.functional.dropout(torch.ones(40, 40)).exp()

    assert blamed(compare_programs(level, program, 1, 2))[1] == "random"


@both_levels
def test_one_index_among_many_is_seen(level):
    ids = torch.randint(1 << 40, (5000,))
    other = ids + (torch.arange(5000) == 77)
    assert blamed(compare_programs(level, lambda x: x % 7, ids, other)) == (
        "aten.remainder",
        "input",
    )


@both_levels
def test_overflow_is_a_finding_only_where_it_does_harm(level):
    x = torch.randn(40, 40) * 30
    assert_match(compare_programs(level, lambda x: x.pow(3).tanh(), x, x.half()))
    report = compare_programs(level, lambda x: x.pow(3).sum(0), x, x.half())
    assert blamed(report) == ("aten.pow", "precision")


@both_levels
def test_cancellation_and_kinks_amplify_drift_without_an_alarm(level):
    def program(noise):
        x = torch.randn(64, 300).requires_grad_()
        with planted("mm", last_bits, when=lambda *_: noise):
            h = x @ torch.randn(300, 300)
        centred = nn.functional.layer_norm(h + 1000, (300,))
        (centred.relu() + h.softmax(-1) + (h * 100).round() / 100).sum().backward()
        h.detach().topk(20).indices.float().mean()

    assert_match(compare_programs(level, program, False, True))


@mostly_sketches
def test_training_drifts_without_an_alarm_and_a_late_fault_is_found(level):
    def train(foreach):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 30))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
        for x in torch.randn(4, 16, 30):
            step(model, x)
            optimizer.step()

    left = record("sketch", train, False)
    assert_match(
        opdiff.compare(left, record(level, train, True, fault=planted("addmm", last_bits)))
    )
    late = record(level, train, True, fault=planted("tanh", scaled(0.01), call=3))
    culprit = opdiff.compare(left, late).culprit
    assert (culprit.op, culprit.step) == ("aten.tanh", 3)


@mostly_sketches
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_errors_that_adam_lines_up_with_the_gradient_are_no_alarm(kind, level):
    """A feature that is the same for both classes has a gradient of pure rounding noise."""

    def train(dtype):
        x, direction = torch.randn(4, 256, 1).to(dtype), torch.randn(1024, 1).to(dtype)
        x[:, :8] = x[0, :8] * (1 + 1e-7 * torch.randn(4, 8, 1).to(dtype))
        weight = nn.Parameter(torch.randn(1024, 256, 1).div(16).to(dtype))
        labels = torch.tensor([0.3, 0.7, -0.1, -0.9], dtype=torch.float64).to(dtype).view(4, 1, 1)
        optimizer = torch.optim.Adam([weight], lr=1e-5)
        for _ in range(2):
            leaf = x.clone().requires_grad_()
            out = F.conv1d(leaf, weight) if kind == "convolution" else weight[..., 0] @ leaf
            out.backward(labels * direction)
            optimizer.step()
            optimizer.zero_grad()

    assert_match(compare_programs(level, train, torch.float64, torch.float32))


@both_levels
def test_uninitialised_memory_is_skipped_and_counted(level):
    def program(number):
        torch.full((50, 50), number)  # freed, to be found in the next allocation
        part = torch.empty(50, 50)
        part[:10] = 1.0
        (part * 2)[:10].sum()

    left, right = record("sketch", program, 1.0), record(level, program, 1.0)
    report = opdiff.compare(left, right)
    assert_match(report)
    assert report.coverage.skipped["uninitialised"] >= 1


@mostly_sketches
def test_a_given_tolerance_is_held_by_estimate(level):
    def report(**tolerance):
        return compare(level, fault=planted("gelu", noisy(1e-3), call=1), **tolerance)

    assert_match(report(rtol=0.1, atol=1e-4))
    strict = report(rtol=1e-4, atol=0)
    assert blamed(strict) == ("aten.gelu", "tolerance") and "by estimate" in str(strict)
    assert blamed(compare(level, drift=True, rtol=0, atol=0)) == ("aten.addmm", "tolerance")
    assert_match(compare(level, rtol=0, atol=0))


def test_the_command_line_compares_sketches(capfd, monkeypatch):
    left = record("sketch", step, *build())
    right = record("full", step, *build(), fault=planted("gelu", scaled(0.01), call=0))
    done = call_cli(capfd, monkeypatch, "compare", left, right, "--ops")
    assert done.returncode == 1 and "relative L2, estimated" in done.stdout
    assert call_cli(capfd, monkeypatch, "repro", left, right, "--no-shrink").returncode == 0
    both = call_cli(capfd, monkeypatch, "repro", left, record("sketch", step, *build(eps=1.0)))
    assert both.returncode == 2
