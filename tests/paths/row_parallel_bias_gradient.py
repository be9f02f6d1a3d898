"""Each rank of a row-parallel layer adds its share of a replicated bias, and autograd divides the
bias's gradient too; nothing sums it back. From https://github.com/pytorch/torchtitan/pull/4332."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 4


def setup():
    torch.manual_seed(0)
    return nn.Linear(12, 32), nn.Linear(32, 12), torch.randn(10, 12), torch.randn(10, 12)


def backward(h, target):
    F.mse_loss(F.layer_norm(h, (12,)), target).backward()


class Rank(nn.Module):
    def __init__(self, up, down, rank):
        super().__init__()
        self.up = nn.Parameter(up.weight.chunk(RANKS)[rank].clone())
        self.up_bias = nn.Parameter(up.bias.chunk(RANKS)[rank].clone())
        self.down = nn.Parameter(down.weight.chunk(RANKS, 1)[rank].clone())
        self.down_bias = nn.Parameter(down.bias.clone())

    def forward(self, x, share):
        hidden = F.gelu(F.linear(x, self.up, self.up_bias))
        return F.linear(hidden, self.down, share(self.down_bias))


def divide_value(bias):
    return bias + (bias / RANKS - bias).detach()


def divide(bias):
    return bias / RANKS  # culprit


def sharded(share):
    up, down, x, target = setup()
    ranks = [Rank(up, down, rank) for rank in range(RANKS)]
    backward(x + torch.stack([rank(x, share) for rank in ranks]).sum(0), target)
    up_grad = torch.cat([rank.up.grad for rank in ranks])
    down_grad = torch.cat([rank.down.grad for rank in ranks], 1)
    return up_grad, down_grad, ranks[0].down_bias.grad


def reference():
    up, down, x, target = setup()
    backward(x + down(F.gelu(up(x))), target)
    return up.weight.grad, down.weight.grad, down.bias.grad


def fixed():
    return sharded(divide_value)


def candidate():
    return sharded(divide)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
