"""`F.kl_div` at a temperature, mixed with a hard loss, against the formulas."""

import torch
import torch.nn.functional as F

from mutation.computations import draw


def prepare(dtype):
    student = draw(dtype, 8, 8, scale=2.0).requires_grad_()
    return student, draw(dtype, 8, 8, scale=2.0), torch.randint(8, (8,))


def library(student, teacher, labels):
    log_q, p = F.log_softmax(student / 2, dim=1), F.softmax(teacher / 2, dim=1)
    soft = F.kl_div(log_q, p, reduction="batchmean") * 4
    loss = 0.7 * soft + 0.3 * F.cross_entropy(student, labels)
    return loss, torch.autograd.grad(loss, student)


def log_softmax(x):
    return x - torch.logsumexp(x, dim=-1, keepdim=True)


def by_hand(student, teacher, labels):
    temperature = 2.0
    log_q = log_softmax(student / temperature)
    log_p = log_softmax(teacher / temperature)
    soft = (log_p.exp() * (log_p - log_q)).sum(-1).mean() * temperature**2
    hard = -log_softmax(student)[torch.arange(8), labels].mean()
    loss = 0.7 * soft + 0.3 * hard
    grads = torch.autograd.grad(loss, student)
    return loss, grads
