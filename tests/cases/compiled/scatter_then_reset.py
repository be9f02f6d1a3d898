"""An out-of-place slice_scatter is turned into an in-place write on a buffer that the next line
clears, so its result is cleared too; it shows only because the data-dependent branch ends the
graph there. The model mutates a buffer: call build() afresh for each run. Reported in
pytorch/pytorch#198096."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.slice_scatter",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 16)
        self.norm = nn.LayerNorm(16)
        self.mix = nn.Linear(16, 16)
        self.head = nn.Linear(16, 4)
        self.register_buffer("pending", torch.randn(6, 16))

    def forward(self, x):
        h = self.norm(torch.tanh(self.encode(x)))
        window = torch.slice_scatter(self.pending, h, 0, 2, 4)  # culprit
        self.pending.zero_()
        if h.abs().max() > 10.0:
            window = window.clamp(-10.0, 10.0)
        return self.head(torch.relu(self.mix(window)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(2, 10),)
