"""Runs of many steps."""

import pytest
import torch
from faults import planted, scaled
from support import assert_match, blamed, line_of, trace_of
from torch import nn

import opdiff


def train(steps, dtype=torch.float32, optimizer=torch.optim.AdamW, rate=1e-2, **options):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(dtype)
    data = torch.randn(steps, 16, 8).to(dtype)
    optimizer = optimizer(model.parameters(), rate, **options)
    for batch in data:
        optimizer.zero_grad()
        (model(batch) - batch[:, :2].sin()).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_foreach_and_fused_optimizers_match_the_loop(optimizer, options):
    loop = trace_of(train, 3, torch.float64, optimizer, foreach=False)
    report = opdiff.compare(loop, trace_of(train, 3, optimizer=optimizer, **options))
    assert_match(report)
    assert report.coverage.compared >= 0.95 * report.coverage.ops, report


@pytest.mark.parametrize("steps", [1, 2])
def test_other_decay_in_a_foreach_optimizer_is_found(steps):
    loop = trace_of(train, steps, foreach=False, weight_decay=0.01)
    report = opdiff.compare(loop, trace_of(train, steps, foreach=True, weight_decay=0.1))
    assert report.verdict == "diverged"
    assert (report.culprit.phase, report.culprit.step) == ("optimizer", 0)


def test_fault_in_a_foreach_op_is_found():
    fault = planted("sqrt", scaled(1e-3), call=6)
    report = opdiff.compare(trace_of(train, 3), trace_of(train, 3, foreach=True, fault=fault))
    assert blamed(report) == ("aten._foreach_sqrt", "kernel")
    assert (report.culprit.phase, report.culprit.step) == ("optimizer", 1)


@pytest.mark.slow
def test_a_long_run_that_drifts_apart_is_precision_and_hides_no_late_fault():
    options = {"rate": 0.4}
    reference = trace_of(train, 101, **options)
    report = opdiff.compare(reference, trace_of(train, 101, torch.bfloat16, **options))
    assert {finding.cause for finding in report.findings} == {"precision"}
    drift = report.to_dict()["drift"]
    assert [entry["step"] for entry in drift] == list(range(101))
    assert max(entry["output"] for entry in drift) > 0.25 > 0.01 > drift[0]["output"]

    fault = planted("tanh", scaled(3e-2), call=100)
    report = opdiff.compare(reference, trace_of(train, 101, torch.bfloat16, fault=fault, **options))
    assert (*blamed(report), report.culprit.step) == ("aten.tanh", "kernel", 100)


def scaled_training(half, scale, spike=None, **options):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
    for step in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=half):
            out = model(torch.randn(16, 8))
        error = out.float() - (1e4 if step == spike else 1)
        scaler.scale(error.square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("reference_scale", [None, 8, 1024])
def test_loss_scaling_is_a_match_whatever_the_other_side_does(reference_scale):
    reference = trace_of(scaled_training, False, reference_scale)
    report = opdiff.compare(reference, trace_of(scaled_training, True, 1024))
    assert_match(report)
    assert max(entry["gradients"] for entry in report.to_dict()["drift"]) < 0.01


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("reference_scale", [None, 1024])
def test_step_skipped_on_one_side_is_traced_to_the_overflow(reference_scale, fused):
    reference = trace_of(scaled_training, False, reference_scale, spike=1, fused=fused)
    report = opdiff.compare(reference, trace_of(scaled_training, True, 1024, spike=1, fused=fused))

    assert len(report.findings) == 1, report
    finding = report.culprit
    assert (finding.op, finding.cause, finding.step) == ("aten._to_copy", "precision", 1)
    assert (finding.details["how"], finding.details["skipped_step"]) == ("overflow", 1)
    assert finding.source.line == line_of(scaled_training, "out.float()")


def test_step_skipped_on_both_sides_is_a_match():
    traces = [trace_of(scaled_training, True, scale, spike=1) for scale in (1024, 2048)]
    assert_match(opdiff.compare(*traces))


def test_order_of_the_parameter_groups_does_not_matter():
    def program(order):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        optimizer = torch.optim.AdamW([{"params": model[at].parameters()} for at in order])
        for _ in range(2):
            model(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()

    assert_match(opdiff.compare(trace_of(program, (0, 2)), trace_of(program, (2, 0))))


def test_weight_decay_on_one_side_is_an_extra_op():
    traces = [
        trace_of(train, 2, optimizer=torch.optim.SGD, weight_decay=decay) for decay in (0, 0.1)
    ]
    assert blamed(opdiff.compare(*traces)) == ("aten.add", "structure")


def test_count_that_differs_does_not_excuse_a_later_argument():
    def program(side):
        dtype, slope = side
        x = torch.tensor([1.0, 2.0, 0.001], dtype=dtype)
        (x + 0.002 > x).sum().item()
        return nn.functional.leaky_relu(-x, slope)

    traces = [trace_of(program, side) for side in ((torch.float32, 0.1), (torch.bfloat16, 0.2))]
    assert blamed(opdiff.compare(*traces)) == ("aten.leaky_relu", "argument")
