"""Rows of different lengths, one at a time, against one padded and masked batch."""

import torch
import torch.nn.functional as F

from mutation.computations import draw


def prepare(dtype):
    rows = [torch.randint(1, 16, (length,)) for length in (5, 2, 4)]
    return rows, draw(dtype, 16, 8), draw(dtype, 8, 8, scale=0.35)


def library(rows, embedding, w):
    pooled = []
    for row in rows:
        x = F.embedding(row, embedding)
        pooled.append((x + F.scaled_dot_product_attention(x @ w, x, x)).mean(0))
    return F.normalize(torch.stack(pooled), dim=1)


def by_hand(rows, embedding, w):
    tokens = torch.stack([F.pad(row, (0, 5 - len(row)), value=0) for row in rows])
    real = (tokens > 0).to(w.dtype)
    x = embedding[tokens]
    penalty = (1.0 - real[:, None, :]) * torch.finfo(w.dtype).min
    scores = torch.bmm(x @ w, x.transpose(1, 2)) / 8**0.5 + penalty
    h = x + torch.bmm(scores.softmax(dim=2), x)
    pooled = (h * real.unsqueeze(2)).sum(1) / real.sum(1, keepdim=True)
    unit = pooled / pooled.pow(2).sum(1, keepdim=True).sqrt()
    return unit  # noqa: RET504 (a return is not mutated)
