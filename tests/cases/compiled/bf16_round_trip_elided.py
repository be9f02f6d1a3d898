"""The compiler drops a float32 to bfloat16 to float32 round trip, so the rounding residual that
the model goes on to encode is all zeros. Reported in pytorch/pytorch#176565."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten._to_copy",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.coarse = nn.Linear(32, 8)
        self.fine = nn.Linear(32, 8)

    def forward(self, x):
        h = torch.relu(x) * 2.0 + x
        high = h.to(torch.bfloat16).to(torch.float32)  # culprit
        low = (h - high) * 256.0
        y = self.coarse(self.norm(high)) + self.fine(low)
        return torch.tanh(y)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(6, 32),)
