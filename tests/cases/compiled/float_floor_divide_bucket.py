"""Compiled floating-point floor division rounds the quotient before flooring it, so times that
sit just under a bucket edge land one bucket too high. Reported in pytorch/pytorch#197895."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.floor_divide", "aten.div", "aten.floor")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 16)
        self.when = nn.Embedding(64, 16)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 4)

    def forward(self, events, seconds):
        h = torch.relu(self.encode(events))
        elapsed = (seconds - seconds[:1]).clamp(max=6.0)
        bucket = elapsed // 0.1  # culprit
        h = self.norm(h + self.when(bucket.long()))
        return self.head(torch.tanh(h))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(24, 8), 2.0 + 0.25 * torch.arange(24.0))
