"""`nn.LSTM` against a module that loops, differentiated by `autograd.grad`."""

import torch
from torch import nn

from mutation.computations import draw, redrawn


def prepare(dtype):
    return redrawn(nn.LSTM(8, 8), dtype), draw(dtype, 3, 4, 8), draw(dtype, 3, 4, 8)


def library(lstm, x, cotangent):
    y, _ = lstm(x)
    return y, torch.autograd.grad(y, list(lstm.parameters()), cotangent)


def port(lstm, x, cotangent):
    model = LSTM().to(x.dtype)
    model.input.weight, model.hidden.weight, model.input.bias, model.hidden.bias = lstm.parameters()
    return model, list(lstm.parameters()), x, cotangent


class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.input = nn.Linear(8, 32)
        self.hidden = nn.Linear(8, 32)

    def forward(self, x):
        h = torch.zeros_like(x[0])
        c = torch.zeros_like(h)
        states = []
        for row in x.unbind(0):
            gates = self.input(row) + self.hidden(h)
            i = gates[:, :8].sigmoid()
            f = gates[:, 8:16].sigmoid()
            g = gates[:, 16:24].tanh()
            o = gates[:, 24:].sigmoid()
            c = f * c + i * g
            h = o * c.tanh()
            states.append(h)
        return torch.stack(states)


def by_hand(model, weights, x, cotangent):
    y = model(x)
    grads = torch.autograd.grad((y * cotangent).sum(), weights)
    return y, grads
