"""`nn.LayerNorm` against a module, in a network that is initialised inside the recording."""

import torch
from torch import nn

from mutation.computations import draw


def build(dtype):
    return draw(dtype, 12, 12), draw(dtype, 12, 4)


def library(dtype):
    x, target = build(dtype)
    model = nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12, 1e-3), nn.SiLU(), nn.Linear(12, 4))
    loss = nn.functional.smooth_l1_loss(model.to(dtype)(x), target)
    loss.backward()
    return loss, [p.grad for p in model.parameters()]


class LayerNorm(nn.Module):
    def __init__(self, width, eps=1e-3):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))
        self.eps = eps

    def forward(self, x):
        mean = x.mean(dim=-1, keepdim=True)
        variance = x.var(dim=-1, keepdim=True, unbiased=False)
        return (x - mean) / torch.sqrt(variance + self.eps) * self.gain + self.shift


def by_hand(dtype):
    x, target = build(dtype)
    model = nn.Sequential(nn.Linear(12, 12), LayerNorm(12), nn.SiLU(), nn.Linear(12, 4))
    error = (model.to(dtype)(x) - target).abs()
    loss = torch.where(error < 1.0, 0.5 * error**2, error - 0.5).mean()
    loss.backward()
    return loss, [p.grad for p in model.parameters()]
