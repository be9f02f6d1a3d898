"""Multiplying by an integer zero is folded to a constant, so a check that relies on NaN
surviving the product no longer flags broken sensor rows. Both end results are finite. Reported
in pytorch/pytorch#186281."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.mul",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 4)

    def forward(self, readings):
        h = self.norm(self.encode(torch.nan_to_num(readings)))
        probe = readings * 0  # culprit
        broken = probe.sum(-1, keepdim=True).isnan()
        h = torch.tanh(h).masked_fill(broken, 0.0)
        return self.head(h)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    readings = torch.randn(6, 16)
    readings[1, 3] = readings[4, 9] = float("nan")
    return Model().eval(), (readings,)
