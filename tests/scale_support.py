"""A small transformer in training, for the tests of filters, zooming and the size limit."""

import contextlib
import itertools
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import opdiff

_numbers = itertools.count()


class Block(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.fused = fused
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        x = x + mixed[:, 0]
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, width=32, depth=2, fused=False):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width, fused) for _ in range(depth)))
        self.head = nn.Linear(width, 8)

    def forward(self, x):
        return self.head(self.blocks(x))


def trained(
    dtype=torch.float32, *, count=3, width=32, depth=2, fused=False, fault=None, data=1, **options
):
    """Records `count` steps. Returns the trace's path and the last loss."""
    torch.manual_seed(0)
    model = Model(width, depth, fused).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    torch.manual_seed(data)
    batches = [torch.randn(2, 16, width).to(dtype) for _ in range(count)]
    path = Path(f"trained{next(_numbers)}.h5")
    with fault or contextlib.nullcontext(), opdiff.record(path, **options):
        for batch in batches:
            loss = model(batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return path, loss.item()


def trace(*args, **options):
    return trained(*args, **options)[0]
