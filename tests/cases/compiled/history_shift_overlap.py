"""Shifting a state buffer by one row through a clone loses the clone when compiled, so the copy
overlaps itself and one row is smeared over the rest. The model mutates a buffer: call build()
afresh for each run. Reported in pytorch/pytorch#197829."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.copy_", "aten.copy", "aten.clone", "aten.slice_scatter")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 16)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 4)
        self.register_buffer("history", torch.randn(8, 16))

    def forward(self, frame):
        query = self.norm(torch.tanh(self.encode(frame)))
        self.history[1:] = self.history[:-1].clone()  # culprit
        weights = torch.sigmoid(query @ self.history.t())
        mixed = weights @ self.history
        return self.head(torch.relu(mixed + query))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(3, 10),)
