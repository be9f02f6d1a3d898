"""A key permuted straight into its transposed layout is taken for a plain transpose by the
attention rewrite, which mixes up heads and positions when their counts are equal (inference
graphs only). Reported in pytorch/pytorch#195320."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.bmm", "aten.permute")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.q = nn.Linear(32, 32)
        self.k = nn.Linear(32, 32)
        self.v = nn.Linear(32, 32)
        self.out = nn.Linear(32, 32)

    def forward(self, x):
        h = self.norm(x)
        q = self.q(h).view(2, 4, 4, 8).transpose(1, 2)
        k = self.k(h).view(2, 4, 4, 8)
        v = self.v(h).view(2, 4, 4, 8).transpose(1, 2)
        scores = torch.matmul(q, k.permute(0, 2, 3, 1))  # culprit
        mixed = torch.matmul((scores * 0.9).softmax(dim=-1), v)
        return torch.tanh(self.out(mixed.transpose(1, 2).reshape(2, 4, 32)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(2, 4, 32),)
