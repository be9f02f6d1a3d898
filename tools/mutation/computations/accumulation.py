"""One batch against gradients accumulated over three parts of unequal size."""

import torch
import torch.nn.functional as F
from torch import nn

from mutation.computations import draw, redrawn


def prepare(dtype):
    model = redrawn(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)), dtype)
    return model, draw(dtype, 12, 6), (torch.rand(12, 4) < 0.3).to(dtype)


def library(model, x, labels):
    loss = F.binary_cross_entropy_with_logits(model(x), labels)
    loss.backward()
    return loss, [p.grad for p in model.parameters()]


def by_hand(model, x, labels):
    total = 0.0
    for start in range(0, 12, 5):
        stop = min(start + 5, 12)
        logits = model(x[start:stop])
        truth = labels[start:stop]
        each = -truth * F.logsigmoid(logits) - (1 - truth) * F.logsigmoid(-logits)
        loss = each.mean() * ((stop - start) / len(x))
        loss.backward()
        total = total + loss.detach()
    return total, [p.grad for p in model.parameters()]
