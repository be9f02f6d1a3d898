"""Adding the most negative float16 to scores below -16 overflows to minus infinity, and a
left-padded row with no key left then gets NaN from softmax. Reported in
huggingface/transformers#17433 and explained in huggingface/transformers#17306."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+fp16"
PHASE = "forward"
CULPRIT_OPS = ("aten.add",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)
        self.offset = nn.Parameter(torch.tensor(-20.0))

    def forward(self, x, keep):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        scores = q @ k.transpose(-2, -1) * 0.25 + self.offset
        visible = torch.ones(6, 6, dtype=torch.bool).tril() & keep[:, None, :]
        bias = torch.zeros_like(scores).masked_fill(~visible, torch.finfo(scores.dtype).min)
        scores = scores + bias  # culprit
        mixed = scores.softmax(-1) @ v
        return torch.tanh(x + self.out(mixed))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    keep = torch.ones(2, 6, dtype=torch.bool)
    keep[0, :2] = False
    return Model().eval(), (torch.randn(2, 6, 16), keep)
