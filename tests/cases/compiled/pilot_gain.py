"""Functionalization rebuilds a tensor that was written through an unfold view from the windows
alone, so the samples between the windows become zero. The marked line both takes the view and
writes through it. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/198102."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+aot_eager"
PHASE = "forward"
CULPRIT_OPS = ("aten.unfold", "aten.unfold_backward", "aten.mul_", "aten.mul")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(2, 4, 3, padding=1)
        self.gain = nn.Parameter(torch.tensor([1.5, 0.75]))
        self.back = nn.Conv1d(4, 4, 5, padding=2)
        self.head = nn.Linear(32, 6)

    def forward(self, signal):
        h = torch.tanh(self.front(signal))
        h.unfold(2, 2, 8).mul_(self.gain)  # culprit
        h = nn.functional.gelu(self.back(h))
        return self.head(h.mean(1))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(3, 2, 32),)
