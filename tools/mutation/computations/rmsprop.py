"""Centred `optim.RMSprop` with momentum against an `Optimizer` subclass, over three steps."""

import torch
import torch.nn.functional as F
from torch import nn

from mutation.computations import draw


def build(dtype):
    return nn.Linear(8, 6).to(dtype), draw(dtype, 3, 16, 8), draw(dtype, 3, 16, 6)


def library(dtype):
    model, inputs, targets = build(dtype)
    options = {"alpha": 0.8, "eps": 1e-2, "momentum": 0.5, "centered": True, "foreach": True}
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.03, **options)
    for x, target in zip(inputs, targets, strict=True):
        F.mse_loss(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight, model.bias


class RMSprop(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, alpha=0.8):
        group = self.param_groups[0]
        for p in group["params"]:
            if p not in self.state:
                self.state[p] = [torch.zeros_like(p) for _ in range(3)]
            square, mean, velocity = self.state[p]
            square.copy_(alpha * square + (1 - alpha) * p.grad**2)
            mean += (1 - alpha) * (p.grad - mean)
            spread = torch.sqrt(square - mean * mean) + 1e-2
            velocity.mul_(0.5).addcdiv_(p.grad, spread)
            p.add_(velocity, alpha=-group["lr"])


def by_hand(dtype):
    model, inputs, targets = build(dtype)
    optimizer = RMSprop(model.parameters(), lr=0.03)
    for x, target in zip(inputs, targets, strict=False):
        F.mse_loss(model(x), target).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight, model.bias
