"""`optim.AdamW` against in-place updates, over three steps."""

import torch
import torch.nn.functional as F
from torch import nn

from mutation.computations import draw, redrawn


def prepare(dtype):
    model = redrawn(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)), dtype)
    return model, draw(dtype, 3, 16, 6), draw(dtype, 3, 16, 4)


def library(model, x, target):
    # A large eps keeps a gradient that rounds across zero from flipping a whole update.
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, (0.8, 0.9), 1e-2, weight_decay=0.3)
    for step in range(3):
        optimizer.zero_grad()
        F.mse_loss(model(x[step]), target[step]).backward()
        optimizer.step()
    return list(model.parameters())


@torch.no_grad()
def update(p, m, v, t, lr=0.1, beta1=0.8, beta2=0.9):
    p.mul_(1 - lr * 0.3)
    m.mul_(beta1).add_(p.grad, alpha=1 - beta1)
    v.mul_(beta2).add_(p.grad * p.grad, alpha=1 - beta2)
    m_hat = m / (1 - beta1**t)
    v_hat = v / (1 - beta2**t)
    p.sub_(lr * m_hat / (v_hat.sqrt() + 1e-2))


def by_hand(model, x, target):
    first = [torch.zeros_like(p) for p in model.parameters()]
    second = [torch.zeros_like(p) for p in model.parameters()]
    for step in range(3):
        model.zero_grad()
        F.mse_loss(model(x[step]), target[step]).backward()
        for p, m, v in zip(model.parameters(), first, second, strict=False):
            update(p, m, v, step + 1)
    return list(model.parameters())
