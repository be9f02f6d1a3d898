"""`F.rms_norm` under autograd against its forward and backward formulas, with no autograd."""

import torch
import torch.nn.functional as F

from mutation.computations import draw


def prepare(dtype):
    x, residual, cotangent = (draw(dtype, 3, 8, 8) for _ in range(3))
    return x, residual, draw(dtype, 8, scale=0.3, mean=1.0), cotangent


def library(x, residual, gain, cotangent):
    leaves = x.requires_grad_(), gain.requires_grad_()
    y = F.rms_norm(x + residual, (8,), gain, eps=1e-2)
    return y, torch.autograd.grad(y, leaves, cotangent)


def by_hand(x, residual, gain, cotangent):
    h = x + residual
    inverse = torch.rsqrt((h * h).sum(-1, keepdim=True) / h.shape[-1] + 1e-2)
    unit = h * inverse
    y = unit * gain
    grad_gain = (cotangent * unit).sum(dim=(0, 1))
    grad_unit = cotangent * gain
    along = (grad_unit * unit).mean(-1, keepdim=True)
    grad_x = inverse * (grad_unit - unit * along)
    return y, grad_x, grad_gain
