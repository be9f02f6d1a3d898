"""Grouped experts apply the routing probability at the activation, so the down projection's bias is
added in full for every chosen expert. From https://github.com/NVIDIA-NeMo/Automodel/pull/2591."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)
        self.router = nn.Linear(16, 4)
        self.up = nn.ModuleList(nn.Linear(16, 48) for _ in range(4))
        self.down = nn.ModuleList(nn.Linear(24, 16) for _ in range(4))

    def activate(self, index, x):
        gate, up = self.up[index](x).chunk(2, -1)
        return F.silu(gate) * up

    def looped(self, x, probs, chosen):
        mixed = torch.zeros_like(x)
        for index in range(4):
            token, slot = torch.where(chosen == index)
            y = self.down[index](self.activate(index, x[token]))
            mixed[token] += y * probs[token, slot, None]  # culprit
        return mixed

    def grouped(self, x, probs, chosen, project):
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=4).tolist()
        rows, weights = x[order // 2].split(counts), probs.flatten()[order, None].split(counts)
        hidden = [self.activate(i, rows[i]) * weights[i] for i in range(4)]
        outputs = [project(self.down[i], hidden[i], weights[i]) for i in range(4)]
        return torch.zeros_like(x).index_add(0, order // 2, torch.cat(outputs))

    @torch.no_grad()
    def forward(self, experts, *options):
        h = self.embed(torch.randint(40, (18,)))
        x = F.rms_norm(h, (16,))
        scores, chosen = self.router(x).topk(2)
        return self.head(h + experts(self, x, scores.softmax(-1), chosen, *options))


def weighted_projection(layer, hidden, probs):
    return F.linear(hidden, layer.weight) + probs * layer.bias


def plain_projection(layer, hidden, probs):
    return F.linear(hidden, layer.weight, layer.bias)  # culprit


def reference():
    return MoE()(MoE.looped)


def fixed():
    return MoE()(MoE.grouped, weighted_projection)


def candidate():
    return MoE()(MoE.grouped, plain_projection)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
