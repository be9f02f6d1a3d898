"""A Conformer masks padded frames in attention but not in its depthwise convolution, so the end of
a short utterance depends on its batch. From https://github.com/pytorch/audio/issues/4205."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

LENGTHS = [13, 9, 6]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)
        self.expand, self.project = nn.Conv1d(16, 32, 1), nn.Conv1d(16, 16, 1)
        self.depthwise = nn.Conv1d(16, 16, 5, padding=2, groups=16)
        self.statistics = nn.BatchNorm1d(16).eval()

    def forward(self, h, valid, mask_convolution):
        q, k, v = self.qkv(self.norm(h)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mask = None if valid is None else valid[:, None, None]
        h = h + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = F.glu(self.expand(self.norm(h).mT), 1)
        if mask_convolution:
            x = x.masked_fill(~valid[:, None], 0)
        x = self.depthwise(x)  # culprit
        return h + self.project(F.silu(self.statistics(x))).mT


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.head = nn.Linear(10, 16), nn.Linear(16, 20)
        self.blocks = nn.ModuleList([Block(), Block()])

    @torch.no_grad()
    def forward(self, features, valid=None, mask_convolution=False):
        h = self.input(features)
        for block in self.blocks:
            h = block(h, valid, mask_convolution)
        return self.head(h).log_softmax(-1)


def setup():
    torch.manual_seed(0)
    return Encoder(), [torch.randn(length, 10) for length in LENGTHS]


def reference():
    model, utterances = setup()
    return torch.cat([model(features[None])[0] for features in utterances])


def batched(**options):
    (model, utterances), valid = setup(), torch.arange(13) < torch.tensor(LENGTHS)[:, None]
    return model(nn.utils.rnn.pad_sequence(utterances, batch_first=True), valid, **options)[valid]


def fixed():
    return batched(mask_convolution=True)


def candidate():
    return batched()  # culprit


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
