"""A cross-entropy split over the vocabulary smooths its labels with the mean log-probability of a
rank's own shard; rank 0's loss is shown. From https://github.com/NVIDIA/Megatron-LM/issues/737."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, RANKS, SMOOTHING = 48, 2, 0.1


def setup():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Embedding(VOCABULARY, 20), nn.Linear(20, 20), nn.GELU())
    ids = torch.randint(VOCABULARY, (15,))
    return F.layer_norm(body(ids[:-1]), (20,)), 0.5 * torch.randn(VOCABULARY, 20), ids[1:]


def all_reduce(parts):
    return torch.stack(parts).sum(0)


def parallel_loss(hidden, weight, labels, average):
    logits = [F.linear(hidden, shard) for shard in weight.chunk(RANKS)]
    peak = torch.stack([part.amax(-1) for part in logits]).amax(0)
    logits = [part - peak[:, None] for part in logits]
    log_total = all_reduce([part.exp().sum(-1) for part in logits]).log()
    picked, width = [], VOCABULARY // RANKS
    for rank, part in enumerate(logits):
        local = labels - rank * width
        elsewhere = (local < 0) | (local >= width)
        value = part.gather(1, local.masked_fill(elsewhere, 0)[:, None])[:, 0]
        picked.append(value.masked_fill(elsewhere, 0))
    loss = log_total - all_reduce(picked)
    mean_log_prob = average([part - log_total[:, None] for part in logits], rank=0)
    return (1 - SMOOTHING) * loss - SMOOTHING * mean_log_prob  # culprit


def across_ranks(log_probs, rank):
    return all_reduce([part.sum(-1) for part in log_probs]) / VOCABULARY


def on_rank(log_probs, rank):
    return log_probs[rank].mean(-1)  # culprit


@torch.no_grad()
def reference():
    hidden, weight, labels = setup()
    return F.cross_entropy(hidden @ weight.T, labels, reduction="none", label_smoothing=SMOOTHING)


@torch.no_grad()
def fixed():
    return parallel_loss(*setup(), across_ranks)


@torch.no_grad()
def candidate():
    return parallel_loss(*setup(), on_rank)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
