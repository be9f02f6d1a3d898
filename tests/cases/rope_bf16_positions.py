"""Positions cast to the model's dtype cannot be told apart above 256 in bfloat16; the cast is
within one rounding step, yet the rotary angles are off by whole radians. Reported in
huggingface/transformers#29496."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+bf16"
PHASE = "forward"
CULPRIT_OPS = ("aten._to_copy",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.project = nn.Linear(16, 16)
        self.head = nn.Linear(16, 8)

    def forward(self, x, positions):
        h = self.project(self.norm(x))
        rates = 10000.0 ** (-torch.arange(8, dtype=torch.float32) / 8)
        steps = positions.to(h.dtype)  # culprit
        angle = steps[:, None] * rates
        a, b = h.chunk(2, dim=-1)
        cos, sin = angle.cos().to(h.dtype), angle.sin().to(h.dtype)
        h = torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
        return self.head(torch.tanh(h))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(32, 16), torch.arange(2000, 2032))
