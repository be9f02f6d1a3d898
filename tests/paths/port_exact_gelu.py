"""A port with fused projections picks the exact GELU for weights that were trained with the tanh
approximation. From https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4661."""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(24, eps=1e-6)
        self.gate, self.up = nn.Linear(24, 56, bias=False), nn.Linear(24, 56, bias=False)
        self.down = nn.Linear(56, 24, bias=False)
        for layer in self.gate, self.up, self.down:
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, x):
        h = self.norm(x)
        g = self.gate(h)
        g = 0.5 * g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)))  # culprit
        return x + self.down(g * self.up(h))


class FusedBlock(nn.Module):
    def __init__(self, source, activation):
        super().__init__()
        self.gain, self.activation, self.second = source.norm.weight, activation, source.down.weight
        self.first = nn.Parameter(torch.cat([source.gate.weight, source.up.weight]))

    def forward(self, x):
        h = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.gain
        gate, up = F.linear(h, self.first).chunk(2, -1)
        gate = self.activation(gate)  # culprit
        return x + F.linear(gate * up, self.second)


@torch.no_grad()
def logits(convert):
    torch.manual_seed(0)
    embed, blocks = nn.Embedding(60, 24), [Block() for _ in range(3)]
    h = embed(torch.randint(60, (2, 7)))
    for block in blocks:
        h = convert(block)(h)
    return F.rms_norm(h, (24,), eps=1e-6) @ embed.weight.T


def reference():
    return logits(lambda block: block)


def fixed():
    return logits(lambda block: FusedBlock(block, nn.GELU("tanh")))


def candidate():
    return logits(lambda block: FusedBlock(block, nn.GELU()))  # culprit


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
