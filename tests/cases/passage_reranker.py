"""A bfloat16 sigmoid maps every confident logit to exactly one, so passages whose logits are far
apart tie and the wrong one is picked. Reported in huggingface/sentence-transformers#3893."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+autocast-bf16"
PHASE = "forward"
CULPRIT_OPS = ("aten.sigmoid",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 16)
        self.match = nn.Linear(16, 1)
        self.head = nn.Linear(16, 4)

    def forward(self, passages, prior):
        h = torch.tanh(self.encode(passages))
        logits = self.match(h).squeeze(-1) + prior.to(h.dtype)
        relevance = torch.sigmoid(logits)  # culprit
        best = relevance.argmax(-1)
        return self.head(h[torch.arange(len(h)), best])


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    levels = torch.tensor([-4.0, -1.0, 2.0, 8.0, 10.0, 12.0])
    prior = torch.stack([levels[torch.randperm(6)] for _ in range(12)])
    return Model().eval(), (torch.randn(12, 6, 8), prior)
