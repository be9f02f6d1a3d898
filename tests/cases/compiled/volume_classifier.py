"""Inductor keeps the indices of a 3-D adaptive max pool in channels-last order, and the CPU
backward kernel reads them as contiguous, so gradients land on the wrong voxels while the
forward pass agrees. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/197888."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "backward"
CULPRIT_OPS = ("aten.adaptive_max_pool3d_backward",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(4, 1, 1, 1) + 0.5)
        self.pool = nn.AdaptiveMaxPool3d((2, 2, 3))
        self.mix = nn.Linear(48, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, volume):
        h = torch.tanh(volume * self.gain)
        h = self.pool(h)  # culprit
        h = nn.functional.silu(self.mix(h.flatten(1)))
        return self.head(h)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    volume = torch.randn(2, 4, 4, 6, 9).contiguous(memory_format=torch.channels_last_3d)
    return Model(), (volume,)
