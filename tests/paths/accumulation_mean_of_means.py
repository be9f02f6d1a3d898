"""Gradient accumulation averages each micro-batch's mean loss, so tokens of short sequences weigh
more than they do in one large batch. From huggingface/transformers#24725 (fixed in #34191)."""

import torch
import torch.nn.functional as F
from torch import nn


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.norm = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 50, bias=False)

    def forward(self, ids):
        h = self.embed(ids)
        h = h + self.mlp(self.norm(h))
        return self.head(h)


def setup():
    torch.manual_seed(0)
    model, ids = LM(), torch.randint(50, (4, 13))
    padding = torch.arange(12) >= torch.tensor([[12], [10], [3], [2]])
    return model, ids[:, :-1], ids[:, 1:].masked_fill(padding, -100)


def gradients(model):
    return tuple(p.grad for p in model.parameters())


def reference():
    model, ids, labels = setup()
    loss = F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())
    loss.backward()
    return gradients(model)


def fixed():
    model, ids, labels = setup()
    tokens = (labels != -100).sum()
    for x, y in zip(ids.split(2), labels.split(2), strict=True):
        logits = model(x).flatten(0, 1)
        total = F.cross_entropy(logits, y.flatten(), reduction="sum")
        (total / tokens).backward()
    return gradients(model)


def candidate():
    model, ids, labels = setup()
    batches = list(zip(ids.split(2), labels.split(2), strict=True))
    for x, y in batches:
        logits = model(x).flatten(0, 1)
        loss = F.cross_entropy(logits, y.flatten())  # culprit
        (loss / len(batches)).backward()  # culprit
    return gradients(model)
