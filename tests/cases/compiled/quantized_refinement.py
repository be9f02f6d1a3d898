"""Under torch.func.grad, Dynamo inlines a custom autograd function's forward and discards its
backward, so the straight-through gradient becomes the zero gradient of round. The gradient is
taken inside the forward pass. The marked line applies the function and takes that gradient; the
rounded values are right. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/193279."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+aot_eager"
PHASE = "forward"
CULPRIT_OPS = ("aten.round", "aten.zeros_like")


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(z):
        return z.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 16)
        self.head = nn.Linear(16, 4)
        self.register_buffer("centre", torch.randn(16))

    def forward(self, x):
        z = 4.0 * torch.tanh(self.encode(x))
        slope = torch.func.grad(lambda v: Quantize.apply(v).dot(self.centre))(z)  # culprit
        z = z - 2.0 * slope
        return self.head(torch.relu(z))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(10),)
