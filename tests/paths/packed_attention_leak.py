"""Document boundaries are read from the positions only when no padding mask is given, so with an
all-ones mask a packed row gets plain causal attention. From huggingface/transformers#46634."""

import torch
import torch.nn.functional as F
from torch import nn


def mask_from_positions(positions):
    document = (positions == 0).cumsum(1)
    return (document[:, :, None] == document[:, None]).tril()[:, None]


def mask_always(positions, padding):
    return mask_from_positions(positions) & padding[:, None, None]


def mask_unless_given(positions, padding):
    if padding is None:  # culprit
        return mask_from_positions(positions)
    return (
        None if padding.all() else padding[:, None, None].expand(-1, 1, padding.shape[1], -1).tril()
    )


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, h, mask):
        q, k, v = self.qkv(self.norm(h)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)  # culprit
        return h + self.out(mixed.transpose(1, 2).flatten(2))


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(50, 32), nn.Embedding(16, 32)
        self.layers, self.head = nn.ModuleList([Layer(), Layer()]), nn.Linear(32, 50)

    @torch.no_grad()
    def forward(self, ids, positions, mask=None):
        h = self.embed(ids) + self.place(positions)
        for layer in self.layers:
            h = layer(h, mask)
        return self.head(h)


def setup():
    torch.manual_seed(0)
    return LM(), torch.randint(50, (3, 8)), torch.arange(8) < torch.tensor([[8], [5], [6]])


def reference():
    model, ids, real = setup()
    return model(ids, torch.arange(8).expand(3, 8))[real]


def packed(make_mask):
    model, ids, real = setup()
    row, positions = ids[real][None], (real.cumsum(1) - 1)[real][None]
    mask = make_mask(positions, torch.ones_like(row, dtype=torch.bool))
    return model(row, positions, mask)[0]


def fixed():
    return packed(mask_always)


def candidate():
    return packed(mask_unless_given)
