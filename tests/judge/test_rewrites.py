"""The sides run different ops for the same thing."""

import math

import pytest
import sketch_support
import torch
from faults import planted, scaled
from support import assert_match, blamed, compare_runs, line_of, trace_on
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import opdiff


class Layer(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.norm, self.qkv = nn.LayerNorm(32), nn.Linear(32, 96)
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)

    def normalise(self, x):
        if "norm" not in self.style:
            return self.norm(x)
        centred = x - x.mean(-1, keepdim=True)
        spread = (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        return centred / spread * self.norm.weight + self.norm.bias

    def attend(self, q, k, v):
        if "attention" not in self.style:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        if "early scale" in self.style:
            q = q / math.sqrt(8)
        scores = q @ k.mT
        if "early scale" not in self.style and "no scale" not in self.style:
            scores = scores / math.sqrt(8)
        future = torch.ones(10, 10, dtype=torch.bool).triu(1)
        return scores.masked_fill(future, -math.inf).softmax(-1) @ v

    def activate(self, x):
        if "gelu" in self.style:
            return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))
        return F.gelu(x)

    def body(self, x):
        q, k, v = self.qkv(self.normalise(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = x + self.attend(q * 2, k, v).transpose(1, 2).flatten(2)
        return x + self.down(self.activate(self.up(x.tanh())))

    def forward(self, x):
        if "checkpoint" in self.style:
            return checkpoint(self.body, x, use_reentrant=False)
        return self.body(x)


def record(style="", target="cpu", fault=None, backward=True):
    def build():
        model = nn.Sequential(Layer(style), Layer(style), nn.Tanh())
        if "inference" in style:
            model.forward = torch.inference_mode()(model.forward)
        return model, (torch.randn(2, 10, 32),)

    return trace_on(build, target, backward=backward, fault=fault)


STYLES = ["norm", "attention", "gelu", "checkpoint", "norm, attention, gelu, checkpoint"]


@pytest.mark.parametrize("target", ["cpu", "cpu+bf16", "cpu+autocast-fp16"])
@pytest.mark.parametrize("style", STYLES)
def test_rewrite_is_a_match_with_nearly_every_op_compared(style, target):
    report = opdiff.compare(record(), record(style, target))
    assert_match(report)
    assert report.coverage.compared >= 0.9 * report.coverage.ops, report


@pytest.mark.parametrize("target", ["cpu", "cpu+bf16"])
def test_moving_a_scale_across_a_matmul_is_a_match(target):
    assert_match(opdiff.compare(record("attention"), record("attention, early scale", target)))


def test_math_attention_matches_fused():
    assert_match(opdiff.compare(record(target="cpu+sdpa-math"), record()))


def test_inference_mode_matches_although_its_ops_arrive_whole():
    report = opdiff.compare(
        record(target="cpu+fp64", backward=False), record("inference", backward=False)
    )
    assert_match(report)
    assert not report.coverage.not_replayed


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("addmm", 0),
        ("_softmax", 1),
        ("erf", 0),
        ("tanh", 1),
        ("_softmax_backward_data", 0),
        ("bmm", 5),
    ],
)
def test_fault_before_inside_or_after_a_rewrite_is_the_only_finding(name, call, swapped):
    traces = record(), record("norm, attention, gelu", fault=planted(name, scaled(1e-3), call=call))
    report = opdiff.compare(*traces[:: -1 if swapped else 1])
    side = "reference" if swapped else "candidate"
    assert [(f.op, f.cause, f.side) for f in report.findings] == [(f"aten.{name}", "kernel", side)]


@pytest.mark.parametrize("name", ["", "_backward"])
def test_fault_in_the_fused_kernel_is_found(name):
    op = f"_scaled_dot_product_flash_attention_for_cpu{name}"
    report = opdiff.compare(record("attention"), record(fault=planted(op, scaled(1e-3), call=1)))
    assert blamed(report) == (f"aten.{op}", "kernel")
    assert report.culprit.source.line == line_of(Layer, "F.scaled_dot")


@pytest.mark.parametrize("target", ["cpu", "cpu+bf16"])
def test_rewrite_that_drops_the_scale_is_structure(target):
    report = opdiff.compare(record(), record("attention, no scale", target))
    assert {finding.cause for finding in report.findings} == {"structure"}, report
    assert report.culprit.source.function == "attend"
    assert report.culprit.module == "0"


def test_two_spellings_on_one_line_match_in_backward():
    def normalised(divides):
        x = torch.randn(8, 16, requires_grad=True)
        energy = x.square().mean(-1, keepdim=True)
        (x / energy.sqrt() if divides else x * energy.rsqrt()).exp().sum().backward()

    assert_match(compare_runs(normalised, False, True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_query_attention_matches_repeated_heads_only_in_the_right_order(dtype):
    def attend(how):
        q, k, v = (torch.randn(2, heads, 12, 8).to(dtype).requires_grad_() for heads in (6, 2, 2))
        if how == "interleaved":
            k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        elif how == "tiled":
            k, v = k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)
        F.scaled_dot_product_attention(q, k, v, enable_gqa=True).square().sum().backward()

    assert_match(compare_runs(attend, "interleaved", "grouped"))
    assert blamed(compare_runs(attend, "grouped", "tiled")) == ("aten.repeat", "structure")


def test_what_python_computes_from_a_16_bit_number_is_as_inexact_as_that():
    def in_python(power):
        return lambda x: x / (x.var().item() + 1e-5) ** power

    def in_torch(x):
        return x * (x.var() + 1e-5).rsqrt()

    diff, x = opdiff.Comparison(candidate="cpu+bf16").diff, 3 * torch.randn(4, 6)
    assert_match(diff(in_torch, in_python(0.5), x))
    assert_match(diff(lambda x: x / x.sum(), lambda x: x / x.sum().item(), x.abs()))
    assert diff(in_torch, in_python(1), x).culprit.cause == "structure"


def test_twins_start_alike_where_one_side_views_its_data_as_complex():
    def as_complex(x):
        return torch.view_as_complex(x).square().imag

    def as_pairs(x):
        return 2 * x[..., 0] * x[..., 1]

    diff = opdiff.Comparison(candidate="cpu+bf16").diff
    assert_match(diff(as_complex, as_pairs, torch.randn(4, 6, 2)))


def test_another_slice_of_the_same_data_is_not_other_data():
    def doubled(x):
        return x[:, :4].exp() * 2

    def added(x):
        return (x[:, 4:] + 0.6931471805599453).exp()

    assert opdiff.diff(doubled, added, torch.randn(3, 8)).culprit.cause == "structure"


def test_twins_start_from_the_same_weights_although_their_ops_are_misaligned():
    def project(layers, order, x):
        return {at: x @ layers[at].weight for at in order}

    def reference(layers, x):
        return project(layers, [1, 2], x)[2] * (x[..., None] * layers[0].weight).sum(1)

    def candidate(layers, x):
        return torch.mul(*project(layers, [0, 2], x).values())

    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    diff = opdiff.Comparison(candidate="cpu+bf16").diff
    assert_match(diff(reference, candidate, layers, torch.randn(4, 8)))


def sketched(*programs):
    return opdiff.compare(*(sketch_support.record("sketch", program) for program in programs))


def test_sketches_do_not_vouch_for_any_gap_after_a_factorisation():
    torch.manual_seed(3)
    weight = torch.randn(5, 4, requires_grad=True)

    def spectral():
        return weight / torch.linalg.matrix_norm(weight, 2)

    def by_eigenvalues():
        return weight / torch.linalg.eigvalsh(weight.T @ weight)[-1].sqrt()

    assert_match(sketched(spectral, by_eigenvalues))
    assert sketched(spectral, lambda: weight / weight.norm()).verdict == "inconclusive"


def test_sketches_of_a_cell_by_hand_match():
    torch.manual_seed(3)
    gru, steps = nn.GRU(3, 4), torch.randn(4, 2, 3, requires_grad=True)

    def by_hand():
        state = steps.new_zeros(2, 4)
        for x in steps:
            a, b, c = F.linear(x, gru.weight_ih_l0, gru.bias_ih_l0).chunk(3, 1)
            d, e, f = F.linear(state, gru.weight_hh_l0, gru.bias_hh_l0).chunk(3, 1)
            update, new = (b + e).sigmoid(), (c + (a + d).sigmoid() * f).tanh()
            state = new.lerp(state, update)
        opdiff.result("state", state)

    assert_match(sketched(lambda: opdiff.result("state", gru(steps)[1][0]), by_hand))
