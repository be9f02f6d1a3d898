"""`F.group_norm`, SiLU and pooling against reshapes, with data made inside the recording."""

import torch
import torch.nn.functional as F

from mutation.computations import draw, weight


def build(dtype):
    leaves = draw(dtype, 2, 8, 4, 4).requires_grad_(), weight(dtype, 8, mean=1.0), weight(dtype, 8)
    return *leaves, draw(dtype, 2, 8, 2, 2)


def library(dtype):
    x, gain, shift, cotangent = build(dtype)
    y = F.avg_pool2d(F.silu(F.group_norm(x, 4, gain, shift, eps=1e-3)), 2)
    y.backward(cotangent)
    return y, x.grad, gain.grad, shift.grad


def by_hand(dtype):
    x, gain, shift, cotangent = build(dtype)
    groups = x.reshape(2, 4, -1)
    centred = groups - groups.mean(2, keepdim=True)
    deviation = (centred.square().mean(2, keepdim=True) + 1e-3).sqrt()
    normed = (centred / deviation).reshape(x.shape)
    h = normed * gain[:, None, None] + shift[:, None, None]
    active = h * torch.sigmoid(h)
    y = active.reshape(2, 8, 2, 2, 2, 2).sum(dim=(3, 5)) / 4
    y.backward(cotangent)
    return y, x.grad, gain.grad, shift.grad
