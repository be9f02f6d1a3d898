"""One autocast block around a whole training loop keeps serving the bfloat16 copies of the weights
from the first step, so the forward pass never sees an update. From X-GenGroup/Flow-Factory#186."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 4)

    def forward(self, x):
        h = self.up(x)  # culprit
        return self.down(F.silu(h))


def setup():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(32, 16)
    return model, torch.optim.SGD(model.parameters(), lr=0.3), x, x[:, :4].tanh()


def reference():
    model, optimizer, x, y = setup()
    losses = []
    for _ in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def optimise(model, optimizer, x, y):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def fixed():
    state = setup()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        history = [optimise(*state) for _ in range(4)]
    return torch.stack(history)


def candidate():
    state = setup()
    with torch.autocast("cpu", torch.bfloat16):  # culprit
        history = [optimise(*state) for _ in range(4)]
    return torch.stack(history)
