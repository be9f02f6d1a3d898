"""Fused causal grouped-query attention against einsum. The key bias's gradient is exactly zero."""

import torch
import torch.nn.functional as F

from mutation.computations import draw, weight


def build(dtype):
    weights = weight(dtype, 16, 16), weight(dtype, 8, 16), weight(dtype, 8, 16), weight(dtype, 8)
    return draw(dtype, 2, 6, 16), weights, draw(dtype, 2, 4, 6, 4)


def library(dtype):
    x, weights, target = build(dtype)
    w_q, w_k, w_v, b_k = weights
    projected = F.linear(x, w_q), F.linear(x, w_k, b_k), F.linear(x, w_v)
    q, k, v = (t.unflatten(-1, (-1, 4)).transpose(1, 2) for t in projected)
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return y, torch.autograd.grad(F.mse_loss(y, target), weights)


def by_hand(dtype):
    x, weights, target = build(dtype)
    w_q, w_k, w_v, b_k = weights
    q = F.linear(x, w_q).view(2, 6, 4, 4) * 4**-0.5
    k = F.linear(x, w_k, b_k).view(2, 6, 2, 4).repeat_interleave(2, dim=2)
    v = F.linear(x, w_v).view(2, 6, 2, 4).repeat_interleave(2, dim=2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
    visible = torch.ones(6, 6, dtype=torch.bool).tril(0)
    scores = torch.where(visible, scores, -1e4)
    odds = (scores - scores.amax(-1, keepdim=True)).exp()
    y = torch.einsum("bhqk,bkhd->bhqd", odds / odds.sum(-1, keepdim=True), v)
    grads = torch.autograd.grad((y - target).square().mean(), weights)
    return y, grads
