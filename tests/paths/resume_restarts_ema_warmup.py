"""A weight average keeps its update count out of the checkpoint, so a resumed run warms its decay
up again and forgets the average. From https://github.com/lightly-ai/lightly-train/pull/892."""

import copy
import math
import sys

import torch
import torch.nn.functional as F
from torch import nn


class Average(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.updates = 0  # culprit

    @torch.no_grad()
    def update(self, model):
        self.updates += 1
        decay = 0.99 * (1 - math.exp(-self.updates / 3))  # culprit
        for average, live in zip(self.model.parameters(), model.parameters(), strict=True):
            average.mul_(decay).add_(live, alpha=1 - decay)  # culprit


def start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(20, 2))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), Average(model)


def fit(model, optimizer, average, steps):
    data = torch.randn(8, 12, 6, generator=torch.Generator().manual_seed(1))
    for step in steps:
        optimizer.zero_grad()
        F.mse_loss(model(data[step]), data[step, :, :2].sin()).backward()
        optimizer.step()
        average.update(model)
    return average.model(data[-1])


def resume(keep_count):
    old = start()
    fit(*old, range(4))
    checkpoint, new = copy.deepcopy([part.state_dict() for part in old]), start()
    for part, state in zip(new, checkpoint, strict=True):
        part.load_state_dict(state)
    if keep_count:
        new[2].updates = old[2].updates
    return fit(*new, range(4, 7))


def reference():
    return fit(*start(), range(7))


def fixed():
    return resume(keep_count=True)


def candidate():
    return resume(keep_count=False)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
