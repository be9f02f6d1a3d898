"""A resumed run restores its learning-rate schedule and then advances it by the samples already
seen, which counts them twice. From https://github.com/radixark/miles/pull/1627."""

import copy
import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

BATCH, TOTAL = 8, 96


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(7, 20), nn.GELU(), nn.Linear(20, 4))
        self.data = torch.randn(6, BATCH, 7), torch.randint(4, (6, BATCH))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.02)
        self.samples = 0

    def advance(self, samples):
        self.samples += samples
        rate = 0.01 * (1 + math.cos(math.pi * self.samples / TOTAL))
        self.optimizer.param_groups[0]["lr"] = rate

    def fit(self, start, stop):
        for step in range(start, stop):
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(self.data[0][step]), self.data[1][step]).backward()
            self.optimizer.step()  # culprit
            self.advance(BATCH)
        return tuple(p.detach() for p in self.model.parameters())

    def save(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict(), self.samples))

    def load(self, weights, moments, samples):
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(moments)
        self.advance(samples)


def restart(iteration):
    old, new = Trainer(), Trainer()
    old.fit(0, iteration)
    new.load(*old.save())
    return new


def reference():
    return Trainer().fit(0, 6)


def fixed():
    return restart(3).fit(3, 6)


def candidate():
    trainer = restart(3)
    trainer.advance(3 * BATCH)  # culprit
    return trainer.fit(3, 6)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
