"""In an Adam-style inner update the second moment of a small gradient underflows to zero in
float16, as does the epsilon, so the step becomes infinite two lines later. Reported in
pytorch/pytorch#147437."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+fp16"
PHASE = "forward"
CULPRIT_OPS = ("aten.mul", "aten.pow")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(16, 16)
        self.fast = nn.Parameter(torch.randn(16))
        self.head = nn.Linear(16, 4)

    def forward(self, x, grad):
        h = torch.tanh(self.encode(x))
        first = 0.1 * grad
        second = 0.001 * grad.square()  # culprit
        spread = (second / 0.001).sqrt() + 1e-8
        step = (first / 0.1 / spread).to(h.dtype)
        return self.head(h * (self.fast - 0.01 * step))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    grad = 0.5 + torch.rand(16)
    grad[5] = 2e-3
    return Model().eval(), (torch.randn(6, 16), grad)
