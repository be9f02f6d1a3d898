"""Without loss scaling, the gradient of a lightly weighted auxiliary loss is flushed to zero
where it is cast back to float16, so that head gets no gradient; the absolute error is tiny.
Described in pytorch/pytorch#26512."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+autocast-fp16"
PHASE = "backward"
CULPRIT_OPS = ("aten._to_copy",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(16, 32)
        self.main = nn.Linear(32, 4)
        self.aux = nn.Linear(32, 256)

    def forward(self, x):
        h = torch.tanh(self.encode(x))
        main_loss = self.main(h).float().square().mean()
        decoded = self.aux(h).float()  # culprit
        aux_loss = (decoded - 1.0).square().mean()
        return main_loss + 1e-4 * aux_loss


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model(), (torch.randn(128, 16),)
