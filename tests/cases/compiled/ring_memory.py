"""After an indexed write to a buffer, an in-place update from the buffer's mirror image is
compiled into one loop that reads rows it has already overwritten. The indexed write is right;
the mirrored update is where values go wrong. The model mutates a buffer: call build() afresh
for each run. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/198270."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.add_", "aten.add", "aten.flip", "aten.copy_")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(10, 16)
        self.query = nn.Linear(10, 16)
        self.head = nn.Linear(16, 4)
        self.register_buffer("memory", torch.randn(8, 16))

    def forward(self, x, slots):
        update = torch.tanh(self.encode(x))
        self.memory.index_add_(0, slots, update)
        self.memory.add_(self.memory.flip(0))  # culprit
        weights = torch.softmax(self.query(x) @ self.memory.T / 4.0, dim=-1)
        return self.head(weights @ self.memory)


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(3, 10), torch.tensor([1, 4, 6]))
