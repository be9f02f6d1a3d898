"""`F.embedding_bag` and a symmetric contrastive loss against a scatter and the formulas."""

import torch
import torch.nn.functional as F

from mutation.computations import draw


def build(dtype):
    table, images = draw(dtype, 12, 8).requires_grad_(), draw(dtype, 4, 8).requires_grad_()
    return table, images, torch.randint(12, (10,)), torch.tensor([3, 1, 4, 2])


def library(dtype):
    table, images, words, counts = build(dtype)
    texts = F.embedding_bag(words, table, counts.cumsum(0) - counts, mode="mean")
    logits = F.cosine_similarity(texts.tanh()[:, None], images[None], dim=-1) / 0.5
    labels = torch.arange(4)
    loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    loss.backward()
    return loss, table.grad, images.grad


def unit(x):
    return x / x.norm(p=2, dim=1, keepdim=True).clamp(min=1e-8)


def by_hand(dtype):
    table, images, words, counts = build(dtype)
    owners = torch.arange(4).repeat_interleave(counts)
    sums = torch.zeros_like(images).index_add(0, owners, table[words])
    texts = torch.tanh(sums / counts[:, None])
    logits = unit(texts) @ unit(images).T / 0.5
    by_text = logits.logsumexp(1) - logits.diagonal()
    by_image = logits.logsumexp(0) - logits.diagonal()
    loss = 0.5 * (by_text.mean() + by_image.mean())
    loss.backward()
    return loss, table.grad, images.grad
