"""Inductor replaces a division by a tensor of ones with its operand, so a graph that ends at
the data-dependent branch returns the buffer itself, and the in-place update after the branch
corrupts it. That update is right; the division should have made a new tensor. Call build()
afresh for each run. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/197893."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.div",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 16)
        self.score = nn.Linear(16, 8)
        self.head = nn.Linear(8, 4)
        self.temperature = 1.0
        self.register_buffer("prior", torch.randn(8))

    def forward(self, x):
        evidence = self.score(torch.tanh(self.encode(x))).mean(0)
        temperature = torch.full_like(self.prior, self.temperature)
        logits = self.prior / temperature  # culprit
        if evidence.isfinite().all():
            logits += evidence
        shift = logits.softmax(-1) - self.prior.softmax(-1)
        return self.head(torch.tanh(8.0 * shift))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(5, 10),)
