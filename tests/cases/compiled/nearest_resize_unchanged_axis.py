"""When a fractional scale leaves one axis the same size, eager copies that axis while the
traced decomposition resamples it and picks other rows. Reported in pytorch/pytorch#175154 and
pytorch/pytorch#198201."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+aot_eager"
PHASE = "forward"
CULPRIT_OPS = ("aten.upsample_nearest2d", "aten._unsafe_index")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.Conv2d(8, 8, 3, stride=2, padding=1)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, image):
        h = torch.relu(self.stem(image))
        h = torch.tanh(self.down(h))
        h = nn.functional.interpolate(h, scale_factor=1.25, mode="nearest")  # culprit
        return self.head(torch.relu(h) + h)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 3, 6, 16),)
