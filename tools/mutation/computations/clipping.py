"""`clip_grad_norm_`, SGD and an averaged copy against a loop that branches on the norm."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

from mutation.computations import draw, redrawn


def prepare(dtype):
    # The middle batch is small enough to go unclipped.
    sizes = torch.tensor([2.0, 0.25, 2.0]).view(3, 1, 1)
    x, target = ((torch.randn(3, 8, 6) * sizes).to(dtype) for _ in range(2))
    model = redrawn(nn.Linear(6, 6), dtype)
    return model, [draw(dtype, *p.shape, scale=0.3) for p in model.parameters()], x, target


def library(model, averages, x, target):
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.5)
    for step in range(3):
        optimizer.zero_grad()
        F.mse_loss(model(x[step]), target[step]).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        swa_utils.get_ema_multi_avg_fn(0.7)(averages, parameters, None)
    return parameters, averages


def clip(grads, limit):
    # No trace shows arithmetic on an `.item()`, so a slight mistake there would pass for rounding.
    norm = sum(grad.pow(2).sum() for grad in grads).sqrt()
    if norm > limit:
        for grad in grads:
            grad.mul_(limit / (norm + 1e-6))


def by_hand(model, averages, x, target):
    for step in range(3):
        F.mse_loss(model(x[step]), target[step]).backward()
        clip([p.grad for p in model.parameters()], 1.0)
        for p, average in zip(model.parameters(), averages, strict=False):
            p.data -= 0.5 * p.grad
            p.grad.zero_()
            average.copy_(0.7 * average + 0.3 * p.data)
    return list(model.parameters()), averages
