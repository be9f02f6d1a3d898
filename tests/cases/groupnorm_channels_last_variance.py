"""Group norm loses the variance of data with a large mean and a small spread, but only in its
channels-last CPU kernel. Reported in pytorch/pytorch#40302, which was fixed for contiguous
input; the layout dependence is our own finding."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+channels_last"
PHASE = "forward"
CULPRIT_OPS = ("aten.native_group_norm",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.smooth = nn.AvgPool2d(2)
        self.norm = nn.GroupNorm(2, 8)
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, celsius):
        kelvin = self.smooth(celsius) + 273.15
        h = self.norm(kelvin)  # culprit
        h = nn.functional.silu(self.conv(h))
        return self.head(h)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (20.0 + 0.4 * torch.randn(2, 8, 32, 32),)
