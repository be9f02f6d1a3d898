"""Not a bug: responses that bfloat16 rounds to the same value come out of topk in another order,
so many indices differ, but they only fetch those same responses and the output agrees to
rounding. The order of ties is reported in pytorch/pytorch#88184."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+autocast-bf16"
PHASE = "forward"
CULPRIT_OPS = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.detect = nn.Linear(8, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, patches):
        response = torch.sigmoid(self.detect(patches)).transpose(1, 2)
        strongest = response.topk(32, dim=-1).indices
        pooled = response.gather(-1, strongest).mean(-1)
        return torch.tanh(self.head(pooled))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 256, 8),)
