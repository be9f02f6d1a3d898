"""A strided convolution against unfold, and a depthwise one against shifted sums."""

import torch
import torch.nn.functional as F

from mutation.computations import draw


def prepare(dtype):
    shapes = (4, 3, 3, 3), (4,), (4, 1, 2, 2)
    weights = [draw(dtype, *shape, scale=0.25).requires_grad_() for shape in shapes]
    return draw(dtype, 2, 3, 8, 8), *weights


def library(x, kernel, bias, depthwise):
    h = F.conv2d(x, kernel, bias, stride=2, padding=1).tanh()
    y = F.conv2d(h, depthwise, groups=4)
    return y, torch.autograd.grad(y.square().mean(), (kernel, bias, depthwise))


def by_hand(x, kernel, bias, depthwise):
    patches = F.unfold(F.pad(x, (1, 1, 1, 1), value=0.0), 3, stride=2)
    columns = kernel.flatten(1) @ patches + bias.unsqueeze(1)
    h = columns.unflatten(2, (4, 4)).tanh()
    y = 0
    for i in range(2):
        for j in range(2):
            y = y + h[:, :, i : i + 3, j : j + 3] * depthwise[:, 0, i, j].view(4, 1, 1)
    grads = torch.autograd.grad((y * y).mean(), (kernel, bias, depthwise))
    return y, grads
