"""Decoding with a cache whose layers share one count of tokens, which advances too early."""

import torch
from torch import nn
from torch.nn import functional as F


def rotate(x, start):
    positions = torch.arange(start, start + x.shape[1])
    angles = positions[:, None] * 100 ** (-torch.arange(8) / 8)
    low, high = x.chunk(2, -1)
    turned = low * angles.cos() - high * angles.sin()
    return torch.cat([turned, high * angles.cos() + low * angles.sin()], -1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))

    @torch.no_grad()
    def forward(self, tokens, cache):
        h = self.embed(tokens)
        for at, layer in enumerate(self.layers):
            start = cache[0][0].shape[1] if at in cache else 0  # should be cache[at]
            q, k, v = layer(h).chunk(3, -1)
            q, k = rotate(q, start), rotate(k, start)
            if at in cache:
                k, v = torch.cat([cache[at][0], k], 1), torch.cat([cache[at][1], v], 1)
            cache[at] = k, v
            h = h + F.scaled_dot_product_attention(q, k, v, is_causal=h.shape[1] > 1)
        return h


def full():
    return Decoder()(torch.randint(50, (2, 9)), {})


def cached():
    model, tokens, cache = Decoder(), torch.randint(50, (2, 9)), {}
    return torch.cat([model(part, cache) for part in tokens.split([6, 1, 1, 1], 1)], 1)
