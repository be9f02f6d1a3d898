"""The scalar C++ code for abs widens a uint8 to a signed int, so the negation after it no
longer wraps at 256 and the checksum comes out negative. The fix was to abs; the negation that
shows it shares the marked line. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/187018."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ("aten.abs", "aten.neg")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(3, 16)
        self.check = nn.Linear(1, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, header):
        h = torch.relu(self.encode(header.type_as(self.encode.weight) / 255.0))
        complement = -header.abs()  # culprit
        total = torch.cat([complement, complement]).sum()
        h = h + self.check(total.reshape(1).type_as(h) / 1024.0)
        return self.head(torch.tanh(h))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.tensor([200, 17, 96], dtype=torch.uint8),)
