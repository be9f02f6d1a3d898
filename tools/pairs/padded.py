"""distilgpt2: eight rows one at a time, against one batch that is padded on the left."""

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

BUGS = "positions", "mask", "slice"


def prepare():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return model, [torch.randint(1000, 5000, (length,)) for length in range(10, 33, 3)]


def reference(model, rows):
    return [model(row[None]).logits[0] for row in rows]


def candidate(model, rows, bug=None):
    width = max(map(len, rows))
    tokens = torch.stack([F.pad(row, (width - len(row), 0)) for row in rows])
    mask = (tokens > 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    if bug == "positions":
        positions = torch.arange(width).expand_as(tokens)  # bug: positions
    if bug == "mask":
        mask = mask | mask.roll(-1, 1)  # bug: mask
    logits = model(tokens, attention_mask=mask, position_ids=positions).logits
    if bug == "slice":
        return [own[: len(row)] for own, row in zip(logits, rows, strict=True)]  # bug: slice
    return [own[-len(row) :] for own, row in zip(logits, rows, strict=True)]
