"""Not a bug: compiled bfloat16 code keeps float32 between fused steps, so it differs from eager
by a rounding step or two. Reported in pytorch/pytorch#159239 and closed."""

import torch
from torch import nn

REFERENCE = "cpu+bf16"
CANDIDATE = "cpu+bf16+inductor"
PHASE = "forward"
CULPRIT_OPS = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.project = nn.Linear(16, 16)
        self.head = nn.Linear(16, 8)

    def forward(self, x, cos, sin):
        h = self.project(self.norm(x))
        a, b = h.chunk(2, dim=-1)
        h = torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
        return self.head(torch.tanh(h))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    angle = torch.arange(64.0)[:, None] * 10000.0 ** (-torch.arange(8.0) / 8)
    return Model().eval(), (torch.randn(64, 16), angle.cos(), angle.sin())
