"""Each step of a slow moving average is less than half a bfloat16 rounding step, so the averaged
weights never move although every single update is rounded correctly. Reported in
d8ahazard/sd_dreambooth_extension#1417."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+bf16"
PHASE = "forward"
CULPRIT_OPS = ("aten.lerp",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 16)
        self.student = nn.Parameter(0.5 + torch.rand(16))
        self.register_buffer("teacher", 2.0 + torch.rand(16))
        self.head = nn.Linear(16, 4, bias=False)

    def forward(self, x):
        h = torch.tanh(self.encode(x))
        gain, goal = self.teacher, self.student.detach()
        for _ in range(300):
            gain = torch.lerp(gain, goal, 0.002)  # culprit
        return self.head(h * gain.to(h.dtype))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(6, 8),)
