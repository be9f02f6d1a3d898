"""A hand-written RMS norm backward multiplies the variance term of the input gradient by the weight
a second time. From https://github.com/NVIDIA/Megatron-LM/pull/6859."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        ctx.save_for_backward(x, weight, inverse)
        return x * inverse * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight, inverse = ctx.saved_tensors
        dot = (grad * x * weight).sum(-1, keepdim=True)
        variance_term = inverse**3 * x * dot / x.shape[-1]
        return grad * weight * inverse - variance_term, (grad * x * inverse).sum((0, 1))


class OtherNorm(Norm):
    @staticmethod
    def backward(ctx, grad):
        x, weight, inverse = ctx.saved_tensors
        dot = (grad * x * weight).sum(-1, keepdim=True)
        variance_term = weight * inverse**3 * x * dot / x.shape[-1]  # culprit
        return grad * weight * inverse - variance_term, (grad * x * inverse).sum((0, 1))


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40, 24), nn.Linear(24, 40)
        self.gains = nn.ParameterList(1 + 0.3 * torch.randn(24) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(24, 48), nn.SiLU(), nn.Linear(48, 24))

    def forward(self, ids, norm):
        h = self.embed(ids)
        h = h + self.mlp(norm(h, self.gains[0]))
        return self.head(norm(h, self.gains[1]))


def gradients(norm):
    torch.manual_seed(0)
    model, ids = LM(), torch.randint(40, (3, 8))
    F.cross_entropy(model(ids[:, :-1], norm).flatten(0, 1), ids[:, 1:].flatten()).backward()
    return tuple(p.grad for p in model.parameters())


def reference():
    return gradients(lambda x, weight: F.rms_norm(x, (24,), weight, 1e-6))


def fixed():
    return gradients(Norm.apply)


def candidate():
    return gradients(OtherNorm.apply)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
