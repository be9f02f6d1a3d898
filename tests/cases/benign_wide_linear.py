"""Not a bug: a long float32 dot product depends on summation order, and centring it afterwards
makes the absolute error look large. Reported (as batch-size dependence) in
pytorch/pytorch#136338 and closed as expected; here float64 supplies the other result."""

import torch
from torch import nn

REFERENCE = "cpu+fp64"
CANDIDATE = "cpu"
PHASE = "forward"
CULPRIT_OPS = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(8192, 64)
        nn.init.uniform_(self.wide.weight, 0.0, 1.0)
        self.norm = nn.LayerNorm(64)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        h = self.wide(torch.sigmoid(x))
        h = h - h.mean(-1, keepdim=True)
        return self.head(torch.relu(self.norm(h)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8192),)
