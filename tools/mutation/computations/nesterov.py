"""`optim.SGD` with Nesterov momentum and a schedule against functional updates."""

import torch
import torch.nn.functional as F

from mutation.computations import draw, weight


def build(dtype):
    return weight(dtype, 4, 8), weight(dtype, 4), draw(dtype, 16, 8), torch.randint(4, (16,))


def library(dtype):
    w, b, x, labels = build(dtype)
    optimizer = torch.optim.SGD([w, b], lr=0.4, momentum=0.8, weight_decay=0.1, nesterov=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(F.linear(x, w, b), labels).backward()
        optimizer.step()
        schedule.step()
    return w, b


def update(p, grad, velocity, lr):
    decayed = grad + 0.1 * p.detach()
    velocity = 0.8 * velocity + decayed
    moved = p.detach() - lr * (decayed + 0.8 * velocity)
    return moved.requires_grad_(), velocity


def by_hand(dtype):
    w, b, x, labels = build(dtype)
    velocity_w, velocity_b = torch.zeros_like(w), torch.zeros_like(b)
    for step in range(4):
        lr = 0.4 * 0.5 ** (step // 2)
        grad_w, grad_b = torch.autograd.grad(F.cross_entropy(x @ w.T + b, labels), (w, b))
        w, velocity_w = update(w, grad_w, velocity_w, lr)
        b, velocity_b = update(b, grad_b, velocity_b, lr)
    return w, b
