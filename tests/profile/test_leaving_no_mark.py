"""Both profiles leave the model, its arguments and the random streams as they found them."""

import contextlib
import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import opdiff

pytestmark = pytest.mark.parametrize("profile", [opdiff.profile_memory, opdiff.profile_kernels])


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 8, max_norm=0.1)  # which rewrites its own weight
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("rebound", torch.zeros(1))
        self.register_buffer("grown", torch.zeros(0))
        self.register_buffer("expanded", torch.tensor([torch.nan]).expand(3))
        self.generator, self.history, self.calls = torch.Generator(), [], 0

    def forward(self, x, cache, fails):
        assert (x.sum(), self.calls, cache.keys) == (32, 0, [])
        self.rebound = self.rebound + 1
        self.grown.resize_(5).fill_(1)
        self.history.append(torch.rand(1, generator=self.generator))
        self.calls, self.made = 1, random.random() + np.random.rand()
        cache.keys.append(x.mul_(2))
        loss = self.norm(self.table(torch.arange(4)) + torch.rand(4, 8)).square().sum()
        loss.backward()
        self.eval()
        if fails:
            raise KeyError("planted")
        return loss


def streams(model):
    states = torch.get_rng_state(), model.generator.get_state(), np.random.get_state()[1]
    return [state.tolist() for state in states], random.getstate(), np.random.get_state()[2]


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_put_back(profile, fails):
    model, x, cache = Restless(), torch.ones(4, 8), SimpleNamespace(keys=[])
    gradient = model.norm.weight.grad = torch.full((8,), 7.0)
    before, states = copy.deepcopy(model.state_dict()), streams(model)
    tensors = [*model.parameters(), *model.buffers()]
    with pytest.raises(KeyError, match="planted") if fails else contextlib.nullcontext():
        profile(model, (x, cache), {"fails": fails})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert streams(model) == states
    assert (model.history, model.calls, cache.keys, x.sum()) == ([], 0, [], 32)
    assert model.training and model.norm.training and not hasattr(model, "made")
    assert model.norm.weight.grad is gradient and gradient.tolist() == [7] * 8
    assert model.norm.bias.grad is None
    assert not (torch.nn.modules.module._global_forward_hooks or torch.autograd._profiler_enabled())


def test_a_pending_backward_pass_still_works(profile):
    model, leaf = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 1)), torch.randn(8)
    hidden = leaf.requires_grad_().exp()
    pending = model[1](hidden)
    profile(model, hidden)
    pending.backward()
    torch.testing.assert_close(leaf.grad, (model[1].weight[0] * hidden).detach())


def test_a_lazy_model_is_refused(profile):
    with pytest.raises(opdiff.OpdiffError, match="Call the model once first"):
        profile(nn.LazyLinear(2), torch.ones(3))


@pytest.mark.parametrize("outer", [torch.profiler.profile, torch.autograd.profiler.profile])
def test_inside_another_profiler_it_is_an_error_and_that_one_survives(profile, outer):
    with outer() as running:
        with pytest.raises(opdiff.OpdiffError, match="Another profiler is already running"):
            profile(nn.Tanh(), torch.empty(3))
        torch.ones(3).erf()
    assert "aten::erf" in [event.key for event in running.key_averages()]


def test_a_sharded_model_still_trains(profile):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(nn.Sequential(fully_shard(nn.Linear(2, 2)), nn.Linear(2, 1)))
        profile(model, torch.ones(3, 2))
        model(torch.ones(3, 2)).sum().backward()
        assert model[1].bias.grad.to_local().tolist() == [3]
    finally:
        distributed.destroy_process_group()
