"""The decomposition of the multi-label margin loss mishandles the -1 padding in its targets, so
the compiled loss differs from both eager and float64 on the same scores. The label is
model-labelled. Reported in https://github.com/pytorch/pytorch/issues/185464."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.multilabel_margin_loss_forward", "aten.multilabel_margin_loss")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(12, 24)
        self.norm = nn.LayerNorm(24)
        self.head = nn.Linear(24, 6)

    def forward(self, x, tags, weight):
        scores = self.head(nn.functional.gelu(self.norm(self.encode(x))))
        loss = nn.functional.multilabel_margin_loss(scores, tags, reduction="none")  # culprit
        return (loss * weight).sum() / weight.sum() + 0.01 * scores.square().mean()


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    tags = torch.tensor([[2, 4, -1, -1, -1, -1], [5, -1, -1, -1, -1, -1], [0, 1, 3, -1, -1, -1]])
    return Model(), (torch.randn(3, 12), tags, torch.rand(3) + 0.5)
