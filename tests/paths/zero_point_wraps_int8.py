"""An integer linear layer subtracts a negative zero point while its input is still int8, so large
activations wrap around. From https://github.com/pytorch/executorch/pull/20655."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def quantize(x):
    scale = (x.max() - x.min()).item() / 255
    zero = -128 - round(x.min().item() / scale)
    return (x / scale + zero).round().clamp(-128, 127).to(torch.int8), scale, zero


class QuantizedLinear(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.scales, self.bias = source.weight.abs().amax(1) / 127, source.bias
        self.codes = (source.weight / self.scales[:, None]).round().to(torch.int8)

    def simulated(self, x):
        codes, scale, zero = quantize(x)
        weight = self.codes * self.scales[:, None]
        return F.linear((codes.float() - zero) * scale, weight, self.bias)

    def integer(self, x, centre):
        codes, scale, zero = quantize(x)
        total = centre(codes, zero) @ self.codes.int().T
        return total * (scale * self.scales) + self.bias


def widen_first(codes, zero):
    return codes.int() - zero


def widen_last(codes, zero):
    return (codes - zero).int()  # culprit


@torch.no_grad()
def run(kernel, *options):
    torch.manual_seed(0)
    stem, layer, head = nn.Linear(10, 32), QuantizedLinear(nn.Linear(32, 24)), nn.Linear(24, 5)
    h = F.silu(stem(torch.randn(12, 10)))
    return head(F.silu(kernel(layer, h, *options)))


def reference():
    return run(QuantizedLinear.simulated)


def fixed():
    return run(QuantizedLinear.integer, widen_first)


def candidate():
    return run(QuantizedLinear.integer, widen_last)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
