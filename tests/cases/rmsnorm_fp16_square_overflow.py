"""A hand-written RMS norm squares an outlier activation in float16; the infinite mean makes the
scale zero, so the token is blanked and the end result stays finite. Reported in
pytorch/pytorch#133085 (for nn.RMSNorm, which now upcasts)."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+fp16"
PHASE = "forward"
CULPRIT_OPS = ("aten.pow",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(16, 32)
        self.gain = nn.Parameter(torch.ones(32))
        self.head = nn.Linear(32, 8)

    def forward(self, x):
        h = nn.functional.silu(self.encode(x))
        energy = h.pow(2)  # culprit
        scale = torch.rsqrt(energy.mean(-1, keepdim=True) + 1e-6)
        h = (h * scale).to(x.dtype) * self.gain
        return torch.tanh(self.head(h))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    x = torch.randn(12, 16)
    x[0] *= 500.0
    return Model().eval(), (x,)
