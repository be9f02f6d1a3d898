"""A match is earned: every result pairs up, and its gap is explained."""

import io
import math

import pytest
import torch
from faults import planted, scaled
from support import assert_match, compare_runs, line_of, trace_of
from torch import nn
from torch.nn import functional as F

import opdiff
from opdiff._check.twin import Twin
from opdiff._graph.graph import Graph
from opdiff._ops.references import FORMULAS

X = torch.randn(8, 12, generator=torch.Generator().manual_seed(1))
W = torch.randn(12, 12, generator=torch.Generator().manual_seed(2)) / 3
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
either_way = pytest.mark.parametrize("order", [1, -1], ids=["as written", "swapped"])
tolerances = pytest.mark.parametrize("tolerance", [{}, TOLERANCE], ids=["automatic", "rtol"])


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 4)).to(dtype)


def compare(reference, candidate, **tolerance):
    return opdiff.compare(trace_of(reference), trace_of(candidate), **tolerance)


def diverges(report):
    assert report.verdict == "diverged", report
    return report.culprit


def words(report):
    return " ".join(str(report).split())


def hidden():
    return (X @ W).tanh()


ENDINGS = {
    "sum and mean": (lambda: hidden().sum(0), lambda: hidden().mean(0)),
    "numbers read": (lambda: hidden().sum().item(), lambda: hidden().mean().item()),
    "one op more": (hidden, lambda: hidden().exp()),
    "a reduction more": (hidden, lambda: hidden().sum()),
    "transposed": (hidden, lambda: hidden().t()),
    "one of two transposed": (lambda: (X.sin(), hidden()), lambda: (X.sin(), hidden().t())),
    "a mean that cancels": (
        lambda: F.layer_norm(X, [12]).mean().item(),
        lambda: (X - X.mean(-1, True)).mean().item(),
    ),
    "beside a fill": (
        lambda: hidden().masked_fill(X > 1, -1e9),
        lambda: hidden().sin().masked_fill(X > 1, -1e9),
    ),
    "another slice": (lambda: hidden()[1:], lambda: hidden()[:-1]),
    "a row fewer": (hidden, lambda: hidden()[1:]),
    "rows reversed": (hidden, lambda: hidden().flip(0)),
    "stacked in another order": (
        lambda: torch.stack([X.sin(), X.cos()]),
        lambda: torch.stack([X.cos(), X.sin()]),
    ),
    "a batch fewer": (
        lambda: [mlp()(part) for part in X.split(2)],
        lambda: [mlp()(part) for part in X.split(2)[:3]],
    ),
    "a sample fewer": (lambda: mlp()(X), lambda: [mlp()(row) for row in X.split(1)[:-1]]),
    "no backward": (lambda: mlp()(X).sum().backward(), lambda: mlp()(X).sum()),
    "another index": (lambda: hidden().argmax(-1), lambda: hidden().argmin(-1)),
}


@tolerances
@either_way
@pytest.mark.parametrize("name", ENDINGS)
def test_runs_that_end_differently_are_no_match(name, order, tolerance):
    diverges(compare(*ENDINGS[name][::order], **tolerance))


def filled():
    out = torch.empty(8, 12)
    for at, row in enumerate(X):
        out[at] = (row @ W).tanh()
    return out


def through_a_file():
    torch.save(X @ W, file := io.BytesIO())
    file.seek(0)
    return torch.load(file).tanh()


SAME = {
    "rows in a list": (hidden, lambda: [(row @ W).tanh() for row in X.split(1)]),
    "rows in a buffer": (hidden, filled),
    "through a file": (hidden, through_a_file),
    "logged": (lambda: mlp()(X), lambda: mlp()(X).abs().max().item()),
    "a summary logged": (hidden, lambda: hidden().abs().max().item()),
    "only laid out": (
        lambda: X.repeat_interleave(2, 0),
        lambda: X[:, None].expand(-1, 2, -1).reshape(16, 12),
    ),
    "a row looked at": (lambda: mlp()(X), lambda: mlp()(X)[0].tolist()),
    "flattened": (hidden, lambda: hidden().flatten()),
    "other order of results": (lambda: (X.sin(), X.cos()), lambda: (X.cos(), X.sin())),
    "a batch and its samples": (lambda: mlp()(X), lambda: [mlp()(row) for row in X.split(3)]),
}


@tolerances
@either_way
@pytest.mark.parametrize("name", SAME)
def test_runs_that_end_with_the_same_numbers_match(name, order, tolerance):
    assert_match(compare(*SAME[name][::order], **tolerance))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, is_swapped):
        ctx.save_for_backward(a, b)
        ctx.is_swapped = is_swapped
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        gradients = grad * b, grad * a
        return *(gradients[::-1] if ctx.is_swapped else gradients), None


def test_gradients_that_change_places_are_no_match():
    def program(how):
        a, b = X.sin().requires_grad_(), X.cos().requires_grad_()
        (a * b if how is None else Product.apply(a, b, how)).exp().sum().backward()

    assert_match(compare_runs(program, None, False))
    diverges(compare_runs(program, None, True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [1.0, 1.002])
def test_transposed_and_fused_weights_are_found_in_any_dtype(factor, dtype):
    first, second = nn.Linear(12, 12), nn.Linear(12, 12)
    weight = torch.cat([first.weight, second.weight]).detach().t().contiguous().to(dtype)
    bias, x = torch.cat([first.bias, second.bias]).detach().to(dtype), X.to(dtype)

    def port():
        a, b = torch.addmm(bias.requires_grad_(), x, weight.requires_grad_()).chunk(2, -1)
        (a.tanh() * b * factor).square().mean().backward()

    report = compare(lambda: (first(X).tanh() * second(X)).square().mean().backward(), port)
    assert report.verdict == ("match" if factor == 1 else "diverged"), report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_table_that_one_side_brings_and_the_other_computes(dtype):
    def table():
        return torch.outer(torch.arange(8.0), 100 ** (-torch.arange(12) / 12)).cos()

    ready, x = table().to(dtype), X.to(dtype)
    assert_match(compare(lambda: (X * table()).tanh(), lambda: (x * ready).tanh()))
    diverges(compare(lambda: (X * table()).tanh(), lambda: (x * ready * 1.001).tanh()))


def test_a_table_whose_small_elements_differ_is_another_table():
    def rates(base):
        return base ** -torch.arange(4.0)

    ready, x = rates(10).bfloat16(), X[:, :4].bfloat16()
    assert_match(compare(lambda: (x * ready).sin(), lambda: (x * rates(10).bfloat16()).sin()))
    for base in (10.3, 8.5):
        diverges(compare(lambda: (x * ready).sin(), lambda b=base: (x * rates(b).bfloat16()).sin()))


@pytest.mark.parametrize(
    "history",
    [(torch.float32,), (torch.float64,), (torch.float32, torch.float16), (torch.bfloat16,)],
    ids=["cast", "from float64", "saved in float16", "computed in bfloat16"],
)
def test_a_table_one_bit_of_bfloat16_from_the_one_brought_is_another_table(history):
    def rates(base, dtype):
        return 1 / base ** (torch.arange(0, 16, 2).to(dtype) / 16)

    ready, x = rates(10_000, history[0]).to(history[-1]).bfloat16(), X[:, :8].bfloat16()

    def against(base):
        return compare(
            lambda: (x * ready).sin(), lambda: (x * rates(base, history[0]).bfloat16()).sin()
        )

    assert_match(against(10_000))
    diverges(against(9_900))


def test_a_long_table_keeps_the_error_of_its_float32_angles():
    def table():
        return torch.outer(torch.arange(4096.0), 10_000 ** (-torch.arange(8) / 8)).cos()

    ready, x = table().half().bfloat16(), X[:1, :8].bfloat16()
    assert_match(compare(lambda: (x * ready).tanh(), lambda: (x * table().bfloat16()).tanh()))


def test_a_rewrite_far_below_one_rounding_of_bfloat16_is_found():
    x = (X @ W).bfloat16()

    def by_hand(root):
        return 0.5 * x * (1 + torch.erf(x / root))

    assert_match(compare(lambda: F.gelu(x), lambda: by_hand(math.sqrt(2))))
    assert diverges(compare(lambda: F.gelu(x), lambda: by_hand(1.414))).cause == "structure"


@pytest.mark.parametrize("function", [lambda n: n, lambda n: 1 / (n + 1e-6), lambda n: 3 * n**0.5])
def test_a_scalar_that_follows_from_a_number_read_is_the_same_quantity(function):
    def program(side):
        dtype, factor = side
        x = X.to(dtype) @ W.to(dtype)
        return x * (function(x.norm().item()) * factor)

    assert_match(compare_runs(program, (torch.float32, 1), (torch.bfloat16, 1)))
    assert compare_runs(program, (torch.float32, 1), (torch.bfloat16, 1.003)).verdict != "match"


def train(steps, dtype=torch.float32, rate=1e-2, optimizer=torch.optim.AdamW, **options):
    model = mlp(dtype)
    optimizer = optimizer(model.parameters(), rate, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 12).to(dtype)).float().square().mean().backward()
        optimizer.step()


@either_way
def test_a_step_fewer_is_no_match(order):
    culprit = diverges(compare(*[lambda: train(3), lambda: train(4)][::order]))
    assert culprit.cause == "structure"


def test_updates_that_bfloat16_weights_lose_are_a_finding_without_being_asked_for():
    def program(dtype):
        train(30, dtype, 3e-3, torch.optim.SGD)

    culprit = diverges(compare_runs(program, torch.float32, torch.bfloat16))
    assert (culprit.cause, culprit.phase) == ("precision", "optimizer")
    assert culprit.details["how"] == "stalled sum"


def test_gradients_that_are_ruined_with_no_line_to_blame_are_a_finding():
    def program(dtype):
        layers = [
            nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.ReLU()) for _ in range(24)
        ]
        nn.Sequential(*layers).to(dtype)(X.to(dtype)).float().mul(W[:8]).sum().backward()

    assert diverges(compare_runs(program, torch.float32, torch.bfloat16)).cause == "precision"


def test_one_buffer_cast_before_the_recording_that_gives_most_of_a_small_gap():
    class Clock(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("phases", 40 + 20 * torch.rand(8, 12))

        def forward(self, x):
            return x * self.phases.sin()

    wide, narrow = Clock(), Clock().bfloat16()
    narrow.phases.copy_(wide.phases)
    x = X.bfloat16()
    culprit = diverges(compare(lambda: wide(X), lambda: narrow(x)))
    assert (culprit.cause, culprit.details["tensor"]) == ("precision", "phases")
    assert 0.01 < culprit.details["damage"] < 0.25


def test_a_few_flipped_predictions_are_harmless():
    x = torch.randn(2000, 12)
    report = compare_runs(
        lambda dtype: (x.to(dtype) @ W.to(dtype)).argmax(-1), torch.float32, torch.bfloat16
    )
    assert_match(report)
    assert report.to_dict()["results"][0]["relative_l2"] > 0


def test_an_error_inside_a_replay_is_no_match(monkeypatch):
    def broken(**_):
        raise KeyError("no such option")

    def program(dtype):
        F.logsigmoid(X.to(dtype, copy=True).requires_grad_()).sum().backward()

    traces = trace_of(program, torch.float64), trace_of(program, torch.float32)
    assert_match(opdiff.compare(*traces))
    monkeypatch.setitem(FORMULAS, "aten.log_sigmoid_backward", broken)
    for report in (opdiff.compare(*traces), opdiff.check(traces[1])):
        assert report.verdict == "inconclusive"
        assert "aten.log_sigmoid_backward could not be checked" in words(report)
        assert "no such option" in words(report)


def test_check_does_not_vouch_for_an_op_that_it_cannot_replay():
    report = opdiff.check(trace_of(lambda: W.exp() @ W.to_sparse()))
    assert report.verdict == "inconclusive" and "Not checked" in words(report)


def test_a_wrong_kernel_hides_no_later_difference_between_the_programs():
    def program(activation):
        return activation(X.exp() @ W)

    wrong = trace_of(program, torch.sigmoid, fault=planted("exp", scaled(1e-3)))
    report = opdiff.compare(trace_of(program, torch.tanh), wrong)
    assert [(f.op, f.cause) for f in report.findings] == [
        ("aten.exp", "kernel"),
        ("aten.sigmoid", "structure"),
    ]


def test_a_twin_holds_only_the_live_tensors():
    def program():
        x = X
        for _ in range(500):
            x = (x @ W).tanh() + x.mean()

    with opdiff.open(trace_of(program)) as trace:
        twin = Twin(Graph("candidate", trace))
        assert max(len(twin.shadows) for _ in twin.play(range(len(trace)))) <= 4


def test_twins_stay_together_through_chaotic_training():
    """Adam at this rate magnifies float64's own rounding until the runs are unrelated."""

    def program(side):
        foreach, late_rate = side
        model = mlp(torch.float64)
        optimizer = torch.optim.Adam(model.parameters(), 0.7, foreach=foreach)
        for step in range(60):
            optimizer.param_groups[0]["lr"] = late_rate if step == 58 else 0.7
            optimizer.zero_grad()
            (model(X.double()) - W[:8, :4]).abs().mean().backward()
            optimizer.step()

    culprit = diverges(compare_runs(program, (False, 0.7), (True, 0.71)))
    assert (culprit.step, culprit.phase) == (58, "optimizer")


def test_a_match_says_what_it_showed():
    def program(side):
        dtype, is_fused = side
        model, x = mlp(dtype), X.to(dtype)
        out = model(x)
        (F.mse_loss(out, x[:, :4]) if is_fused else (out - x[:, :4]).square().mean()).backward()

    report = compare_runs(program, (torch.float32, True), (torch.bfloat16, False))
    data = report.to_dict()
    results = {each["name"]: each for each in data["results"]}
    assert results["output"]["shown_by"] == "same ops"
    assert results["gradient of 0.weight"]["shown_by"] == "twins"
    assert 1e-4 < results["output"]["relative_l2"] == data["drift"][0]["output"] < 0.02
    assert "Results compared: 1 output, 1 unnamed tensor, 4 gradients" in words(report)
    assert "equal in exact arithmetic" in words(report)
    assert 0.5 < sum(each["share"] for each in data["contributions"]) <= 1


def test_identical_results_are_called_identical():
    report = compare(lambda: X.exp() * 2, lambda: (lambda y: y + y)(X.exp()))
    assert str(report).startswith("MATCH: the results are identical")


def test_the_line_of_a_missing_result_is_named():
    def program(gives_both):
        first = hidden()
        return (first, (X * 3).cos()) if gives_both else first

    culprit = diverges(compare_runs(program, True, False))
    assert (culprit.side, culprit.source.line) == ("reference", line_of(program, "cos"))
    report = compare_runs(program, False, True)
    assert_match(report)
    assert "Only the candidate gives the result of aten.cos" in words(report)


@pytest.mark.parametrize(
    "change", [{"betas": (0.8, 0.999)}, {"betas": (0.9, 0.9995)}, {"weight_decay": 0.02}]
)
@pytest.mark.parametrize("foreach", [False, True])
def test_a_golden_around_a_training_step_sees_the_optimizers_settings(change, foreach):
    with opdiff.golden("step.h5", update=True):
        train(1, rate=1e-4, foreach=foreach)
    with opdiff.golden("step.h5"):
        train(1, rate=1e-4, foreach=foreach)
    with pytest.raises(AssertionError, match="argument"), opdiff.golden("step.h5"):
        train(1, rate=1e-4, foreach=foreach, **change)


def test_twins_are_exact_past_a_fused_dropout():
    def program(side):
        dtype, factor = side
        return (torch.native_dropout(hidden().to(dtype), 0.25, True)[0] * factor).exp()

    def by_hand(factor):
        h = hidden().bfloat16()
        return (h * torch.empty_like(h).bernoulli_(0.75) * (factor / 0.75)).exp()

    reference = trace_of(program, (torch.bfloat16, 1.0))
    report = opdiff.compare(reference, trace_of(by_hand, 1.0))
    assert report.verdict == "match" and "could go unseen" not in words(report), report
    diverges(opdiff.compare(reference, trace_of(by_hand, 1.0001)))


def test_a_last_call_of_the_model_that_is_gone_is_no_match():
    def program(calls):
        model = mlp()
        return torch.stack([model(part) for part in X.split(4)]), [model(W) for _ in range(calls)]

    assert diverges(compare(lambda: program(1), lambda: program(0))).side == "reference"


def test_a_scalar_whose_effect_bfloat16_rounds_away_is_still_another_argument():
    def program(side):
        dtype, one = side
        return (one - (X > 0).to(dtype).clamp(max=0)) * X.to(dtype)

    report = compare_runs(program, (torch.float32, 1.0), (torch.bfloat16, 1.001))
    assert diverges(report).cause == "argument"


def test_a_gradient_that_backward_computes_and_drops_does_not_stand_in_for_the_real_one():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_right):
            ctx.is_right = is_right
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            half = grad.exp()
            whole = half * 2
            return whole if ctx.is_right else half, None

    def program(is_right):
        Double.apply(X.clone().requires_grad_(), is_right).sin().sum().backward()

    diverges(compare_runs(program, True, False))


def test_integers_that_float32_cannot_hold_are_a_finding():
    seconds = 1_700_000_000 + torch.arange(0, 3200, 100)
    assert (
        diverges(compare(lambda: seconds // 60, lambda: (seconds / 60).long())).cause == "precision"
    )


def test_data_that_goes_through_numpy_after_a_rewrite_is_the_same_data():
    def onward(y):
        return torch.from_numpy(y.float().numpy().cumsum(-1)).tanh()

    x = X.bfloat16()
    assert_match(compare(lambda: onward(F.silu(x)), lambda: onward(x * x.sigmoid())))
    diverges(compare(lambda: onward(F.silu(x)), lambda: onward(x * (1.01 * x).sigmoid())))


@pytest.mark.parametrize("level", ["full", "sketch"])
def test_data_may_change_places_in_a_sum_but_not_in_a_difference(level):
    def verdict(function):
        a, b = torch.randn(2, 40, 12)
        for path, operands in (("a.h5", (a, b)), ("b.h5", (b.bfloat16(), a.bfloat16()))):
            with opdiff.record(path, level, overwrite=True):
                function(*operands).tanh()
        return opdiff.compare("a.h5", "b.h5").verdict

    assert (verdict(torch.add), verdict(torch.sub)) == ("match", "diverged")


def test_a_sum_of_integers_in_floats_may_be_read():
    def program(_):
        torch.arange(6).sum(dtype=torch.float32).mul(1).item()
        torch.arange(9).sum(dtype=torch.float32).item()

    def cast_first(_):
        torch.arange(6).float().sum().item()
        torch.arange(9).sum(dtype=torch.float32).item()

    assert_match(opdiff.compare(trace_of(program, 0), trace_of(cast_first, 0)))


def test_a_condition_that_only_the_reference_checks_is_no_result():
    def validated():
        return torch.distributions.Categorical(logits=X).entropy()

    def plain():
        return -(X.softmax(-1) * X.log_softmax(-1)).sum(-1)

    assert_match(opdiff.compare(trace_of(validated), trace_of(plain)))
