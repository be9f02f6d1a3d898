"""What `--backward` differentiates where the plain sum would check nothing."""

import itertools
from pathlib import Path

import pytest
import torch
from faults import planted, scaled
from support import assert_match, blamed, trace_on
from torch import nn

import opdiff
from opdiff._devices.targets import parse_target
from opdiff._run import rehearsal
from opdiff._run.job import Job

_numbers = itertools.count()


def ending_in(last):
    return lambda: (nn.Sequential(nn.Linear(8, 16), nn.Tanh(), last()), (torch.randn(4, 8),))


def recorded(build, target="cpu", cotangent=None):
    path = Path(f"{next(_numbers)}.h5")
    Job(build, parse_target(target), path, backward=True, cotangent=cotangent).record()
    return path


def cotangent_of(path):
    with opdiff.open(path) as trace:
        return trace.environment.get("cotangent")


@pytest.mark.parametrize("last", [lambda: nn.Softmax(-1), lambda: nn.LayerNorm(16)])
def test_a_wrong_backward_kernel_is_found_behind_a_softmax_or_a_norm(last):
    build, fault = ending_in(last), planted("tanh_backward", scaled(0.01))
    report = opdiff.compare(recorded(build), trace_on(build, "cpu", backward=True, fault=fault))
    assert blamed(report) == ("aten.tanh_backward", "kernel")
    assert "has a gradient of zero" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("last", "cotangent"), [(lambda: nn.LayerNorm(16), "ones+random"), (nn.GELU, "ones")]
)
def test_every_target_makes_the_same_choice(last, cotangent):
    targets = "cpu", "cpu+bf16", "cpu+fp64", "cpu+autocast-bf16", "cpu+aot_eager"
    assert {cotangent_of(recorded(ending_in(last), each)) for each in targets} == {cotangent}


def test_the_plain_sum_can_be_asked_for_and_is_then_called_blind():
    build = ending_in(lambda: nn.Softmax(-1))
    plain = recorded(build, cotangent="ones")
    report = opdiff.compare(plain, recorded(build, "cpu+fp64", "ones"))
    assert_match(report)
    assert "Test it with --cotangent random" in " ".join(str(report).split())
    with pytest.raises(opdiff.OpdiffError, match="same --cotangent"):
        opdiff.compare(plain, recorded(build))


def test_trying_the_model_leaves_no_mark_on_it():
    def build():
        model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 2))
        return model, (torch.randn(16, 8),)

    outputs = []
    for path in (recorded(build), trace_on(build, "cpu")):
        with opdiff.open(path) as trace:
            norm = next(op for op in trace if op.name == "aten.native_batch_norm")
            outputs.append([*norm.inputs, *norm.outputs])
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_a_model_that_is_too_large_to_try_gets_both_sums(monkeypatch):
    monkeypatch.setattr(rehearsal, "_MOST_ELEMENTS", 100)
    path = recorded(ending_in(nn.GELU))
    assert cotangent_of(path) == "ones+random"
    assert "the model is too large" in " ".join(str(opdiff.compare(path, path)).split())


@pytest.mark.slow
def test_a_compiled_encoder_that_ends_in_a_norm_matches(inductor):
    def build():
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        return nn.TransformerEncoder(layer, 2), (torch.randn(2, 10, 32),)

    assert_match(opdiff.run(build, "cpu", "cpu+inductor", backward=True))
