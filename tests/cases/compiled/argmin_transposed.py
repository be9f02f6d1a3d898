"""A whole-tensor argmin over a transposed intermediate gives the position in memory instead of
the logical position once compiled, so the wrong pair is picked. Reported in
pytorch/pytorch#197739."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.argmin",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tracks = nn.Linear(12, 16)
        self.boxes = nn.Linear(12, 16)
        self.pair = nn.Embedding(6 * 9, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, tracks, boxes):
        a = torch.tanh(self.tracks(tracks))
        b = torch.tanh(self.boxes(boxes))
        affinity = a @ b.t()
        cost = 1.0 - affinity.t()
        best = cost.argmin()  # culprit
        context = self.pair(best.view(1)) + a.mean(0)
        return self.head(torch.relu(context))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(6, 12), torch.randn(9, 12))
