"""With more than 25 points, cdist expands the squared distance into norms and a matrix product,
which cancel in float32 for points that are close together and far from the origin. Reported in
pytorch/pytorch#42479."""

import torch
from torch import nn

REFERENCE = "cpu+fp64"
CANDIDATE = "cpu"
PHASE = "forward"
CULPRIT_OPS = ("aten._euclidean_dist",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, readings, stations, sites):
        h = torch.tanh(self.encode(readings))
        metres = torch.cdist(sites, stations)  # culprit
        nearness = (-metres / 10.0).softmax(-1)
        return self.head(nn.functional.silu(nearness @ h))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    origin = torch.tensor([431000.0, 287000.0])
    stations = origin + 200.0 * torch.rand(40, 2)
    sites = origin + 200.0 * torch.rand(12, 2)
    return Model().eval(), (2.0 * torch.randn(40, 6), stations, sites)
