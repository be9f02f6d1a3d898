"""A chunked linear attention caches its unfinished chunk with gates already accumulated, and the
next call sums them again. From https://github.com/fla-org/flash-linear-attention/pull/1176."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

CHUNK = 4


class Cache:
    def __init__(self):
        self.state, self.tail = torch.zeros(2, 8, 8), None

    def keep(self, q, k, v, gates, totals):
        self.tail = q, k, v, gates


class TotalsCache(Cache):
    def keep(self, q, k, v, gates, totals):
        self.tail = q, k, v, totals  # culprit


def attend(inputs, cache):
    length, outputs = inputs[0].shape[1], []
    if cache.tail is not None:
        inputs = [torch.cat(pair, 1) for pair in zip(cache.tail, inputs, strict=True)]  # culprit
        cache.tail = None
    for q, k, v, gates in zip(*(x.split(CHUNK, 1) for x in inputs), strict=True):
        totals = gates.cumsum(1)  # culprit
        decay = (totals - totals.mT).exp().tril()
        outputs.append((q @ k.mT * decay) @ v + (q * totals.exp()) @ cache.state)
        if q.shape[1] == CHUNK:
            cache.state = totals[:, -1:].exp() * cache.state + (k.mT * decay[:, -1:]) @ v
        else:
            cache.keep(q, k, v, gates, totals)
    return torch.cat(outputs, 1)[:, -length:]


@torch.no_grad()
def run(sizes, cache):
    torch.manual_seed(0)
    embed, project, head = nn.Embedding(30, 20), nn.Linear(20, 25), nn.Linear(8, 30)
    logits = []
    for ids in torch.randint(30, (2, 10)).split(sizes, 1):
        q, k, v, gates = project(embed(ids)).split([8, 8, 8, 1], -1)
        mixed = attend([q * 8**-0.5, k, v, F.logsigmoid(gates + 1)], cache)
        logits.append(head(F.rms_norm(mixed, (8,), eps=1e-5)))
    return torch.cat(logits, 1)


def reference():
    return run([10], Cache())


def fixed():
    return run([6, 1, 1, 1, 1], Cache())


def candidate():
    return run([6, 1, 1, 1, 1], TotalsCache())


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
