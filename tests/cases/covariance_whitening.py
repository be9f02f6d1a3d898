"""Not a bug: rounding decides the sign of an eigenvector, so whole columns are negated between
float32 and float64, and the signs cancel in the whitening matrix. Reported for another library's
solver in tensorflow/tensorflow#9916."""

import torch
from torch import nn

REFERENCE = "cpu+fp64"
CANDIDATE = "cpu"
PHASE = "forward"
CULPRIT_OPS = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(16, 8)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        h = torch.tanh(self.encode(x))
        h = h - h.mean(1, keepdim=True)
        spread, axes = torch.linalg.eigh(h.mT @ h / h.shape[1])
        whiten = (axes * (spread + 1e-3).rsqrt().unsqueeze(1)) @ axes.mT
        return self.head(torch.relu(h @ whiten))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(16, 48, 16),)
