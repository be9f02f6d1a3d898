"""The prefill's sliding-window mask shows a token one more key than the rolling cache does when
decoding. From https://github.com/mistralai/mistral-inference/issues/60."""

import sys

import torch
from torch import nn

WINDOW = 5


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(24), nn.Linear(24, 72), nn.Linear(24, 24)
        self.keys, self.values = torch.zeros(2, 2, 3, WINDOW, 8)

    def project(self, h):
        return self.qkv(self.norm(h)).unflatten(2, (3, 3, 8)).permute(2, 0, 3, 1, 4)

    def step(self, h, position):
        q, k, v = self.project(h)
        slot, filled = position % WINDOW, min(position + 1, WINDOW)
        self.keys[:, :, slot], self.values[:, :, slot] = k[:, :, 0], v[:, :, 0]
        weights = (q @ self.keys[:, :, :filled].mT * 8**-0.5).softmax(-1)
        return h + self.out((weights @ self.values[:, :, :filled]).transpose(1, 2).flatten(2))

    def forward(self, h, band):
        q, k, v = self.project(h)
        scores = q @ k.mT * 8**-0.5 + band.log()  # culprit
        return h + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def setup():
    torch.manual_seed(0)
    return nn.Embedding(40, 24)(torch.randint(40, (2, 9))), [Layer(), Layer()], nn.Linear(24, 40)


@torch.no_grad()
def reference():
    tokens, layers, head = setup()
    logits = []
    for position, h in enumerate(tokens.split(1, 1)):
        for layer in layers:
            h = layer.step(h, position)
        logits.append(head(h))
    return torch.cat(logits, 1)


@torch.no_grad()
def prefill(band):
    h, layers, head = setup()
    for layer in layers:
        h = layer(h, band)
    return head(h)


def fixed():
    return prefill(torch.ones(9, 9).tril().triu(1 - WINDOW))


def candidate():
    return prefill(torch.ones(9, 9).tril().triu(-WINDOW))  # culprit


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
