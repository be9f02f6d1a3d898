"""A chunked loss works from the hidden states and the head's weight, and is not handed the factor
by which the model scales its logits. From unslothai/unsloth#11277."""

import torch
import torch.nn.functional as F
from torch import nn


class LM(nn.Module):
    logit_scale = 0.0625

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Embedding(96, 32), nn.Linear(32, 32), nn.SiLU(), nn.LayerNorm(32)
        )
        self.lm_head = nn.Linear(32, 96, bias=False)

    def forward(self, ids, labels):
        logits = self.lm_head(self.body(ids))
        logits = logits * self.logit_scale  # culprit
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def chunked_loss(hidden, weight, labels, scale=None):
    total = 0
    for rows, targets in zip(hidden.flatten(0, 1).split(8), labels.flatten().split(8), strict=True):
        scores = rows @ weight.T
        if scale is not None:
            scores = scores * scale
        normaliser = scores.logsumexp(1)  # culprit
        total = total + (normaliser - scores.gather(1, targets[:, None])[:, 0]).sum()
    return total / labels.numel()


def setup():
    torch.manual_seed(0)
    model, ids = LM(), torch.randint(96, (2, 13))
    return model, ids[:, :-1], ids[:, 1:]


def finish(model, loss):
    loss.backward()
    return loss.detach(), model.lm_head.weight.grad, model.body[1].weight.grad


def reference():
    model, ids, labels = setup()
    return finish(model, model(ids, labels))


def fixed():
    model, ids, labels = setup()
    return finish(
        model, chunked_loss(model.body(ids), model.lm_head.weight, labels, model.logit_scale)
    )


def candidate():
    model, ids, labels = setup()
    return finish(model, chunked_loss(model.body(ids), model.lm_head.weight, labels))  # culprit
