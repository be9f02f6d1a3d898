"""Between two implementations: the line that is named, and where its operand was made."""

import math
import runpy

import pytest
import torch
from support import ROOT, assert_match
from torch import nn
from torch.nn import functional as F

import opdiff
from opdiff._match import parting

BACKWARD = opdiff.Comparison(backward=True)
EXACT = opdiff.Comparison(rtol=0, atol=0)


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fused(x):
    return F.scaled_dot_product_attention(x, x.roll(1, -1), x, is_causal=True)


def by_hand(x, scale, mask):
    scores = x @ x.roll(1, -1).mT * scale
    return scores.masked_fill(~mask, -math.inf).softmax(-1) @ x


def test_a_python_number_is_followed_through_a_call_to_its_line():
    def candidate(x):
        wrong = 1 / math.sqrt(2 * 16)
        return by_hand(x, wrong, torch.ones(8, 8).tril().bool())

    culprit = opdiff.diff(fused, candidate, draw(1, 2, 8, 16)).culprit
    assert culprit.source.code.startswith("scores =")
    assert culprit.origin.source.code == "wrong = 1 / math.sqrt(2 * 16)"
    assert culprit.details["scale"] == pytest.approx(math.sqrt(2))


def test_a_line_that_holds_a_string_stays_out_of_the_trace(tmp_path):
    size = len("a secret") * 2.0
    # The lines around an op are stored, so these keep that one out of reach.
    x = draw(4)
    x = x.clone()
    x = x.clone()
    x = x.clone()
    with opdiff.record(tmp_path / "a.h5"):
        x * size
    assert b"terces a"[::-1] not in (tmp_path / "a.h5").read_bytes()


@pytest.mark.parametrize("most", [1 << 21, 1 << 12], ids=["whole", "sampled"])
def test_a_mask_is_followed_to_the_line_that_shaped_it(most, monkeypatch):
    monkeypatch.setattr(parting, "_MOST_NUMBERS", most)

    def candidate(x):
        places = torch.arange(32)
        mask = places[:, None] + 1 >= places
        return by_hand(x, 0.125, mask)

    culprit = opdiff.diff(fused, candidate, draw(1, 2, 32, 64)).culprit
    assert culprit.op == "aten._softmax"
    assert culprit.origin.source.code.startswith("mask =")


def test_a_fair_rewrite_before_the_fault_is_passed_over():
    def candidate(x):
        halves = x * 0.5
        right = halves + halves
        wrong = halves.exp() * right
        return torch.stack([right.sin(), wrong])

    def reference(x):
        return torch.stack([x.sin(), x.exp() * x])

    culprit = opdiff.diff(reference, candidate, draw(4, 8)).culprit
    assert culprit.source.code.startswith("wrong =")


@pytest.mark.parametrize("sides, key", [((0, 1), "missing_term"), ((1, 0), "extra_term")])
def test_a_term_that_one_side_lacks_is_called_so(sides, key):
    def whole(x, y):
        penalty = y.square()
        return (x.sin() + penalty).tanh()

    functions = whole, lambda x, y: torch.tanh(torch.sin(x))
    report = opdiff.diff(*(functions[at] for at in sides), draw(4, 8), draw(4, 8, seed=1) / 4)
    assert key in report.culprit.details, report
    assert "term" in str(report).partition("Remedy")[2]


def test_a_detach_is_the_origin_of_a_wrong_gradient():
    def candidate(x):
        gate = x.sigmoid().detach()
        return (x * gate).tanh()

    x = draw(4, 8).requires_grad_()
    culprit = BACKWARD.diff(lambda x: F.silu(x).tanh(), candidate, x).culprit
    assert culprit.origin.source.code == "gate = x.sigmoid().detach()"


def test_a_backward_that_is_written_by_hand_gives_its_own_line():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x * x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * x.abs()

    culprit = BACKWARD.diff(lambda x: x**3, Cube.apply, draw(4, 8).requires_grad_()).culprit
    assert culprit.origin.source.code == "return grad * x.abs()"


def test_a_stale_copy_names_the_update_that_it_misses():
    def fresh(x, weight):
        weight.mul_(0.9)
        return x @ weight

    def stale(x, weight):
        cached = weight.clone()
        weight.mul_(0.9)
        return torch.mm(x, cached)

    report = opdiff.diff(fresh, stale, draw(4, 8), draw(8, 8, seed=1))
    assert report.culprit.origin.source.code == "weight.mul_(0.9)"
    assert "stale" in report.culprit.message


@pytest.mark.parametrize("takes_rows", [False, True])
def test_bit_exact_mode_names_the_op_that_is_not_batch_invariant(takes_rows):
    weight, x = draw(256, 256), draw(16, 256, seed=1)

    def model(x):
        return ((x * 3).abs() @ weight).relu() * 2

    def rows():
        return model(x[:1]) if takes_rows else torch.cat([model(row[None]) for row in x])

    if torch.equal(model(x)[:1], model(x[:1])):
        pytest.skip("this CPU's matmul is batch-invariant")
    culprit = EXACT.diff(lambda: model(x)[: 1 if takes_rows else None], rows).culprit
    assert (culprit.op, culprit.counterpart.op, culprit.cause) == (
        "aten.mm",
        "aten.mm",
        "tolerance",
    )
    assert "not batch-invariant" in culprit.message


def test_bit_exact_mode_matches_batch_invariant_ops():
    x = draw(16, 32)
    assert_match(EXACT.diff(lambda: x.abs() * 3, lambda: torch.stack([r.abs() * 3 for r in x])))


@pytest.mark.parametrize("is_picked", [False, True])
def test_log_probabilities_get_a_gap_for_each_token_and_their_kl(is_picked):
    torch.manual_seed(0)
    head, x = nn.Linear(32, 50).requires_grad_(False), draw(12, 32)
    tokens = torch.arange(12)[:, None]

    def side(dtype):
        logits = F.linear(x.to(dtype), head.weight.to(dtype), head.bias.to(dtype))
        logs = logits.float().log_softmax(-1)
        return logs.gather(1, tokens) if is_picked else logs

    report = opdiff.diff(lambda: side(torch.float32), lambda: side(torch.bfloat16))
    assert_match(report)
    (found,) = report.to_dict()["log_probabilities"]
    a, b = side(torch.float32).double(), side(torch.bfloat16).double()
    gaps = b - a if is_picked else (b - a).gather(1, a.argmax(1, keepdim=True))
    kl = (
        (gaps.exp() - 1 - gaps).mean()
        if is_picked
        else F.kl_div(b, a, None, None, "batchmean", True)
    )
    assert found["gaps"] == pytest.approx(gaps.flatten().tolist())
    assert found["kl"] == pytest.approx(float(kl), rel=0.1)
    assert found["is_estimate"] == is_picked
    assert "KL divergence" in " ".join(str(report).split())


def test_other_negative_numbers_are_not_taken_for_log_probabilities():
    report = opdiff.diff(lambda x: -x.exp(), lambda x: -x.bfloat16().exp().float(), draw(4, 8))
    assert report.to_dict()["log_probabilities"] == []


def test_a_samplers_rounding_is_ranked_though_the_trainers_side_runs_it_too():
    example = runpy.run_path(str(ROOT / "examples" / "sampler.py"))
    assert_match(report := opdiff.diff(example["sampler"], example["trainer"]))
    first = report.to_dict()["contributions"][0]
    assert first["side"] == "reference"
    assert "model(tokens[-1])" in first["source"]["code"]
    wrong = opdiff.diff(example["sampler"], lambda: example["trainer"](1.0)).culprit
    assert "temperature" in wrong.source.code


def test_a_16_bit_loss_that_is_identical_by_chance_is_still_held_to_its_twin():
    def reference(x):
        return x.square().mean(), x.sigmoid()

    def candidate(x):
        return (x * x).mean() + 1e-4, 1 / (1 + (-x).exp())

    x = draw(8, 8).bfloat16()
    assert reference(x)[0] == candidate(x)[0]
    assert opdiff.diff(reference, candidate, x).culprit.op == "aten.add"
