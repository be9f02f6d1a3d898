"""A key-value cache advances its shared token count when the first layer writes, so the layers
above rotate the same tokens as if they came later. From fla-org/flash-linear-attention#766."""

import torch
import torch.nn.functional as F
from torch import nn


def rope(x, start):
    positions = torch.arange(start, start + x.shape[2])  # culprit
    theta = positions[:, None] * 10000 ** (-torch.arange(4) / 4)
    low, high = x.chunk(2, -1)
    return torch.cat(
        [low * theta.cos() - high * theta.sin(), high * theta.cos() + low * theta.sin()], -1
    )


class Cache:
    def __init__(self):
        self.layers = {}

    def length(self, index):
        return self.layers[index][0].shape[2] if index in self.layers else 0

    def append(self, index, k, v):
        if index in self.layers:
            k, v = (torch.cat(pair, 2) for pair in zip(self.layers[index], (k, v), strict=True))
        self.layers[index] = k, v
        return k, v


class SharedCountCache(Cache):
    def length(self, index):
        return super().length(0) if index in self.layers else 0  # culprit


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.norm, self.qkv, self.out = (
            index,
            nn.RMSNorm(32),
            nn.Linear(32, 96),
            nn.Linear(32, 32),
        )

    def forward(self, h, cache=None):
        q, k, v = self.qkv(self.norm(h)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        start = cache.length(self.index) if cache else 0  # culprit
        q, k = rope(q, start), rope(k, start)
        if cache:
            k, v = cache.append(self.index, k, v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=h.shape[1] > 1)
        return h + self.out(mixed.transpose(1, 2).flatten(2))


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers, self.head = (
            nn.Embedding(50, 32),
            nn.ModuleList(map(Layer, range(2))),
            nn.Linear(32, 50),
        )

    @torch.no_grad()
    def forward(self, ids, cache=None):
        h = self.embed(ids)
        for layer in self.layers:
            h = layer(h, cache)
        return self.head(h)


def decode(cache):
    model, ids = LM(), torch.randint(50, (2, 9))
    return torch.cat([model(part, cache) for part in ids.split([6, 1, 1, 1], 1)], 1)


def reference():
    return LM()(torch.randint(50, (2, 9)))


def fixed():
    return decode(Cache())


def candidate():
    return decode(SharedCountCache())
