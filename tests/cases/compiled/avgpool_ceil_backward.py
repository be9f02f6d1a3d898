"""With ceil_mode the compiled backward divides the overhanging last window by the full kernel
area, so gradients at the border are too small while the forward pass agrees. Reported in
pytorch/pytorch#198119."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "backward"
CULPRIT_OPS = ("aten.avg_pool2d_backward",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.pool = nn.AvgPool2d(3, stride=2, ceil_mode=True)
        self.mix = nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(8, 4)

    def forward(self, image):
        h = torch.tanh(self.stem(image))
        h = self.pool(h)  # culprit
        h = nn.functional.silu(self.mix(h))
        return self.head(h.mean((2, 3)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model(), (torch.randn(2, 3, 6, 6),)
