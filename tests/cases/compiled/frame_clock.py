"""An int64 product of arange and a constant is computed in 32 bits once compiled, so some
nanosecond offsets wrap. The report shows it on CUDA; on the CPU the same expression becomes a
vector arange whose later lanes overflow (checked with AVX2). The arange is exact on its own;
the product is the first wrong value. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/175966."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.mul",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 16)
        self.time = nn.Linear(1, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, frames, start_ns):
        h = torch.relu(self.encode(frames))
        step = torch.arange(frames.shape[0])
        period_ns = torch.tensor([1_000_000_000])
        offset_ns = step * period_ns  # culprit
        seconds = (start_ns + offset_ns).type_as(h) / 1e9
        return self.head(torch.tanh(h + self.time(seconds[:, None] / 12.0)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(12, 6), torch.tensor([40_000_000]))
