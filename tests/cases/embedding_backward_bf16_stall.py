"""The embedding gradient is accumulated in bfloat16, so the sum for a frequent token stops
growing after a few hundred terms. Reported for another backend in tenstorrent/tt-metal#53386;
the PyTorch CPU kernel does the same."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+bf16"
PHASE = "backward"
CULPRIT_OPS = ("aten.embedding_dense_backward",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 16)
        self.segment = nn.Embedding(2, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x, segments):
        h = torch.tanh(self.encode(x))
        kind = self.segment(segments)  # culprit
        h = nn.functional.silu(h + kind)
        return self.head(h).mean(1)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model(), (torch.rand(4, 1024, 8), torch.randint(0, 2, (4, 1024)))
