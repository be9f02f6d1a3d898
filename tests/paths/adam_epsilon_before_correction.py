"""A hand-written AdamW adds epsilon before it corrects the second moment's bias, so early steps on
small gradients are too short. From https://github.com/huggingface/transformers/issues/35504."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

LR, BETA1, BETA2, EPS, DECAY = 1e-2, 0.9, 0.999, 1e-6, 0.01


class AdamW(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.count = 0

    def update(self, p, mean, square, first, second):
        denominator = (square / second).sqrt() + EPS
        p.addcdiv_(mean, denominator, value=-LR / first)

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            if not self.state[p]:
                self.state[p].update(mean=torch.zeros_like(p), square=torch.zeros_like(p))
            mean = self.state[p]["mean"].mul_(BETA1).add_(p.grad, alpha=1 - BETA1)
            square = self.state[p]["square"].mul_(BETA2).add_(p.grad**2, alpha=1 - BETA2)
            p.mul_(1 - LR * DECAY)
            self.update(p, mean, square, 1 - BETA1**self.count, 1 - BETA2**self.count)


class FoldedAdamW(AdamW):
    def update(self, p, mean, square, first, second):
        denominator = square.sqrt() + EPS  # culprit
        p.addcdiv_(mean, denominator, value=-LR * second**0.5 / first)  # culprit


def train(build):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 5))
    optimizer = build(model.parameters())
    for x, y in zip(torch.randn(4, 16, 10), torch.randint(5, (4, 16)), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return tuple(p.detach() for p in model.parameters())


def reference():
    return train(lambda parameters: torch.optim.AdamW(parameters, LR, (BETA1, BETA2), EPS, DECAY))


def fixed():
    return train(AdamW)


def candidate():
    return train(FoldedAdamW)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
