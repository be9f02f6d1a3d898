"""A small transformer, and ways to record it, for the tests of sketches and goldens."""

import contextlib
import itertools
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import opdiff

_numbers = itertools.count()


class Block(nn.Module):
    def __init__(self, attention, eps):
        super().__init__()
        self.attention = attention
        self.norm = nn.LayerNorm(48, eps)
        self.qkv, self.up, self.down = nn.Linear(48, 144), nn.Linear(48, 96), nn.Linear(96, 48)
        self.act = nn.GELU()

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 12)).permute(2, 0, 3, 1, 4)
        x = x + self.attention(q, k, v).transpose(1, 2).flatten(2)
        hidden = self.act(self.up(x))
        return x + self.down(hidden)


def by_hand(q, k, v):
    scores = q @ k.mT / math.sqrt(12)
    mask = torch.full((20, 20), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
    return (scores + mask).softmax(-1) @ v


def scaled_early(q, k, v):
    scores = (q / math.sqrt(12)) @ k.mT
    return scores.masked_fill(torch.ones(20, 20).triu(1).bool(), -math.inf).softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def build(attention=by_hand, eps=1e-5, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(attention, eps) for _ in range(3)))
    return model.to(dtype), torch.randn(2, 20, 48).to(dtype)


def step(model, x):
    model.zero_grad()
    model(x).float().square().mean().backward()


def record(level, program, *args, fault=None):
    path = Path(f"{level}{next(_numbers)}.h5")
    with fault or contextlib.nullcontext(), opdiff.record(path, level=level):
        program(*args)
    return path


def last_bits(out):
    """Moves every third element to the next float."""
    moved = torch.arange(out.numel()).view(out.shape) % 3 == 0
    out.copy_(torch.where(moved, out.nextafter(torch.full_like(out, math.inf)), out))
