import pytest
import torch
from recording_support import all_bits
from support import assert_match
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opdiff

DRAWS = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "randn_like": torch.randn_like,
    "uniform_": lambda x: x.uniform_(-2, 3),
    "normal_": lambda x: x.normal_(1, 0.5),
    "normal": lambda x: torch.normal(x, 1.0),
    "exponential_": lambda x: x.exponential_(),
    "bernoulli": lambda x: torch.bernoulli(x),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "randint": lambda x: torch.randint(100, x.shape),
    "randperm": lambda x: torch.randperm(50),
    "multinomial": lambda x: torch.multinomial(x[0, 0], 2),
    "out": lambda x: torch.randn(x.shape, out=x),
    "generator": lambda x: x.normal_(generator=torch.Generator().manual_seed(3)),
    "dropout": lambda x: functional.dropout(x, 0.5),
    "dropout2d": lambda x: functional.dropout2d(x, 0.5),
}


def synced(draw, x, name):
    with opdiff.record(name, sync_rng=True):
        return draw(x), torch.rand(3)


@pytest.mark.parametrize("name", DRAWS)
def test_every_dtype_and_layout_draws_alike(name):
    x = torch.full((2, 6, 4, 5), 0.5)
    other = x.bfloat16().contiguous(memory_format=torch.channels_last)
    torch.manual_seed(1)
    first, after_first = synced(DRAWS[name], x.double(), "a.h5")
    torch.manual_seed(2)
    second, after_second = synced(DRAWS[name], other, "b.h5")
    assert first.double().std() > 0
    torch.testing.assert_close(second.double(), first.double(), rtol=2**-7, atol=0)
    assert after_first.equal(after_second)


def test_the_fused_dropout_of_accelerators_gets_the_cpus_mask():
    def gradient(dropout, name):
        x = torch.ones(500, requires_grad=True)
        with opdiff.record(name, sync_rng=True):
            dropout(x.sin()).square().sum().backward()
        return x.grad

    fused = gradient(lambda x: torch.native_dropout(x, 0.25, True)[0], "fused.h5")
    torch.testing.assert_close(fused, gradient(lambda x: functional.dropout(x, 0.25), "plain.h5"))
    assert 0.15 < (fused == 0).float().mean() < 0.35
    assert_match(opdiff.compare("plain.h5", "fused.h5"))


def test_the_programs_own_seeds_and_checkpoints_still_work():
    def gradients(call):
        torch.manual_seed(5)
        layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh())
        call(layer, torch.randn(4, 8)).sum().backward()
        return all_bits(parameter.grad for parameter in layer.parameters())

    with opdiff.record("run.h5", sync_rng=True):
        plain = gradients(lambda layer, x: layer(x))
        assert gradients(lambda layer, x: checkpoint(layer, x, use_reentrant=False)) == plain
        assert not torch.rand(4).equal(torch.rand(4))


def test_a_16_bit_rand_stays_below_one():
    with opdiff.record("run.h5", sync_rng=True):
        assert torch.rand(5000, dtype=torch.bfloat16).max() < 1


def test_a_kernel_out_of_reach_is_named_and_later_draws_stay_alike():
    @torch.library.custom_op("opdiff_test::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x * (torch.rand_like(x) < 0.5) * 2

    x = torch.ones(64)
    plain, fused = synced(functional.dropout, x, "a.h5"), synced(noisy, x, "b.h5")
    assert plain[1].equal(fused[1])
    assert "cannot reach the random numbers inside opdiff_test.noisy" in str(opdiff.check("b.h5"))
