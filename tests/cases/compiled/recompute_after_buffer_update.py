"""The compiled backward recomputes a value from a running statistic after the forward pass has
updated it, so gradients use the new statistic. The model mutates a buffer: call build() afresh
for each run. Reported in pytorch/pytorch#197039."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "backward"
CULPRIT_OPS = ("aten.add", "aten.mul")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 16)
        self.head = nn.Linear(16, 4)
        self.register_buffer("level", torch.rand(16) + 1.0)

    def forward(self, x):
        h = self.encode(torch.tanh(x))
        scaled = h * (self.level + 0.5)  # culprit
        y = self.head(torch.sin(scaled))
        with torch.no_grad():
            self.level.mul_(0.5)
        return torch.tanh(y)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model(), (torch.randn(6, 10),)
