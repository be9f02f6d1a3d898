"""In a chunked prefill the causal boundary is counted from the first key, not from the chunk's
place in the prompt, so later chunks see too few keys. From gittensor-ai-lab/sparkinfer#3."""

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))

    def forward(self, h, attend):
        q, k, v = self.qkv(self.norm(h)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        h = h + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return h + self.mlp(h)


class Slots:
    def __init__(self, kernel):
        self.kernel, self.used = kernel, 0
        self.k, self.v = torch.zeros(2, 1, 4, 16, 8)

    def __call__(self, q, k, v):
        start, self.used = self.used, self.used + q.shape[2]
        self.k[:, :, start : self.used] = k
        self.v[:, :, start : self.used] = v
        return self.kernel(q, self.k[:, :, : self.used], self.v[:, :, : self.used])


def whole_prompt(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def tail_aligned(q, k, v):
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)


def head_aligned(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)  # culprit


def setup():
    torch.manual_seed(0)
    return (
        nn.Embedding(50, 32),
        nn.ModuleList([Layer(), Layer()]),
        nn.Linear(32, 50),
        torch.randint(50, (1, 12)),
    )


@torch.no_grad()
def reference():
    embed, layers, head, ids = setup()
    h = embed(ids)
    for layer in layers:
        h = layer(h, whole_prompt)
    return head(h[:, -1])


@torch.no_grad()
def chunked(kernel):
    embed, layers, head, ids = setup()
    caches = [Slots(kernel) for _ in layers]
    for chunk in ids.split(5, 1):
        hidden = embed(chunk)
        for layer, cache in zip(layers, caches, strict=True):
            hidden = layer(hidden, cache)
    return head(hidden[:, -1])


def fixed():
    return chunked(tail_aligned)


def candidate():
    return chunked(head_aligned)
