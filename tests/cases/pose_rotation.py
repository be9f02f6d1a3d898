"""The floor that keeps a square root away from zero is itself zero in float16. The output is
right, because another branch serves the zero rotation, but the unused branch makes the gradient
NaN. Reported in kornia/kornia#4613."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+fp16"
PHASE = "backward"
CULPRIT_OPS = ("aten.clamp",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.turns = nn.Parameter(0.5 * torch.randn(6, 3))
        self.turns.data[0] = 0.0
        self.lift = nn.Linear(8, 3)
        self.head = nn.Linear(3, 4)

    def forward(self, x):
        points = self.lift(x)
        squared = self.turns.square().sum(-1, keepdim=True)
        floored = squared.clamp(min=1e-12)  # culprit
        angle = floored.sqrt().to(x.dtype)
        turning = squared > 1e-4
        cos = torch.where(turning, angle.cos(), 1.0 - squared / 2)
        sinc = torch.where(turning, torch.sinc(angle / torch.pi), 1.0 - squared / 6)
        moved = cos * points + sinc * torch.linalg.cross(self.turns, points)
        return torch.tanh(self.head(moved))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model(), (torch.randn(6, 8),)
