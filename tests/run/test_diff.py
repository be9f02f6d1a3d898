"""`diff`, `assert_same` and `result`: two implementations, down to the line where they part."""

import collections
import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from forking import forked_command
from support import assert_match, call_cli, line_of, trace_of
from torch import nn
from torch.nn import functional as F

import opdiff

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))
W = torch.randn(8, 8, generator=torch.Generator().manual_seed(2)) / 3


def words(report):
    return " ".join(str(report).split())


def culprit_of(report):
    assert report.verdict == "diverged", report
    return report.culprit


def fused_norm(x):
    return F.layer_norm(x @ W, [8], eps=1e-3).exp()


def norm_by_hand(x, unbiased=False):
    h = x @ W
    centred = h - h.mean(-1, keepdim=True)
    spread = (h.var(-1, unbiased=unbiased, keepdim=True) + 1e-3).rsqrt()
    return (centred * spread).exp()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_line_inside_a_hand_written_fused_op_is_named_with_its_counterpart(dtype):
    class Norm(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x.float()).to(x.dtype)

    comparison = opdiff.Comparison(candidate=f"cpu+{dtype}")
    comparison.assert_same(fused_norm, Norm(norm_by_hand), X)
    report = comparison.diff(fused_norm, Norm(lambda x: norm_by_hand(x, unbiased=True)), X)
    found = report.to_dict()["culprit"]
    assert (found["side"], found["source"]["line"]) == ("candidate", line_of(norm_by_hand, "var("))
    assert found["counterpart"]["op"] == "aten.native_layer_norm"
    assert found["counterpart"]["side"] == "reference"
    assert "Instead, on the reference: aten.native_layer_norm" in str(report)
    report.write_html("report.html")
    assert "Instead, on the reference" in Path("report.html").read_text()


def rotate(x, start):
    positions = torch.arange(start, start + len(x))
    return x * torch.outer(positions, 0.7 ** torch.arange(8.0)).cos()


def test_a_wrong_position_is_followed_back_to_where_it_was_made():
    def row_by_row(x, late):
        rows = [rotate(row @ W, at + late * (at == 2)) for at, row in enumerate(x.split(1))]
        return torch.cat(rows).tanh()

    def whole(x, _late):
        return rotate(x @ W, 0).tanh()

    opdiff.assert_same(whole, row_by_row, X, 0)
    found = culprit_of(report := opdiff.diff(whole, row_by_row, X, 1))
    assert found.origin.source.line == line_of(rotate, "positions =")
    assert "int64[1], which is 3" in words(report)
    assert "all within [2, :]" in words(report)


@pytest.mark.parametrize(
    ("change", "key", "text"),
    [
        (lambda y: y * 0.125, "factor", "the reference's times 0.125"),
        (lambda y: y + 2, "offset", "the reference's plus 2"),
        (lambda y: y.t(), "transposed", "dimensions 0 and 1 swapped"),
        (lambda y: F.pad(y, (1, -1)), "shifted", "shifted by 1 along dimension 1"),
        (lambda y: y.flip(0), "permuted", "in another order"),
    ],
)
def test_a_simple_difference_is_said(change, key, text):
    report = opdiff.diff(lambda: F.silu(W), lambda: change(W * W.sigmoid()))
    assert key in culprit_of(report).details and text in words(report)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    extras: dict


WRAPPERS = {
    "tensor": lambda y: y,
    "nested": lambda y: {"a": [X, (None, "text", y)]},
    "dataclass": lambda y: Output(X, {"deep": [[[[[[[[y]]]]]]]]}),
    "registered class": lambda y: collections.deque([y]),
    "object": lambda y: (X.exp(), torch.distributions.Normal(y, 1.0)),
    "number": lambda y: (X.exp(), y.sum().item()),
    "array": lambda y: (X.exp(), y.numpy()),
    "read later": lambda y: (y, y.square().mean()),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_whatever_is_returned_is_a_result(name):
    wrap = WRAPPERS[name]
    opdiff.assert_same(lambda: wrap(F.silu(X)), lambda: wrap(X * X.sigmoid()))
    culprit_of(opdiff.diff(lambda: wrap(F.silu(X)), lambda: wrap(-X * X.sigmoid())))


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-4, "atol": 1e-5}], ids=len)
@pytest.mark.parametrize(
    "candidate",
    [
        lambda: (X.cos(), X.sin()),
        lambda: (X.sin(),),
        lambda: (X.sin(), X.cos(), X.tan()),
        lambda: (X.sin(), X.cos().flatten()),
        lambda: (X.sin(), (X.cos(), X)[1]),
        lambda: {"0": X.sin(), "1": X.cos()},
    ],
    ids=["swapped", "fewer", "more", "flattened", "an input", "a dict"],
)
def test_results_must_agree_in_place_and_shape(candidate, tolerance):
    culprit_of(opdiff.Comparison(**tolerance).diff(lambda: (X.sin(), X.cos()), candidate))


def test_numbers_that_python_made_are_compared_too():
    opdiff.assert_same(lambda: (X.sin(), 3, 0.5), lambda: (X.sin(), 3, 0.5))
    culprit_of(opdiff.diff(lambda: (X.sin(), 3), lambda: (X.sin(), 4)))
    culprit_of(opdiff.diff(lambda: (X.sin(), 0.5), lambda: (X.sin(), 0.51)))
    report = opdiff.diff(lambda: (X.sin(), "cat"), lambda: (X.sin(), "dog"))
    assert "No recorded op made it" in culprit_of(report).message
    x = X.bfloat16()
    opdiff.assert_same(
        lambda: x.exp().mean().item(), lambda: sum(r.exp().mean().item() for r in x) / 6
    )


def test_what_cannot_be_compared_is_said():
    report = opdiff.diff(lambda: (X.sin(), object()), lambda: (X.sin(), object()))
    assert "object with no tensor in it" in words(report)


@pytest.mark.parametrize(
    ("own", "same", "other"),
    [({0, 8}, {8, 0}, {0, 9}), ({"a", "b"}, frozenset("ba"), {"a"}), (b"ab", b"ab", b"ac")],
)
def test_sets_and_bytes_are_results(own, same, other):
    opdiff.assert_same(lambda: (X + X, own), lambda: (X * 2, same))
    assert opdiff.diff(lambda: (X + X, own), lambda: (X * 2, other)).verdict == "diverged"


def test_empty_results_and_a_reference_in_numpy_match():
    opdiff.assert_same(lambda x: x * 2, lambda x: x + x, X[:0])
    opdiff.assert_same(torch.tanh, lambda x: np.tanh(x.numpy()), X)
    culprit_of(opdiff.diff(lambda x: x * 2, lambda x: (x + x)[:, 1:], X[:0]))


def test_functions_that_return_nothing_are_judged_by_what_they_do_to_their_arguments():
    def in_place(x):
        x.clamp_(min=0)

    def forgetful(x):
        x.clamp(min=0)

    def by_relu(x):
        x.relu_()

    opdiff.assert_same(in_place, by_relu, X)
    culprit_of(opdiff.diff(in_place, forgetful, X))


def test_a_fused_bias_whose_gradient_is_partly_zero_pairs_with_its_pieces():
    attention = nn.MultiheadAttention(8, 1)
    weights, biases = (
        [piece.detach().clone().requires_grad_() for piece in fused.chunk(3)]
        for fused in (attention.in_proj_weight, attention.in_proj_bias.data.normal_())
    )

    def port(x, scale):
        q, k, v = (F.linear(x, *each) for each in zip(weights, biases, strict=True))
        scores = q @ k.T * scale
        return attention.out_proj(scores.softmax(-1) @ v)

    def original(x, _scale):
        return attention(x, x, x)[0]

    opdiff.Comparison(backward=True).assert_same(original, port, X, 8**-0.5)
    found = culprit_of(opdiff.Comparison(backward=True).diff(original, port, X, 0.3))
    assert found.source.line == line_of(port, "scores =")


def test_an_option_given_to_the_callables_is_pointed_out():
    with pytest.raises(TypeError) as raised:
        opdiff.assert_same(lambda x: x, lambda x: x, X, rtol=1e-3)
    assert "opdiff.Comparison(rtol=" in raised.value.__notes__[0]
    with pytest.raises(opdiff.OpdiffError, match=r"use opdiff\.diff"):
        opdiff.compare(X, X)


def test_what_is_not_returned_plays_no_part():
    opdiff.assert_same(lambda: (X.exp().cumsum(0), X.sin())[1], lambda: X.sin())


def test_a_function_that_returns_nothing_against_one_that_does_is_an_error():
    with pytest.raises(opdiff.OpdiffError, match="reference returns something, and the cand"):
        opdiff.diff(X.sin, lambda: (X.sin(), None)[1])


def test_each_side_has_its_own_arguments_and_seed_and_the_callers_state_is_kept():
    def spoiling(x, *, options):
        options.append(random.random())
        return x.mul_(np.random.rand() + sum(options)).add_(torch.rand(8))

    leaf, options = X.clone().requires_grad_(), []
    x, states = leaf * 1, (torch.get_rng_state(), random.getstate(), np.random.get_state()[1])
    with torch.no_grad():
        assert "all identical" in str(opdiff.diff(spoiling, spoiling, x, options=options))
    assert torch.equal(x, X) and not options
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert np.array_equal(states[2], np.random.get_state()[1])


def test_gradients_are_compared_where_asked_and_the_callers_are_kept():
    layer = nn.Linear(8, 8)
    layer.weight.grad = earlier = torch.ones(8, 8)

    def port(x, stops):
        h = x @ layer.weight.T + layer.bias
        return (
            h - (h.mean(-1, keepdim=True).detach() if stops else h.mean(-1, keepdim=True))
        ).exp()

    def original(x, _stops):
        return (layer(x) - layer(x).mean(-1, keepdim=True)).exp()

    with_gradients = opdiff.Comparison(backward=True)
    assert "2 gradients" in str(with_gradients.diff(original, port, X, False))
    with_gradients.assert_same(original, port, X, False)
    opdiff.assert_same(original, port, X, True)
    assert culprit_of(with_gradients.diff(original, port, X, True)).phase == "backward"
    assert layer.weight.grad is earlier and earlier.eq(1).all() and layer.bias.grad is None


def test_a_target_leaves_the_callers_module_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    assert_match(report := opdiff.Comparison(candidate="cpu+bf16").diff(model, model, X))
    assert report.to_dict()["results"][0]["relative_l2"] > 1e-4
    assert model[0].weight.dtype == torch.float32


def test_assert_same_raises_with_the_report_and_keeps_the_traces_only_then():
    assert not opdiff.diff(torch.tanh, torch.tanh, X).traces
    with pytest.raises(AssertionError, match=r"(?s)DIVERGED.*aten\.sigmoid.*test_diff\.py"):
        opdiff.assert_same(lambda x: x.tanh(), lambda x: x.sigmoid(), X)


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (X, X), "must be a function or a module, not a Tensor"),
        ({}, (torch.sin, torch.sin, (n for n in ())), "cannot be copied"),
        ({"candidate": "cpu+bf16"}, (X.sin, X.sin), "casts modules and arguments"),
        ({"backward": True}, (X.sin, X.sin), "requires grad"),
        ({"rtol": -1}, (X.sin, X.sin), "rtol"),
    ],
)
def test_bad_input_is_a_clear_error(options, args, message):
    with pytest.raises(opdiff.OpdiffError, match=message):
        opdiff.Comparison(**options).diff(*args)


def test_result_does_nothing_outside_a_recording_or_in_compiled_code():
    def program(x):
        opdiff.result("inner", x.sin())
        return x.cos()

    assert torch.equal(program(X), torch.compile(program, backend="eager", fullgraph=True)(X))
    with pytest.raises(opdiff.OpdiffError, match="takes a name first"):
        opdiff.result(X, "logits")


def scores(rows, temperature=1.0, shift=0):
    for part in X.roll(shift, 0).split(rows):
        opdiff.result("logprobs", (part @ W / temperature).log_softmax(-1))
        part.exp()


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-4, "atol": 1e-5}], ids=len)
def test_a_name_given_once_pairs_with_the_same_name_given_for_each_piece(tolerance):
    whole = trace_of(scores, 6)
    assert_match(opdiff.compare(whole, trace_of(scores, 2), **tolerance))
    culprit_of(opdiff.compare(whole, trace_of(scores, 2, 0.9), **tolerance))
    culprit_of(opdiff.compare(whole, trace_of(scores, 1, 1.0, 1), **tolerance))
    assert_match(opdiff.compare(trace_of(scores, 3), trace_of(scores, 2), **tolerance))
    fewer = trace_of(lambda: opdiff.result("logprobs", (X[:4] @ W).log_softmax(-1)))
    culprit_of(opdiff.compare(trace_of(scores, 2), fewer, **tolerance))


def test_names_on_one_side_only_play_no_part():
    def program(names):
        y = X.sin()
        opdiff.result("y", y) if names else None
        return y.exp()

    assert_match(report := opdiff.compare(trace_of(program, False), trace_of(program, True)))
    assert "Only the candidate names its results" in words(report)


SCRIPT = """\
import torch
calls = []
x = torch.randn(4, 8)

def reference():
    calls.append(1)
    return torch.softmax(x * len(calls), -1)

def port(dim=-1):
    calls.append(1)
    odds = (x * len(calls)).exp()
    return odds / odds.sum(dim, keepdim=True)

def wrong():
    return port(0)

def broken():
    return x @ x
"""


def test_the_command_runs_each_function_in_a_fresh_process():
    Path("m.py").write_text(SCRIPT)
    done = forked_command("diff", "m.py:reference", "m.py:port")
    assert done.returncode == 0, done.stdout + done.stderr
    done = forked_command("diff", "m.py:reference", "m.py:wrong", "--json", "-", "--keep", "kept")
    assert done.returncode == 1 and Path("kept/candidate.h5").exists()
    assert "odds" in json.loads(done.stdout)["culprit"]["source"]["code"]
    done = forked_command("diff", "m.py:broken", "m.py:port")
    assert done.returncode == 2 and "m.py:broken raised RuntimeError" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a.h5", "b.h5"], "use `opdiff compare`"),
        (["m.py:reference", "gone.py:port"], "gone.py does not exist"),
        (["m.py:reference", "m.py:port", "--candidate", "cpu+bf16"], "keeps to itself"),
    ],
)
def test_the_command_refuses_bad_input_before_it_records(capfd, monkeypatch, args, message):
    Path("m.py").write_text(SCRIPT)
    done = call_cli(capfd, monkeypatch, "diff", *args)
    assert done.returncode == 2 and message in " ".join(done.stderr.split())


def test_an_autocast_target_does_not_train_on_stale_weights():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
        return model

    comparison = opdiff.Comparison(candidate="cpu+autocast-bf16")
    assert_match(comparison.diff(train, train, nn.Linear(8, 8)))


@pytest.mark.parametrize("port_is_candidate", [True, False])
def test_a_port_that_only_lacks_gradients_has_no_forward_op_blamed(port_is_candidate):
    torch.manual_seed(0)
    cell, head = nn.GRUCell(8, 8), nn.Linear(8, 2)

    def port(x):
        reset, update, new = F.linear(x, cell.weight_ih, cell.bias_ih).chunk(3, 1)
        from_state = F.linear(x, cell.weight_hh, cell.bias_hh).chunk(3, 1)
        new = (new + (reset + from_state[0]).sigmoid() * from_state[2]).tanh()
        update = (update + from_state[1]).sigmoid()
        return head(((1 - update) * new + update * x).detach())

    sides = (lambda x: head(cell(x, x)), port)[:: 1 if port_is_candidate else -1]
    culprit = culprit_of(opdiff.Comparison(backward=True).diff(*sides, X))
    assert (culprit.phase, len(culprit.details.get("parameters", ()))) == ("backward", 4)
    assert "detach()" in culprit.message
