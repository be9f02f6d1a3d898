"""`argument`, `input`, `random` and `structure`, and their harmless look-alikes."""

import copy

import numpy as np
import pytest
import torch
from faults import planted, scaled
from support import assert_match, blamed, compare_runs, line_of, trace_of, trace_on
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import opdiff

X = torch.linspace(-2, 2, 96).view(8, 12).sin() * 3
W = torch.linspace(-1, 1, 144).view(12, 12).cos()


def mlp(**options):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(12, 16), nn.LayerNorm(16, **options), nn.GELU(), nn.Linear(16, 4)
    )


def train_step(model):
    model(X.to(model[0].weight.dtype)).square().sum().backward()


def test_other_eps_is_an_argument():
    report = compare_runs(train_step, mlp(eps=1e-5), mlp(eps=1e-6))
    (finding,) = report.findings
    assert (finding.op, finding.cause, finding.module) == (
        "aten.native_layer_norm",
        "argument",
        "1",
    )
    assert finding.details == {"argument": "eps", "reference": "1e-05", "candidate": "1e-06"}


def test_argument_is_found_under_bfloat16_noise_and_only_once():
    exact, approximate = mlp(), mlp().bfloat16()
    approximate[2].approximate = "tanh"
    report = compare_runs(train_step, exact, approximate)
    assert [(f.op, f.cause) for f in report.findings] == [("aten.gelu", "argument")]


def test_edited_literal_is_an_argument():
    before = trace_of(lambda: F.layer_norm(X, [12], eps=1e-5) @ W)
    after = trace_of(lambda: F.layer_norm(X, [12], eps=1e-6) @ W)
    assert blamed(opdiff.compare(before, after)) == ("aten.native_layer_norm", "argument")


@pytest.mark.parametrize(
    ("program", "reference", "candidate", "op"),
    [
        (lambda dim: (W * 2).softmax(dim) @ W, 1, 0, "aten._softmax"),
        (lambda k: (X * k).tanh(), 2, 3, "aten.mul"),
        (lambda start: X.exp()[start : start + 4] @ W, 0, 1, "aten.slice"),
        (lambda at: W.exp().chunk(3)[at] @ W, 0, 1, "aten.mm"),
        (lambda unbiased: X.var(1, unbiased=unbiased).sqrt(), True, False, "aten.var"),
    ],
)
def test_other_whole_number_argument_is_found(program, reference, candidate, op):
    report = compare_runs(program, reference, candidate)
    assert report.culprit.op == op, report
    assert report.culprit.cause == ("structure" if op == "aten.mm" else "argument")


def test_another_spelling_of_one_argument_is_a_match():
    def program(dim):
        return (X if dim > 0 else X.double()).softmax(dim).sum(dim - 1)

    assert_match(compare_runs(program, 1, -1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_finfo_constants_are_no_finding(dtype):
    def program(dtype):
        info, x = torch.finfo(dtype), X.to(dtype)
        masked = torch.where(X > -2, x, torch.tensor(info.min, dtype=dtype))
        return masked.masked_fill(X > 2.5, info.min / 2).softmax(-1).clamp(min=info.tiny)

    assert_match(compare_runs(program, torch.float32, dtype))


def test_number_taken_from_a_tensor_may_drift():
    def program(dtype):
        x = X.to(dtype) @ W.to(dtype)
        return x / x.std().item()

    assert_match(compare_runs(program, torch.float32, torch.bfloat16))


def test_data_that_went_through_numpy_may_drift():
    def program(dtype):
        x = (X.to(dtype) @ W.to(dtype)).float()
        return torch.from_numpy(np.tanh(x.numpy() / 10)) * 2

    assert_match(compare_runs(program, torch.float32, torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_one_changed_weight_is_an_input(dtype):
    changed = mlp().to(dtype)
    changed[3].weight.data[2, 5] *= 1.1
    (finding,) = compare_runs(train_step, mlp(), changed).findings
    assert (finding.op, finding.cause, finding.module) == ("aten.addmm", "input", "3")
    assert finding.details["tensor"] == "3.weight"
    assert "[2, 5]" in finding.message


def test_other_tokens_are_an_input():
    table = nn.Embedding(10, 4)
    report = compare_runs(table, torch.tensor([1, 2, 3]), torch.tensor([1, 2, 4]))
    assert blamed(report) == ("aten.embedding", "input")


def test_input_and_later_kernel_fault_are_both_found():
    wrong = trace_of(lambda x: (x @ W).tanh(), X + 1, fault=planted("tanh", scaled(1e-3)))
    report = opdiff.compare(trace_of(lambda x: (x @ W).tanh(), X), wrong)
    assert [(f.op, f.cause) for f in report.findings] == [
        ("aten.mm", "input"),
        ("aten.tanh", "kernel"),
    ]


def dropped(x):
    hidden = F.dropout(x @ W.to(x.dtype), 0.5)
    return F.dropout(hidden.tanh(), 0.5)


def test_other_seed_is_random_at_the_first_draw():
    report = opdiff.compare(trace_of(dropped, X, seed=0), trace_of(dropped, X, seed=1))
    (finding,) = report.findings
    assert (finding.op, finding.cause, finding.count) == ("aten.bernoulli_", "random", 2)
    assert finding.source.line == line_of(dropped, "hidden =")


def test_same_seed_gives_the_same_dropout_in_any_dtype():
    assert_match(compare_runs(dropped, X.double(), X))


def test_kernel_fault_outranks_earlier_randomness():
    wrong = trace_of(dropped, X, seed=1, fault=planted("tanh", scaled(1e-3)))
    report = opdiff.compare(trace_of(dropped, X), wrong)
    assert [finding.cause for finding in report.findings] == ["kernel", "random"]


def test_unseeded_weights_are_random_unless_a_checkpoint_replaces_them():
    state = copy.deepcopy(nn.Linear(12, 4).state_dict())

    def program(load):
        model = nn.Linear(12, 4)
        if load:
            model.load_state_dict(state)
        for (batch,) in DataLoader(TensorDataset(X), batch_size=4):
            model(batch)

    def under_two_seeds(load):
        return opdiff.compare(trace_of(program, load, seed=0), trace_of(program, load, seed=1))

    assert_match(under_two_seeds(load=True))
    assert blamed(under_two_seeds(load=False)) == ("aten.uniform_", "random")


def test_unseeded_shuffle_is_random_and_not_its_consequences():
    def program():
        for (batch,) in DataLoader(TensorDataset(X), batch_size=4, shuffle=True):
            (batch @ W).tanh()

    report = opdiff.compare(trace_of(program, seed=0), trace_of(program, seed=1))
    assert [finding.cause for finding in report.findings] == ["random"]


def branching(mode):
    hidden = (X @ W.clone().requires_grad_()) / 10
    if mode == "relu":
        hidden = hidden.relu()
    elif mode == "silu":
        hidden = F.silu(hidden)
    elif mode == "logged":
        (hidden.abs() * 2).mean().item()
    (hidden @ W).square().sum().backward()


def test_other_branch_is_structure():
    (finding,) = compare_runs(branching, "relu", "silu").findings
    assert (finding.op, finding.cause, finding.side) == ("aten.silu", "structure", "candidate")
    assert finding.source.line == line_of(branching, "F.silu")


def test_missing_op_is_structure_on_the_side_that_has_it():
    (finding,) = compare_runs(branching, "relu", "none").findings
    assert (finding.op, finding.cause, finding.side) == ("aten.relu", "structure", "reference")


def test_logging_on_one_side_is_counted_and_no_finding():
    report = compare_runs(branching, "none", "logged")
    assert_match(report)
    assert report.coverage.skipped == {"unpaired": 3}
    assert "Unpaired, only in the candidate: 3" in report.to_text(verbose=True)


def test_other_last_op_is_structure():
    def program(activation):
        return activation(X @ W)

    assert blamed(compare_runs(program, torch.relu, torch.tanh)) == ("aten.tanh", "structure")


def test_extra_last_op_of_a_model_is_structure():
    class Model(nn.Module):
        def forward(self, doubled):
            out = X @ W
            return out * 2 if doubled else out

    assert blamed(compare_runs(Model(), False, True)) == ("aten.mul", "structure")


def test_other_batch_size_is_structure_at_the_first_op():
    model = mlp()
    report = compare_runs(
        lambda x: model(x).mean().backward() or model.zero_grad(), X, X[:5].clone()
    )
    assert [(f.op, f.cause, f.module) for f in report.findings] == [
        ("aten.addmm", "structure", "0")
    ]


def test_forgotten_transpose_is_structure():
    def program(transposed):
        hidden = (W * torch.arange(12)).exp()
        return W @ (hidden.t() if transposed else hidden)

    assert blamed(compare_runs(program, False, True)) == ("aten.t", "structure")


def test_train_against_eval_mode_is_found():
    def build(training):
        model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Tanh()).train(training)
        return lambda: (model, (X,))

    traces = []
    for training in (False, True):
        torch.manual_seed(0)
        traces.append(trace_on(build(training), "cpu"))
    (finding,) = opdiff.compare(*traces).findings
    assert (finding.cause, finding.details["argument"]) == ("argument", "training")


def test_other_learning_rate_is_an_argument_of_the_optimizer():
    def program(rate):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for _ in range(2):
            train_step(model)
            optimizer.step()

    (finding,) = compare_runs(program, 1e-3, 2e-3).findings
    assert (finding.cause, finding.phase, finding.step) == ("argument", "optimizer", 0)


def test_dropout_on_one_side_is_structure():
    report = compare_runs(lambda training: F.dropout(X @ W, 0.5, training) @ W, False, True)
    assert blamed(report) == ("aten.bernoulli_", "structure")


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 0.0, "atol": 0.0}])
@pytest.mark.parametrize("how", ["whole", "part", "scatter"])
def test_uninitialised_memory_is_a_finding_only_if_it_reaches_a_result(how, tolerance):
    def program():
        buffer = torch.empty(64)
        if how == "part":
            buffer[:8] = X[:, 0]
        elif how == "scatter":
            buffer[torch.arange(8)] = X[:, 0]
        return (buffer * 2)[:8].sum(), X @ W

    def garbage(value):
        return planted(
            "empty.memory_format", lambda out: out.fill_(value), when=lambda size, **_: size == [64]
        )

    traces = [trace_of(program, fault=garbage(value)) for value in (3.0, float("nan"))]
    report = opdiff.compare(*traces, **tolerance)
    assert report.coverage.skipped["uninitialised"] >= 2
    if how == "whole":
        assert blamed(report) == ("aten.empty", "input")
    else:
        assert_match(report)


def test_write_through_numpy_matches_when_right_and_is_named_when_wrong():
    def program(factor):
        hidden = X @ W
        out = torch.empty_like(hidden)
        np.multiply(hidden.numpy(), factor, out=out.numpy())
        return out.tanh()

    assert_match(compare_runs(program, 0.5, 0.5))
    (finding,) = compare_runs(program, 0.5, 0.51).findings
    assert (finding.op, finding.cause) == ("opdiff.opaque_write", "tolerance")
    assert finding.source.line == line_of(program, "empty_like")


def test_sparse_tensors_are_compared():
    def program(side):
        dtype, dim = side
        sparse = torch.sparse.softmax(W.relu().to(dtype).to_sparse(), dim)
        return (sparse @ W.to(dtype)).tanh()

    report = compare_runs(program, (torch.float64, 0), (torch.float32, 0))
    assert_match(report)
    assert not report.coverage.skipped
    report = compare_runs(program, (torch.float64, 0), (torch.float32, 1))
    assert blamed(report) == ("aten._sparse_softmax", "argument")


def test_trace_that_ended_early_is_inconclusive():
    with pytest.raises(RuntimeError), opdiff.record("failed.h5"):
        (X @ W) @ X
    report = opdiff.compare(trace_of(lambda: (X @ W) @ X.t()), "failed.h5")
    assert (report.verdict, report.culprit) == ("inconclusive", None)
    assert "RuntimeError" in str(report)


def test_only_views_is_inconclusive():
    assert compare_runs(lambda x: x.t()[0], X, X).verdict == "inconclusive"


@pytest.mark.parametrize("steps", [1, 2])
def test_stray_detach_is_structure_and_names_the_parameters(steps):
    def program(detached):
        encoder, head = nn.Linear(12, 12), nn.Linear(12, 2)
        optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], 0.1)
        for _ in range(steps):
            hidden = encoder(X).tanh()
            head(hidden.detach() if detached else hidden).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    (finding,) = compare_runs(program, False, True).findings
    assert (finding.cause, finding.side, finding.step) == ("structure", "reference", 0)
    assert sorted(finding.details["parameters"]) == ["bias", "weight"]
    assert finding.source.line == line_of(program, "encoder(X)")


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_cast_that_drops_the_fraction_is_structure(dtype):
    report = compare_runs(lambda to: (X * 10).to(to).float() @ W, torch.float32, dtype)
    assert blamed(report) == ("aten._to_copy", "structure")


def test_write_to_another_row_of_a_cache_is_blamed_on_the_write():
    def program(row):
        cache = torch.zeros(4, 12)
        cache[row] = X[0].exp()
        return cache @ W

    report = compare_runs(program, 1, 2)
    assert blamed(report) == ("aten.copy_", "structure")


def test_layers_called_in_another_order_are_a_match():
    first, second = nn.Linear(12, 4), nn.Linear(12, 4)

    def program(swapped):
        if swapped:
            b = second(X)
        a = first(X)
        if not swapped:
            b = second(X)
        return a * b.exp()

    assert_match(compare_runs(program, False, True))


def test_random_op_that_differs_slightly_from_one_seed_is_not_blamed_on_the_seed():
    for name, arguments, cause in (
        ("native_dropout", (X, 0.5, True), "kernel"),  # it returns its mask, so it can be replayed
        ("poisson", (X.abs() + 3,), "tolerance"),
    ):
        draw = getattr(torch, name)
        wrong = trace_of(draw, *arguments, fault=planted(name, scaled(0.1)))
        assert blamed(opdiff.compare(trace_of(draw, *arguments), wrong)) == (f"aten.{name}", cause)


def test_token_sent_to_another_expert_is_a_flipped_choice_and_not_structure():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(12, 4)
            self.experts = nn.ModuleList(nn.Linear(12, 12) for _ in range(4))

        def forward(self, x):
            out, chosen = torch.zeros_like(x), self.router(x).argmax(-1)
            for number, expert in enumerate(self.experts):
                rows = (chosen == number).nonzero()[:, 0]
                out = out.index_add(0, rows, expert(x[rows]))
            return out

    def build():
        return Mixture(), (torch.randn(2000, 12),)

    report = opdiff.compare(*(trace_on(build, t, backward=True) for t in ("cpu", "cpu+bf16")))
    assert {(f.cause, f.details.get("how")) for f in report.findings} == {
        ("precision", "flipped choice")
    }, report
