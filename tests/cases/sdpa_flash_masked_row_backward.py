"""For a row masked everywhere with the most negative finite float, the fused CPU attention
agrees with the math backend going forward but gives gradients several times too large. The
input is the one reported in pytorch/pytorch#110213 (a forward NaN on CUDA); the CPU backward
symptom is our own finding."""

import torch
from torch import nn

REFERENCE = "cpu+sdpa-math"
CANDIDATE = "cpu"
PHASE = "backward"
CULPRIT_OPS = ("aten._scaled_dot_product_flash_attention_for_cpu_backward",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q = nn.Linear(16, 16)
        self.kv = nn.Linear(16, 32)
        self.out = nn.Linear(16, 4)

    def forward(self, x, keep):
        h = self.norm(x)
        q = self.q(h).view(2, 8, 2, 8).transpose(1, 2)
        k, v = self.kv(h).view(2, 8, 4, 8).transpose(1, 2).chunk(2, dim=1)
        visible = torch.ones(8, 8, dtype=torch.bool).tril() & keep[:, None, None, :]
        bias = torch.zeros(2, 1, 8, 8).masked_fill(~visible, torch.finfo(torch.float32).min)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=bias)  # culprit
        return torch.tanh(self.out(mixed.transpose(1, 2).flatten(2)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    keep = torch.ones(2, 8, dtype=torch.bool)
    keep[0, :3] = False
    return Model(), (torch.randn(2, 8, 16), keep)
