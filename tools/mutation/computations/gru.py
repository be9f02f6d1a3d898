"""`nn.GRU` against a loop over plain functions, forward and backward."""

import torch
from torch import nn

from mutation.computations import draw, redrawn


def prepare(dtype):
    gru = redrawn(nn.GRU(6, 8, batch_first=True), dtype)
    return gru, draw(dtype, 4, 3, 6), draw(dtype, 4, 8, scale=0.5), draw(dtype, 4, 3, 8)


def library(gru, x, h, target):
    y, _ = gru(x, h[None])
    nn.functional.mse_loss(y, target).backward()
    return y, [p.grad for p in gru.parameters()]


def port(gru, x, h, target):
    return list(gru.parameters()), x, h, target


def cell(x, h, w_ih, w_hh, b_ih, b_hh):
    x_r, x_z, x_n = (x @ w_ih.T + b_ih).chunk(3, dim=-1)
    h_r, h_z, h_n = (h @ w_hh.T + b_hh).chunk(3, dim=-1)
    reset = torch.sigmoid(x_r + h_r)
    update = torch.sigmoid(x_z + h_z)
    new = torch.tanh(x_n + reset * h_n)
    return (1 - update) * new + update * h


def by_hand(weights, x, h, target):
    states = []
    for t in range(x.shape[1]):
        h = cell(x[:, t], h, *weights)
        states.append(h)
    y = torch.stack(states, dim=1)
    ((y - target) ** 2).mean().backward()
    return y, [w.grad for w in weights]
