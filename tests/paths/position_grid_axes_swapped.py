"""A port resamples learned positions with the grid's coordinates and its traversal both swapped,
which cancels only for square images. From https://github.com/pytorch/torchtitan/pull/4244."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def resized(table, height, width):
    return F.interpolate(table, (height, width), mode="bilinear", align_corners=False)


def centres(count):
    return (2 * torch.arange(count) + 1) / count - 1


def sampled(table, grid):
    return F.grid_sample(table, grid[None], padding_mode="border", align_corners=False)  # culprit


def sampled_by_rows(table, height, width):
    y, x = torch.meshgrid(centres(height), centres(width), indexing="ij")
    return sampled(table, torch.stack([x, y], -1))


def sampled_by_columns(table, height, width):
    y, x = torch.meshgrid(centres(height), centres(width), indexing="xy")  # culprit
    return sampled(table, torch.stack([y, x], -1))  # culprit


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 16, 4, 4), nn.LayerNorm(16)
        self.table = nn.Parameter(0.2 * torch.randn(1, 16, 4, 4))
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, images, positions):
        patches = self.patches(images)
        h = patches.flatten(2).mT + positions(self.table, *patches.shape[2:]).flatten(2).mT
        q, k, v = self.qkv(self.norm(h)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return h + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@torch.no_grad()
def encode(positions):
    torch.manual_seed(0)
    return ViT()(torch.randn(2, 3, 12, 20), positions)


def reference():
    return encode(resized)


def fixed():
    return encode(sampled_by_rows)


def candidate():
    return encode(sampled_by_columns)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
