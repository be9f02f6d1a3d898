"""A gated unit under autograd against an `autograd.Function` with a hand-written backward."""

import torch
import torch.nn.functional as F

from mutation.computations import draw, weight


def prepare(dtype):
    x = draw(dtype, 8, 8).requires_grad_()
    return x, weight(dtype, 8, 8), weight(dtype, 8, 8), draw(dtype, 8, 8)


def library(x, w_gate, w_up, target):
    y = F.silu(F.linear(x, w_gate)) * F.linear(x, w_up)
    F.mse_loss(y, target).backward()
    return y, x.grad, w_gate.grad, w_up.grad


class GatedUnit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w_gate, w_up):
        gate = x @ w_gate.T
        up = x @ w_up.T
        ctx.save_for_backward(x, w_gate, w_up, gate, up)
        return gate / (1 + torch.exp(-gate)) * up

    @staticmethod
    def backward(ctx, grad):
        x, w_gate, w_up, gate, up = ctx.saved_tensors
        opening = torch.sigmoid(gate)
        grad_up = grad * gate * opening
        grad_gate = grad * up * opening * (1 + gate * (1 - opening))
        grad_x = grad_gate @ w_gate + grad_up @ w_up
        return grad_x, grad_gate.T @ x, grad_up.T @ x


def by_hand(x, w_gate, w_up, target):
    y = GatedUnit.apply(x, w_gate, w_up)
    F.mse_loss(y, target).backward()
    return y, x.grad, w_gate.grad, w_up.grad
