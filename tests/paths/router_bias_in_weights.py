"""A router's load-balancing bias should only choose the experts, but a port also mixes their
outputs with the biased scores. From https://github.com/huggingface/transformers/pull/39581."""

import sys

import torch
from torch import nn


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.RMSNorm(16), nn.Linear(16, 6, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 28), nn.SiLU(), nn.Linear(28, 16)) for _ in range(6)
        )
        self.register_buffer("correction", 0.04 * torch.randn(6))

    def dense(self, x):
        h = self.norm(x)
        scores = self.gate(h).softmax(-1)
        chosen = (scores + self.correction).argsort(-1, descending=True)[:, :2]
        gates = scores * torch.zeros_like(scores).scatter(1, chosen, 1.0)
        outputs = torch.stack([expert(h) for expert in self.experts], 1)
        return x + torch.einsum("te,ted->td", gates / gates.sum(-1, keepdim=True), outputs)

    def sparse(self, x, route):
        h = self.norm(x)
        weights, chosen = route(self.gate(h).softmax(-1), self.correction)
        weights = weights / weights.sum(-1, keepdim=True)  # culprit
        mixed = torch.zeros_like(h)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == index)
            mixed.index_add_(0, token, expert(h[token]) * weights[token, slot, None])
        return x + mixed


def select_then_gather(scores, correction):
    chosen = (scores + correction).topk(2).indices
    return scores.gather(1, chosen), chosen


def select(scores, correction):
    scores = scores + correction  # culprit
    return scores.topk(2)  # culprit


def setup():
    torch.manual_seed(0)
    return MoE().requires_grad_(False), torch.randn(20, 16)


def reference():
    model, x = setup()
    return model.dense(x)


def fixed():
    model, x = setup()
    return model.sparse(x, select_then_gather)


def candidate():
    model, x = setup()
    return model.sparse(x, select)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
