import itertools

import pytest
import torch
from recording_support import all_bits, recorded
from torch import nn

import opdiff

ONE_STEP = ["forward", "backward", "optimizer"]


def stages(run):
    return [stage for stage, _ in itertools.groupby((op.step, op.phase) for op in run)]


def steps(count):
    return list(itertools.product(range(count), ONE_STEP))


def test_an_optimizer_ends_a_step_and_clipping_and_zeroing_belong_to_it():
    model, x = nn.Linear(2, 2), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recorded() as run:
        for _ in range(3):
            model(x).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert stages(run) == steps(3)
    assert run.trace.steps == 3
    assert run.named("aten.add_", "optimizer")[0].source.code == "optimizer.step()"


def test_several_optimizers_and_an_explicit_step_are_one_step():
    model, x = nn.Linear(2, 2), torch.ones(2)
    optimizers = [torch.optim.Adam([weight]) for weight in model.parameters()]
    with recorded() as run:
        run.step()
        for _ in range(2):
            model(x).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            run.step()
    assert stages(run) == steps(2)


def test_step_ends_a_step_without_an_optimizer():
    with recorded() as run:
        for _ in range(3):
            torch.ones(1)
            run.step()
    assert [op.step for op in run] == [0, 1, 2]


def test_step_before_the_block_is_an_error():
    with pytest.raises(opdiff.OpdiffError, match="has not begun"):
        opdiff.record("run.h5").step()


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closures_ops_are_forward_and_backward(by_name):
    model, x = nn.Linear(2, 2), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def closure():
        model(x).sum().backward()

    with recorded() as run:
        for _ in range(2):
            optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert stages(run) == steps(2)


def test_lbfgs_evaluates_many_times_in_one_step():
    weight = torch.tensor([3.0, -2.0], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = weight.cosh().sum()
        loss.backward()
        return loss

    with recorded() as run:
        optimizer.step(closure)
    assert [(op.step, op.phase) for op in run.named("aten.sinh")] == [(0, "backward")] * 3


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_step_that_grad_scaler_skips_still_ends(fused, unscale):
    def train(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu")
        for x in batches:
            optimizer.zero_grad()
            scaler.scale(model(x).sum()).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return list(model.parameters())

    models = nn.Linear(2, 2), nn.Linear(2, 2)
    models[1].load_state_dict(models[0].state_dict())
    batches = [torch.ones(2), torch.full((2,), torch.inf), torch.ones(2)]
    with recorded() as run:
        weights = train(models[0], batches)
    assert stages(run) == steps(3)
    assert [op.step for op in run.named("aten._amp_update_scale_")] == [0, 1, 2]
    assert all_bits(weights) == all_bits(train(models[1], batches))
