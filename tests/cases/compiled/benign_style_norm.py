"""Not a bug: over a large image the compiled instance norm sums its statistics in another order
than eager, and both stay within float32 rounding of float64. The report was closed. The label
is model-labelled. Reported in https://github.com/pytorch/pytorch/issues/142839."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.norm = nn.InstanceNorm2d(4, affine=True)
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, image):
        h = self.norm(self.stem(image))
        return torch.tanh(self.head(torch.relu(h)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.rand(1, 3, 256, 256),)
