"""The CPU kernel of 3D adaptive average pooling keeps its running sum in bfloat16, so the
average over a large window comes out far too small. Reported in pytorch/pytorch#165534."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+bf16"
PHASE = "forward"
CULPRIT_OPS = ("aten._adaptive_avg_pool3d",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(2, 4, 1)
        self.pool = nn.AdaptiveAvgPool3d(2)
        self.head = nn.Linear(32, 4)

    def forward(self, scan):
        h = nn.functional.softplus(self.stem(scan))
        octants = self.pool(h)  # culprit
        return torch.tanh(self.head(octants.flatten(1)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(1, 2, 24, 24, 24),)
