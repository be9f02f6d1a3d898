"""Prompts are left-padded into a batch with a mask but no positions, so a model with learned
positions numbers the padding too and shifts every shorter prompt. From ndif-team/nnsight#672
(also huggingface/trl#469)."""

import torch
import torch.nn.functional as F
from torch import nn


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(50, 32), nn.Embedding(16, 32)
        self.ln_1, self.c_attn, self.c_proj = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.ln_f, self.head = nn.LayerNorm(32), nn.Linear(32, 50, bias=False)

    def forward(self, ids, mask=None, positions=None):
        t = ids.shape[1]
        if positions is None:
            positions = torch.arange(t)[None]  # culprit
        h = self.wte(ids)
        h = h + self.wpe(positions)  # culprit
        q, k, v = self.c_attn(self.ln_1(h)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        visible = torch.ones(t, t, dtype=torch.bool).tril()
        if mask is not None:
            visible = visible & mask[:, None, None].bool()
        scores = (q @ k.mT / 8**0.5).masked_fill(~visible, torch.finfo(q.dtype).min)
        h = h + self.c_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return self.head(self.ln_f(h))


def setup():
    torch.manual_seed(0)
    return GPT(), [torch.randint(1, 50, (n,)) for n in (9, 6, 4)]


def collate(prompts):
    ids = torch.stack([F.pad(p, (9 - len(p), 0)) for p in prompts])
    return ids, (ids != 0).long()


@torch.no_grad()
def reference():
    model, prompts = setup()
    return torch.cat([model(prompt[None])[:, -1] for prompt in prompts])


@torch.no_grad()
def fixed():
    model, prompts = setup()
    ids, mask = collate(prompts)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(ids, mask, positions)[:, -1]


@torch.no_grad()
def candidate():
    model, prompts = setup()
    ids, mask = collate(prompts)
    return model(ids, mask)[:, -1]  # culprit
