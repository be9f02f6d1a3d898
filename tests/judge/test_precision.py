import runpy

import pytest
import torch
from support import ROOT, assert_match, blamed, compare_runs, line_of, trace_on
from torch import nn

import opdiff


def between(build, candidate, backward=False):
    return opdiff.compare(*(trace_on(build, t, backward=backward) for t in ("cpu", candidate)))


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("rmsnorm_fp16_square_overflow", "overflow"),
        ("mask_add_fp16_overflow", "overflow"),
        ("grad_underflow_fp16", "underflow"),
        ("adam_moment_fp16_underflow", "underflow"),
        ("rope_bf16_positions", "collapsed values"),
        ("moe_router_bf16_flip", "flipped choice"),
        ("teacher_average", "stalled sum"),
    ],
)
def test_says_how_the_rounding_did_harm(name, how):
    case = runpy.run_path(str(ROOT / "tests" / "cases" / f"{name}.py"))
    report = between(case["build"], case["CANDIDATE"], case["PHASE"] == "backward")
    assert (report.culprit.cause, report.culprit.details["how"]) == ("precision", how), report


def test_sum_that_stalls_in_a_loop_of_a_plain_script():
    def program(dtype):
        total, term = torch.zeros(4, dtype=dtype), torch.full((4,), 0.5, dtype=dtype)
        for _ in range(600):
            total += term
        return total * 2

    report = compare_runs(program, torch.float32, torch.bfloat16)
    assert blamed(report) == ("aten.add_", "precision")
    assert report.culprit.details["how"] == "stalled sum"


def clamped_in_float16(x, limit=65504.0):
    tripled = x * 3
    hidden = x + tripled
    if x.dtype == torch.float16:
        bound = torch.where(torch.isinf(hidden).any(), limit - 1000, limit)
        hidden = torch.clamp(hidden, -bound, bound)
    return hidden / 1000


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("large", "line"), [([21000], "hidden = x"), ([21000, 30000], "tripled =")]
)
def test_clamp_that_catches_an_overflow_blames_the_first_op_to_overflow(order, large, line):
    x = (torch.randn(4, 16) * 2000).half()
    x[:, : len(large)] = torch.tensor(large)
    report = compare_runs(clamped_in_float16, *(x.float(), x)[::order])
    assert [(f.cause, f.details["how"]) for f in report.findings] == [("precision", "overflow")]
    assert report.culprit.source.line == line_of(clamped_in_float16, line)


def test_clamp_that_changes_values_in_range_is_a_change_of_structure():
    x = (torch.randn(4, 16) * 2000).half()
    report = compare_runs(lambda x: clamped_in_float16(x, 3000.0), x.float(), x)
    assert report.culprit.cause == "structure"


def test_cancellation_blames_the_op_that_lost_the_digits():
    def variance(x):
        mean_square = (x * x).mean(-1)
        return mean_square - x.mean(-1) ** 2

    x = 3000 + torch.randn(16, 64, dtype=torch.float64)
    report = compare_runs(variance, x.float().double(), x.float())
    assert report.culprit.cause == "precision"
    assert report.culprit.source.function == "variance"


def test_buffer_ruined_by_the_cast_before_the_recording():
    class Clock(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(32, 4)
            self.register_buffer("seconds", 5000 + torch.arange(32.0))

        def forward(self, x):
            return self.head(x * self.seconds.sin())

    report = between(lambda: (Clock(), (torch.randn(4, 32),)), "cpu+bf16")
    assert blamed(report) == ("aten.sin", "precision")
    assert report.culprit.details["tensor"] == "seconds"


def test_branch_flipped_by_rounding_is_precision_and_not_structure():
    def program(dtype):
        x = torch.tensor([1.0, 2.0, 3.0], dtype=dtype)
        nudged = x + 1e-3
        return (x.exp() if (nudged > x).all() else x.log()) * 2

    report = compare_runs(program, torch.float32, torch.bfloat16)
    assert [finding.cause for finding in report.findings] == ["precision"]
    assert report.culprit.source.line == line_of(program, "nudged =")


def test_gradient_that_is_zero_in_exact_arithmetic_is_no_finding():
    def build():
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))
        return model, (torch.randn(32, 8),)

    assert_match(between(build, "cpu+bf16", backward=True))


def test_vanishing_cotangent_is_pointed_out():
    def build():
        return nn.Sequential(nn.Linear(8, 16), nn.Softmax(-1)), (torch.randn(4, 8),)

    report = between(build, "cpu+fp64", backward=True)
    assert_match(report)
    assert "--cotangent random" in str(report)


def test_match_names_the_line_whose_rounding_drifts_most():
    class Model(nn.Module):
        def forward(self, x):
            fine = (x * 3).tanh()
            coarse = fine.bfloat16().float()
            return (coarse.half().float() * 2).sin()

    class Exact(Model):
        def forward(self, x):
            return ((x * 3).tanh() * 2).sin()

    traces = [
        trace_on(lambda m=model: (m(), (torch.randn(64, 64),)), "cpu") for model in (Exact, Model)
    ]
    data = opdiff.compare(*traces).to_dict()

    assert data["verdict"] == "match"
    assert 1e-4 < data["drift"][0]["output"] < 1e-2
    top = data["contributions"][0]
    assert (top["op"], top["source"]["line"]) == ("aten._to_copy", line_of(Model, "coarse ="))
    assert top["share"] == pytest.approx(1, abs=0.02)


def test_line_that_overflows_in_several_layers_is_one_finding_at_the_first():
    class Branch(nn.Module):
        def forward(self, x):
            return x + x * x.square().mean(-1, keepdim=True).rsqrt() * 100

    def build():
        return nn.Sequential(*(Branch() for _ in range(5))), (300 * torch.randn(4, 16),)

    (finding,) = between(build, "cpu+fp16").findings
    assert (finding.op, finding.module, finding.count) == ("aten.pow", "0", 5)
