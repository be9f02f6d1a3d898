"""`F.cross_entropy` with label smoothing and an ignored label against its formula."""

import torch
import torch.nn.functional as F

from mutation.computations import draw, weight


def build(dtype):
    labels = torch.tensor([3, 0, -100, 7, 1, 9, -100, 3, 5, -100])
    return draw(dtype, 10, 8), weight(dtype, 10, 8), labels


def library(dtype):
    x, w, labels = build(dtype)
    loss = F.cross_entropy(F.linear(x, w), labels, ignore_index=-100, label_smoothing=0.1)
    loss.backward()
    return loss, w.grad


def by_hand(dtype):
    x, w, labels = build(dtype)
    logits = x @ w.T
    shifted = logits - logits.amax(dim=1, keepdim=True)
    log_p = shifted - shifted.exp().sum(dim=1, keepdim=True).log()
    counted = labels != -100
    picked = -log_p.gather(1, labels.clamp(min=0).unsqueeze(1)).squeeze(1)
    uniform = -log_p.mean(dim=1)
    rows = (1 - 0.1) * picked + 0.1 * uniform
    loss = (rows * counted).sum() / counted.sum()
    loss.backward()
    return loss, w.grad
