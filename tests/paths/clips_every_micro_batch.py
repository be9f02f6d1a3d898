"""Gradients are clipped after every micro-batch instead of once before the step, so early
micro-batches count for less. From https://github.com/facebookresearch/lingua/pull/59."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

PARTS, LIMIT = 3, 0.25


def setup():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(30, 16), nn.Linear(16, 32), nn.SiLU(), nn.RMSNorm(32), nn.Linear(32, 30)
    )
    return model, torch.optim.SGD(model.parameters(), 0.5, 0.9), torch.randint(30, (2, 6, 9))


def loss_of(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def weights(model):
    return tuple(p.detach() for p in model.parameters())


def reference():
    model, optimizer, batches = setup()
    for ids in batches:
        loss_of(model, ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def fixed():
    model, optimizer, batches = setup()
    for count, ids in enumerate(batches.view(-1, 2, 9), 1):
        (loss_of(model, ids) / PARTS).backward()
        if count % PARTS == 0:
            nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def candidate():
    model, optimizer, batches = setup()
    for count, ids in enumerate(batches.view(-1, 2, 9), 1):
        (loss_of(model, ids) / PARTS).backward()
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)  # culprit
        if count % PARTS == 0:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
