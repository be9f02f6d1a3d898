"""Layer norm adds up its weight and bias gradients row by row in bfloat16, and loses most of
them over a long sequence. Reported for a CUDA kernel in karpathy/llm.c#476; the PyTorch CPU
kernel does the same."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+bf16"
PHASE = "backward"
CULPRIT_OPS = ("aten.native_layer_norm_backward",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(4, 8)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        h = nn.functional.gelu(self.encode(x))
        h = self.norm(h)  # culprit
        return torch.tanh(self.head(h)).mean(1)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model(), (torch.randn(2, 8192, 4),)
