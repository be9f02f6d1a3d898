"""Differences that a norm of the whole tensor would hide, and those beside the results."""

import pytest
import torch
from support import assert_match
from torch import nn

import opdiff

ROWS = torch.logspace(4, -3, 8)[:, None]


def with_last(tensor, place, change):
    tensor[place] = change(tensor[place])
    return tensor


@pytest.mark.parametrize("start", [0, 2**31 - 9, 2**45, 1_700_000_000_000_000_000, -(2**62)])
def test_integers_are_held_exactly(start):
    times = torch.arange(50) * 37 + start
    assert_match(opdiff.diff(lambda t: t + 2, lambda t: t + 3 - 1, times))
    assert opdiff.diff(lambda t: t + 1, lambda t: t + 2, times).verdict == "diverged"
    assert opdiff.diff(lambda t: t + 2, lambda t: t + 3 - 2, times).verdict == "diverged"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_small_row_is_not_hidden_by_large_ones(dtype):
    x, rows = torch.randn(8, 16, dtype=dtype), ROWS.to(dtype)
    assert_match(opdiff.diff(lambda x: x * 2 * rows, lambda x: (x + x) * rows, x))
    report = opdiff.diff(
        lambda x: x * 2 * rows, lambda x: with_last((x + x) * rows, -1, torch.neg), x
    )
    assert report.culprit.cause == "structure"


def test_one_element_is_not_hidden_by_many():
    x = torch.randn(512, 1024)
    report = opdiff.diff(
        lambda x: x * 2, lambda x: with_last(x + x, (-1, -1), lambda t: t + 1e-3), x
    )
    assert report.culprit.cause == "structure"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_float32_constant_may_be_all_that_is_left_of_a_row(dtype):
    x, third = torch.randn(64, 16, dtype=dtype), torch.tensor(1 / 3)
    y = torch.cat([x[:1] / 3, torch.randn(63, 16, dtype=dtype)])
    assert_match(opdiff.diff(lambda x, y: x / 3 - y, lambda x, y: x * third - y, x, y))


def notes(*sides):
    assert_match(report := opdiff.diff(*sides))
    return " ".join(report.to_dict()["notes"])


def test_writes_beside_the_results_are_noted():
    def caching(slot):
        return lambda x, cache: with_last(cache, slot, lambda _: x).new_ones(1) * x

    arguments = torch.randn(4), torch.zeros(5, 4)
    assert "other numbers: `args[1]`" in notes(caching(2), caching(3), *arguments)
    assert not notes(caching(2), caching(-3), *arguments)
    assert "`args[0]`" in notes(lambda x: x * 2, lambda x: x.mul_(2), torch.randn(4))
    norms = nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=0.9)
    assert "`running_mean` and 1 more" in notes(*norms, torch.randn(8, 4))


def test_another_dtype_of_a_result_is_noted():
    found = notes(lambda x: x * 2, lambda x: x * 2.0, torch.arange(4))
    assert "is float32 on the candidate, but int64 on the reference" in found


def test_a_zero_is_no_result_although_the_sides_share_its_rounding():
    def divergence(x):
        return nn.functional.kl_div(x.log_softmax(-1), x.softmax(-1), reduction="sum")

    def by_hand(x):
        return (x.softmax(-1) * (x.log_softmax(-1) - (x - x.logsumexp(-1, True)))).sum()

    torch.manual_seed(0)
    assert_match(opdiff.diff(divergence, by_hand, torch.randn(3, 7)))


def test_a_zero_gradient_is_no_result_behind_a_maximum():
    def attending(is_shifted):
        def attend(scores, bias):
            scores = scores + bias
            odds = (scores - scores.amax(-1, keepdim=True) if is_shifted else scores).exp()
            loss = (odds / odds.sum(-1, keepdim=True) * weights).sum()
            return torch.autograd.grad(loss, bias)

        return attend

    torch.manual_seed(0)
    scores, weights, bias = (torch.randn(8, n, dtype=torch.bfloat16) for n in (16, 16, 1))
    assert_match(opdiff.diff(attending(True), attending(False), scores, bias.requires_grad_()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_branch_is_not_hidden_by_its_residual(dtype):
    def block(activation):
        return lambda x: x + 1e-6 * activation(x)

    x, silu = torch.randn(4, 16), block(nn.functional.silu)
    diff = opdiff.Comparison(candidate="cpu+bf16" if dtype == torch.bfloat16 else None).diff
    assert_match(diff(silu, block(lambda x: x * x.sigmoid()), x))
    assert diff(silu, block(lambda x: x * (1.702 * x).sigmoid()), x).culprit.cause == "structure"


def test_a_small_step_is_not_hidden_by_its_weight():
    def tune(chunks, divisor):
        def step(weight, x):
            optimizer = torch.optim.SGD([weight], 5e-7)
            for chunk in x.chunk(chunks):
                ((chunk @ weight).square().mean() / divisor).backward()
            optimizer.step()
            return weight

        return step

    arguments = torch.randn(8, 8, requires_grad=True), torch.randn(4, 8)
    assert_match(opdiff.diff(tune(1, 1), tune(2, 2), *arguments))
    assert opdiff.diff(tune(1, 1), tune(2, 1.8), *arguments).culprit.op == "aten.div"


def test_a_round_trip_is_no_step():
    third = torch.tensor(1 / 3).item()
    assert_match(opdiff.diff(lambda x: x * 1, lambda x: x * 3 * third, torch.randn(64).double()))
    shares = torch.randn(4, 16).softmax(-1)
    sides = (lambda p: p / p.sum(-1, True)), (lambda p: p / (p.sum(-1, True) + 1e-8))
    assert_match(opdiff.diff(*sides, shares))


def test_a_decay_may_be_held_in_float32():
    decay, tensors = torch.tensor(0.9999).item(), torch.randn(2, 64)
    sides = (lambda a, b: a.lerp(b, 1e-4)), (lambda a, b: a * decay + b * (1 - decay))
    assert_match(opdiff.diff(*sides, *(t.clone() for t in tensors)))


def test_a_second_is_not_hidden_by_the_epoch():
    times = 1.7e9 + torch.arange(20.0).double()
    assert_match(opdiff.diff(lambda t: t + 60, lambda t: t + 30 + 30, times))
    assert opdiff.diff(lambda t: t + 60, lambda t: t + 30 + 31, times).verdict == "diverged"
