"""A port rotates neighbouring channels, but loads query and key weights that were laid out for
rotating the two halves of a head, without reordering their rows. From ooples/AiDotNet#2074."""

import torch
import torch.nn.functional as F
from torch import nn

HEADS, WIDTH = 4, 8


def angles(length):
    return torch.outer(torch.arange(length).float(), 10000 ** (-torch.arange(0, WIDTH, 2) / WIDTH))


class HalvesAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(32, 32, bias=False) for _ in range(4)
        )

    def rotate(self, x):
        theta = angles(x.shape[2]).repeat(1, 2)
        low, high = x.chunk(2, -1)
        return x * theta.cos() + torch.cat([-high, low], -1) * theta.sin()

    def forward(self, x):
        q, k, v = (
            p(x).unflatten(2, (HEADS, WIDTH)).transpose(1, 2)
            for p in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class PairsAttention(nn.Module):
    def __init__(self, wq, wk, wv, wo):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Parameter(w.detach()) for w in (wq, wk, wv, wo))

    def turn(self, x):
        theta = angles(x.shape[1])[:, None]
        cos, sin = theta.cos(), theta.sin()
        even, odd = x[..., 0::2], x[..., 1::2]  # culprit
        turned = [even * cos - odd * sin, even * sin + odd * cos]  # culprit
        return torch.stack(turned, -1).flatten(-2)

    def forward(self, x):
        q, k, v = (F.linear(x, w).unflatten(2, (HEADS, WIDTH)) for w in (self.wq, self.wk, self.wv))
        q, k = self.turn(q), self.turn(k)
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )
        return F.linear(mixed.transpose(1, 2).flatten(2), self.wo)


def setup():
    torch.manual_seed(0)
    return HalvesAttention(), 2 * torch.randn(2, 10, 32)


@torch.no_grad()
def reference():
    model, x = setup()
    return model(x)


@torch.no_grad()
def fixed():
    source, x = setup()
    order = torch.arange(32).view(HEADS, 2, WIDTH // 2).mT.flatten()
    wq, wk = source.q_proj.weight[order], source.k_proj.weight[order]
    return PairsAttention(wq, wk, source.v_proj.weight, source.o_proj.weight)(x)


@torch.no_grad()
def candidate():
    source, x = setup()
    wq, wk = source.q_proj.weight, source.k_proj.weight  # culprit
    return PairsAttention(wq, wk, source.v_proj.weight, source.o_proj.weight)(x)
