"""`nn.BatchNorm1d` against a module with buffers: three batches in training, then evaluation."""

import torch
from torch import nn

from mutation.computations import draw, redrawn


def prepare(dtype):
    norm = redrawn(nn.BatchNorm1d(8, eps=1e-3, momentum=0.3), dtype)
    return norm, draw(dtype, 4, 8, 8, scale=1.5, mean=0.5)


@torch.no_grad()
def library(norm, batches):
    trained = torch.stack([norm(batch) for batch in batches[:3]])
    return trained, norm.eval()(batches[3]), norm.running_mean, norm.running_var


def port(norm, batches):
    return BatchNorm(norm.weight, norm.bias).to(batches.dtype), batches


class BatchNorm(nn.Module):
    def __init__(self, gain, shift, momentum=0.3):
        super().__init__()
        self.gain = gain
        self.shift = shift
        self.momentum = momentum
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        if self.training:
            rows = x.shape[0]
            mean = x.mean(0)
            variance = ((x - mean) ** 2).mean(0)
            self.mean.mul_(1 - self.momentum).add_(self.momentum * mean)
            self.variance.lerp_(variance * rows / (rows - 1), self.momentum)
        else:
            mean = self.mean
            variance = self.variance
        return (x - mean) * (variance + 1e-3).rsqrt() * self.gain + self.shift


@torch.no_grad()
def by_hand(norm, batches):
    trained = torch.stack([norm(batches[i]) for i in range(3)])
    norm.eval()
    evaluated = norm(batches[3])
    return trained, evaluated, norm.mean, norm.variance
