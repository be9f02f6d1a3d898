"""A fused linear cross-entropy with per-token losses scales all its gradients by the first token's
upstream gradient. From https://github.com/linkedin/Liger-Kernel/pull/1298."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def chunk_gradients(hidden, weight, labels, upstream):
    hidden_grads, weight_grad = [], torch.zeros_like(weight)
    for rows, targets, scale in zip(*(t.split(6) for t in (hidden, labels, upstream)), strict=True):
        slope = ((rows @ weight.T).softmax(-1) - F.one_hot(targets, len(weight))) * scale[:, None]
        hidden_grads.append(slope @ weight)
        weight_grad += slope.T @ rows
    return torch.cat(hidden_grads), weight_grad


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        ctx.save_for_backward(hidden, weight, labels)
        normalisers = torch.cat([(rows @ weight.T).logsumexp(-1) for rows in hidden.split(6)])
        return normalisers - (hidden * weight[labels]).sum(-1)

    @staticmethod
    def backward(ctx, upstream):
        return *chunk_gradients(*ctx.saved_tensors, upstream), None


class EagerFusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        ctx.save_for_backward(*chunk_gradients(hidden, weight, labels, torch.ones(len(labels))))
        normalisers = torch.cat([(rows @ weight.T).logsumexp(-1) for rows in hidden.split(6)])
        return normalisers - (hidden * weight[labels]).sum(-1)

    @staticmethod
    def backward(ctx, upstream):
        hidden_grad, weight_grad = ctx.saved_tensors
        scale = upstream[0]  # culprit
        return hidden_grad * scale, weight_grad * scale, None  # culprit


def step(token_losses):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Embedding(50, 20), nn.Linear(20, 20), nn.GELU(), nn.LayerNorm(20))
    head, ids, importance = nn.Linear(20, 50, False), torch.randint(50, (19,)), 0.5 + torch.rand(18)
    loss = (token_losses(body(ids[:-1]), head.weight, ids[1:]) * importance).mean()
    loss.backward()
    return loss.detach(), head.weight.grad, body[1].weight.grad


def reference():
    return step(lambda h, weight, y: F.cross_entropy(F.linear(h, weight), y, reduction="none"))


def fixed():
    return step(FusedLoss.apply)


def candidate():
    return step(EagerFusedLoss.apply)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
