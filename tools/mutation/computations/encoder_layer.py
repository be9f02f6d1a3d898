"""`nn.TransformerEncoderLayer` against a port to modules, with the input's gradient."""

import math

import torch
from torch import nn

from mutation.computations import draw, redrawn


def prepare(dtype):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", 1e-3, batch_first=True)
    x = draw(dtype, 2, 5, 16).requires_grad_()
    return redrawn(layer, dtype).requires_grad_(False), x, draw(dtype, 2, 5, 16)


def library(layer, x, cotangent):
    y = layer(x)
    y.backward(cotangent)
    return y, x.grad


def port(layer, x, cotangent):
    model = Encoder().to(x.dtype).requires_grad_(False)
    for ours, theirs in zip(model.parameters(), layer.parameters(), strict=True):
        ours.copy_(theirs)
    return model, x, cotangent


class Attention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)
        self.heads = heads
        self.scale = (16 / heads) ** -0.5

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        probabilities = torch.softmax(q @ k.mT * self.scale, dim=-1)
        return self.out((probabilities @ v).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention(heads=2)
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)
        self.first_norm = nn.LayerNorm(16, eps=1e-3)
        self.second_norm = nn.LayerNorm(16, eps=1e-3)

    def forward(self, x):
        h = self.first_norm(x + self.attention(x))
        wide = self.up(h)
        active = 0.5 * wide * (1 + torch.erf(wide / math.sqrt(2.0)))
        return self.second_norm(h + self.down(active))


def by_hand(model, x, cotangent):
    y = model(x)
    y.backward(cotangent)
    return y, x.grad
