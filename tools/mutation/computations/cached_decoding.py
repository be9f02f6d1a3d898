"""One full forward pass against decoding a token at a time into a preallocated cache."""

import torch
import torch.nn.functional as F

from mutation.computations import draw


def prepare(dtype):
    projections = [draw(dtype, 8, 8, scale=0.35) for _ in range(3)]
    tables = draw(dtype, 12, 8, scale=0.7), draw(dtype, 8, 8, scale=0.7)
    return torch.randint(12, (2, 5)), *tables, *projections


@torch.inference_mode()
def library(tokens, embedding, positions, w_q, w_k, w_v):
    x = F.embedding(tokens, embedding) + positions[:5]
    h = x + F.scaled_dot_product_attention(x @ w_q, x @ w_k, x @ w_v, is_causal=True)
    return F.linear(h, embedding)


@torch.inference_mode()
def by_hand(tokens, embedding, positions, w_q, w_k, w_v):
    keys = embedding.new_zeros(2, 8, 8)
    values = embedding.new_zeros(2, 8, 8)
    steps = []
    for t in range(5):
        x = embedding[tokens[:, t]] + positions[t]
        keys[:, t] = x @ w_k
        values[:, t] = x @ w_v
        q = (x @ w_q).unsqueeze(1)
        scores = q @ keys[:, : t + 1].transpose(1, 2) * 8**-0.5
        h = x + (scores.softmax(-1) @ values[:, : t + 1]).squeeze(1)
        steps.append(h @ embedding.T)
    logits = torch.stack(steps, dim=1)
    return logits  # noqa: RET504 (a return is not mutated)
