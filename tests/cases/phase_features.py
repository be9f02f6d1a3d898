"""The derivative of atan2 forms the reciprocal of the squared magnitude on its own. For a quiet
frame that overflows float16, although the gradient it leads to is an ordinary number. Reported
in pytorch/pytorch#193040."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+fp16"
PHASE = "backward"
CULPRIT_OPS = ("aten.reciprocal",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.real = nn.Linear(16, 8, bias=False)
        self.imag = nn.Linear(16, 8, bias=False)
        self.head = nn.Linear(16, 4)

    def forward(self, frames):
        real, imag = self.real(frames), self.imag(frames)
        phase = torch.atan2(imag, real)  # culprit
        features = torch.cat([phase.cos(), phase.sin()], dim=-1)
        return torch.tanh(self.head(features))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    frames = torch.randn(6, 16)
    frames[2] *= 0.03
    return Model(), (frames,)
