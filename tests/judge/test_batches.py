"""Batches, linking by columns and local twins must answer as the op-by-op way does."""

import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from faults import noisy, one_element, planted, scaled, shifted
from support import assert_match, blamed, line_of, trace_of
from torch import nn
from torch.nn import functional as F

import opdiff
from opdiff._check import batching
from opdiff._check.rating import judge_op
from opdiff._check.replay import plain_torch
from opdiff._compare import examining
from opdiff._evidence.metrics import Tolerance, measure
from opdiff._evidence.stacks import measure_stacks
from opdiff._findings.figures import are_known, as_metrics
from opdiff._match import measuring, pairing, routine
from opdiff._match.rejoining import Rejoining

CALLS = {
    "mm": lambda x, w: x @ w,
    "addmm": lambda x, w: F.linear(x, w, w[0]),
    "tanh": lambda x, w: x.tanh(),
    "add.Tensor": lambda x, w: x + w[0],
    "_softmax": lambda x, w: x.softmax(-1),
    "native_layer_norm": lambda x, w: F.layer_norm(x, [24], w[0], w[1]),
    "sum.dim_IntList": lambda x, w: x.sum(0),
    "relu": lambda x, w: x.relu(),
    "cat": lambda x, w: torch.cat([x, w]),
    "mul_.Tensor": lambda x, w: x.mul_(w[0]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_a_batch_clears_sound_ops_and_none_that_a_replay_blames(name, dtype):
    chance, unit = random.Random(f"{name} {dtype}"), torch.finfo(dtype).eps
    faults = [
        chance.choice([scaled, shifted, noisy, one_element])(unit * 1.3**n) for n in range(36)
    ]
    spoilers = iter([lambda out: None] * 8 + faults)

    def is_the_call(*args, **_):  # and not a spoiler's own arithmetic
        return getattr(args[-1], "shape", ()) == (24,) if name.endswith(".Tensor") else True

    rows, weight = torch.randn(44, 6, 24).to(dtype), torch.randn(24, 24).to(dtype)
    inputs, fault = (
        [x.clone() for x in rows],
        planted(name, lambda out: next(spoilers)(out), when=is_the_call),
    )
    path = trace_of(lambda: [CALLS[name](x, weight) for x in inputs], fault=fault)
    with opdiff.open(path) as trace, plain_torch():
        ops = list(trace.named("aten." + name.partition(".")[0]))
        scores, errors = batching.clear_together(trace, np.array([op.index for op in ops]))
        alone = list(map(judge_op, ops))
    assert (scores[:8] <= 0.5).all() and sum(each.is_wrong for each in alone) >= 8
    for score, error, judgement in zip(scores, errors, alone, strict=True):
        if not math.isnan(score):
            assert not judgement.is_wrong and error == pytest.approx(judgement.error, rel=1e-6)


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(1e-3, 0)])
@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("float64", "float32"), ("float32", "bfloat16"), ("half", "float")]
)
def test_stacks_are_measured_as_each_pair_is(dtypes, tolerance):
    left = torch.randn(12, 5, 7) * torch.logspace(-3, 3, 12)[:, None, None]
    right = left * (1 + torch.randn(12, 5, 7) * torch.logspace(-7, -1, 12)[:, None, None])
    left[1, 0, 0], left[2, 1], right[2, 1], right[3, 2, 2] = 0, -math.inf, -math.inf, math.nan
    left, right = (
        t.to(getattr(torch, dtype)) for t, dtype in zip((left, right), dtypes, strict=True)
    )
    found = measure_stacks(left, right, tolerance)
    assert are_known(found).tolist() == [at not in (2, 3) for at in range(12)]
    for at in np.flatnonzero(are_known(found)):
        alone, stacked = measure(left[at], right[at], tolerance), as_metrics(found[at], (5, 7))
        assert stacked.worst_index == alone.worst_index
        figures = (dataclasses.asdict(m) | {"worst_index": 0} for m in (stacked, alone))
        assert next(figures) == pytest.approx(next(figures), rel=1e-5)


def training(dtype, slip=None):
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 6)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, foreach=False)
    batches = torch.randn(6, 4, 6).to(dtype)
    for step, x in enumerate(batches):
        y = model(x)
        operand = y.t() if slip == "view" and step == 4 else y.reshape(6, 4)
        operand = (y * 2).reshape(6, 4) if slip == "op" and step == 4 else operand
        loss = (x @ operand).square().mean() + (
            y * (x if slip == "data" and step == 4 else y)
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("slip", "tolerance"),
    [(None, {}), ("view", {}), ("op", {}), ("data", {}), (None, {"rtol": 1e-3})],
)
def test_batches_and_columns_change_no_finding_and_no_figure(slip, tolerance, monkeypatch):
    traces = trace_of(training, torch.float64), trace_of(training, torch.float32, slip)
    quick = opdiff.compare(*traces, **tolerance)
    assert quick.verdict == ("diverged" if slip else "match")
    for module in (batching, measuring, routine):
        monkeypatch.setattr(module, "_FEWEST", math.inf)
    slow = opdiff.compare(*traces, **tolerance)
    assert str(quick) == str(slow)
    ours, theirs = (report.to_dict()["differences"] for report in (quick, slow))
    assert len(ours) > 100
    for a, b in zip(ours, theirs, strict=True):
        assert a.pop("metrics") | {"worst_index": 0} == pytest.approx(
            b.pop("metrics") | {"worst_index": 0}
        )
        assert a.pop("source") == b.pop("source")
        loose = {"budget": 0, "own_error": 0}
        assert a | loose == pytest.approx(b | loose)
        assert (a["own_error"] or 0) == pytest.approx(b["own_error"] or 0, rel=1e-4, abs=1e-14)


class Attending(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.up, self.qkv, self.scale = nn.Linear(64, 512), nn.Linear(512, 48), scale
        self.down = nn.Linear(16, 700)

    def forward(self, x):
        q, k, v = self.qkv(self.up(x).tanh()).unflatten(-1, (3, 1, 16)).permute(2, 0, 3, 1, 4)
        if self.scale is None:
            return self.down(F.scaled_dot_product_attention(q, k, v))
        weights = (q @ k.mT * self.scale).softmax(-1)
        return self.down(weights @ v)


def attend(scale):
    Attending(scale)(torch.randn(2, 8, 64) * 4).square().mean().backward()


def test_what_is_identical_to_its_sketch_is_not_replayed(monkeypatch):
    torch.manual_seed(0)
    with opdiff.record("sketches.h5", level="sketch"):
        attend(0.25)
    checked, check = set(), examining.check_ops

    def noting(graph, indices, *rest):
        checked.add(graph.trace[int(indices[0])].name)
        return check(graph, indices, *rest)

    monkeypatch.setattr(examining, "check_ops", noting)
    assert_match(opdiff.compare("sketches.h5", trace_of(attend, 0.25)))
    assert checked == {"aten.uniform_"}  # whose tensor was uninitialised


def test_twins_run_only_where_the_sides_differ(monkeypatch):
    monkeypatch.setattr(pairing, "Twins", type("Refused", (), {}))
    report = opdiff.compare(trace_of(attend, None), trace_of(attend, 0.25))
    assert_match(report)
    assert "they are equal in exact" in " ".join(str(report).split())


@pytest.mark.parametrize("scale", [0.5, 0.2501])
def test_a_rewrite_that_differs_is_left_to_the_whole_twins(scale, monkeypatch):
    traces = trace_of(attend, None), trace_of(attend, scale)
    report = opdiff.compare(*traces)
    assert blamed(report) and report.culprit.source.line == line_of(Attending, "* self.scale")
    monkeypatch.setattr(Rejoining, "run", lambda self: False)
    assert opdiff.compare(*traces).to_dict() == report.to_dict()


@pytest.mark.parametrize("alphas", [1, 9])
def test_a_damaged_byte_is_found_in_a_batch(alphas):
    marked = torch.full((16,), 123.456)

    def chain(dtype):
        x = torch.zeros(16, dtype=dtype)
        for turn in range(90):
            x = torch.add(x, marked.to(dtype) * 0 + 1 / 3, alpha=1 + turn % alphas)
        return x

    paths = trace_of(chain, torch.float64), trace_of(chain, torch.float32)
    data = paths[1].read_bytes()
    at = data.index(chain(torch.float32).numpy().tobytes())
    paths[1].write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with pytest.raises(opdiff.TraceError, match="fail their checksum"):
        opdiff.compare(*paths)


def test_an_op_that_vmap_has_no_rule_for_prints_nothing(capfd):
    rows = [torch.randn(5) for _ in range(9)]
    assert_match(opdiff.check(trace_of(lambda: [row.lerp_(rows[0].cos(), 0.3) for row in rows])))
    assert not capfd.readouterr().err
