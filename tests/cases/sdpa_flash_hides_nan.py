"""With fewer keys than one SIMD vector holds, the fused CPU attention kernel turns a NaN query
into zeros while the math backend passes the NaN on. Reported in pytorch/pytorch#141128, which
was fixed for longer rows."""

import torch
from torch import nn

REFERENCE = "cpu+sdpa-math"
CANDIDATE = "cpu"
PHASE = "forward"
CULPRIT_OPS = ("aten._scaled_dot_product_flash_attention_for_cpu", "aten._safe_softmax")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q = nn.Linear(16, 16)
        self.kv = nn.Linear(16, 32)
        self.out = nn.Linear(16, 4)

    def forward(self, queries, memory):
        q = self.q(self.norm(queries)).view(2, 5, 2, 8).transpose(1, 2)
        k, v = self.kv(torch.tanh(memory)).view(2, 3, 4, 8).transpose(1, 2).chunk(2, dim=1)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)  # culprit
        return torch.tanh(self.out(mixed.transpose(1, 2).flatten(2)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    queries = torch.randn(2, 5, 16)
    queries[0, 2, 7] = float("nan")
    return Model().eval(), (queries, torch.randn(2, 3, 16))
