"""Finds the nearest pair of points in two sets. Compiled, with torch 2.13.0, it finds another.

The bug is pytorch/pytorch#197739.
"""

import torch
from torch import nn


class NearestPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.describe = nn.Embedding(5 * 7, 3)

    def forward(self, left, right):
        a, b = self.embed(left).tanh(), self.embed(right).tanh()
        similarity = (a @ b.T).T
        distance = 1 - similarity
        nearest = distance.argmin()
        return self.describe(nearest[None]).sigmoid()


def build():
    torch.manual_seed(0)
    return NearestPair(), (torch.randn(5, 4), torch.randn(7, 4))


if __name__ == "__main__":
    model, points = build()
    print(torch.compile(model)(*points).detach())
