"""Router logits computed in bfloat16 swap nearly tied experts, so a few tokens are sent to
another expert although no logit is off by more than rounding. Reported in
sgl-project/sglang#33764 and vllm-project/vllm#58076."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+autocast-bf16"
PHASE = "forward"
CULPRIT_OPS = ("aten.topk", "aten.mm", "aten._to_copy")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(512, 32)
        self.norm = nn.LayerNorm(32)
        self.router = nn.Linear(32, 64, bias=False)
        self.experts = nn.Embedding(64, 32)
        self.head = nn.Linear(32, 8)

    def forward(self, tokens):
        h = self.norm(self.embed(tokens))
        top, chosen = self.router(h).topk(2, dim=-1)  # culprit
        gate = top.float().softmax(-1).unsqueeze(-1)
        mixed = (gate * self.experts(chosen)).sum(1) * h
        return self.head(torch.tanh(mixed))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval(), (torch.arange(256),)
