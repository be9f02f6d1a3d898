"""Not a bug: fused and math attention normalise in a different order, so gradients differ by
rounding; the key half of the bias gradient is truly zero and holds nothing but noise. Reported
for the CUDA kernels in pytorch/pytorch#103462, judged expected and closed."""

import torch
from torch import nn

REFERENCE = "cpu+sdpa-math"
CANDIDATE = "cpu"
PHASE = "backward"
CULPRIT_OPS = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q = nn.Linear(16, 16)
        self.kv = nn.Linear(16, 32)
        self.out = nn.Linear(16, 4)

    def forward(self, x):
        h = self.norm(x)
        q = self.q(h).view(2, 40, 2, 8).transpose(1, 2)
        k, v = self.kv(h).view(2, 40, 4, 8).transpose(1, 2).chunk(2, dim=1)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.tanh(self.out(mixed.transpose(1, 2).flatten(2)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model(), (torch.randn(2, 40, 16),)
