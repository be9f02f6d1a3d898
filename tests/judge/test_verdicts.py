"""Small pairs whose verdict is beyond dispute. Each is one function, run with False and True."""

import pytest
import torch
from support import compare_runs
from torch import nn
from torch.nn import functional as F

CASES = {}


def differs(text=""):
    """`text` is in the culprit's line."""
    return lambda case: CASES.update({case.__name__: (case, "diverged", text)})


def agrees(case):
    CASES[case.__name__] = case, "match", ""


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def train(model, optimizer, steps, before=lambda step: None):
    for step in range(steps):
        before(step)
        optimizer.zero_grad()
        model(torch.randn(6, 8).to(model[0].weight.dtype)).float().square().mean().backward()
        optimizer.step()
    return model[0].weight.detach().float() * 2


# A scalar argument that resembles a dtype's constant, or a logged number.
@differs("x * ")
def scale_by_an_eighth(bad):
    x = torch.randn(4, 8)
    return mlp()(x * (0.125 if bad else 1.0))


@differs("layer_norm")
def eps_eight_times(bad):
    return mlp()(F.layer_norm(torch.randn(4, 8) / 100, (8,), eps=8e-4 if bad else 1e-4))


@differs("x * ")
def decay_near_one(bad):
    x = torch.randn(4, 8)
    for _ in range(50):
        x = x * (0.999 if bad else 1.0)
    return x


@differs("x / ")
def scale_after_logging(bad):
    dtype = torch.float32 if bad else torch.float64
    x = mlp().to(dtype)(torch.randn(4, 8).to(dtype))
    x.mean().item()
    return x / (4 if bad else 2)


# Memory from `empty`.
@differs("gelu")
def fault_after_baddbmm(bad):
    q, k = torch.randn(2, 5, 8), torch.randn(2, 8, 5)
    scores = torch.baddbmm(torch.empty(2, 5, 5), q, k, beta=0)
    return F.gelu(scores, approximate="tanh" if bad else "none")


@differs("empty")
def empty_for_zeros(bad):
    torch.use_deterministic_algorithms(True)  # or the memory might hold zeros by chance
    total = torch.empty(64, 64) if bad else torch.zeros(64, 64)
    torch.use_deterministic_algorithms(False)
    total[:32] = 1
    return mlp()((total + 1)[-4:, :8])


# One side does less, or the difference lies far from any paired op.
@differs()
def one_iteration_fewer(bad):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    for _ in range(3 if bad else 4):
        x = layer(x).tanh()
    return x


@differs()
def long_rewrite(bad):
    x = torch.rand(700, 8)
    if not bad:
        return mlp()(x.sum(0) / 700)
    total = torch.zeros(8)
    for row in x[:650]:
        total = total + row
    return mlp()(total / 700)


@differs("optimizer.step")
def loop_optimizer_late_fault(bad):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=not bad)

    def change(step):
        if bad and step == 6:
            optimizer.param_groups[0].update(lr=5e-2)

    return train(model, optimizer, 10, change)


@differs()
def padded_rows_unmasked(bad):
    model, rows = mlp(), [torch.randn(n, 8) for n in (3, 5, 7)]
    if not bad:
        return torch.stack([model(row).mean(0) for row in rows])
    return model(nn.utils.rnn.pad_sequence(rows, batch_first=True)).mean(1)


# Harm that no single step shows, or that stays under a fixed bound.
@differs()
def updates_too_small_for_bfloat16(bad):
    model = mlp().to(torch.bfloat16 if bad else torch.float32)
    start = model[0].weight.detach().float().clone()
    return train(model, torch.optim.SGD(model.parameters(), lr=1e-3), 40) / 2 - start


@differs("positions")
def positions_in_bfloat16(bad):
    positions = torch.arange(700.0).to(torch.bfloat16 if bad else torch.float32).float()
    return mlp()((positions[:, None] * torch.logspace(-2, -0.7, 8)).sin())


# Tensors that are not plain, or that torch did not write.
@differs()
def sparse_result(bad):
    a = torch.randn(6, 6).relu().to_sparse()
    return torch.sparse.softmax(a, 0 if bad else 1)


@differs()
def jagged_result(bad):
    x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged)
    return F.gelu(x) if bad else F.relu(x)


@differs()
def written_by_numpy(bad):
    x, out = torch.randn(4, 8), torch.empty(4, 8)
    out.numpy()[:] = x.numpy() * (3 if bad else 2)
    return mlp()(out)


# These compute the same thing.
@agrees
def accumulation(split):
    model, x = mlp(), torch.randn(8, 8)
    for part in x.chunk(2 if split else 1):
        (model(part).square().sum() / 8).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@agrees
def batch_against_rows(split):
    model, x = mlp(), torch.randn(4, 8)
    return torch.cat([model(row) for row in x.split(1)]) if split else model(x)


@agrees
def loop_optimizer(loop):
    model = mlp()
    return train(model, torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=not loop), 10)


@agrees
def long_rewrite_right(loop):
    x = torch.rand(700, 8)
    return mlp()((sum(x) if loop else x.sum(0)) / 700)


@agrees
def baddbmm_into_empty(fused):
    q, k = torch.randn(2, 5, 8), torch.randn(2, 8, 5)
    return (torch.baddbmm(torch.empty(2, 5, 5), q, k, beta=0) if fused else q @ k).softmax(-1)


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    case, verdict, text = CASES[name]
    report = compare_runs(case, False, True)
    assert report.verdict == verdict, report
    assert verdict == "match" or text in report.culprit.source.code, report


@pytest.mark.parametrize("name", CASES)
def test_verdict_with_the_sides_swapped(name):
    case, verdict, _ = CASES[name]
    assert (report := compare_runs(case, True, False)).verdict == verdict, report
