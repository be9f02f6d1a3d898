"""`nn.MultiheadAttention` with padded keys against matrix products, forward and backward."""

import math

import torch
from torch import nn

from mutation.computations import draw, redrawn


def prepare(dtype):
    attention = redrawn(nn.MultiheadAttention(16, 4, batch_first=True), dtype)
    x, memory, cotangent = (draw(dtype, 2, 6, 16) for _ in range(3))
    return attention, x, memory, torch.tensor([5, 3]), cotangent


def library(attention, x, memory, lengths, cotangent):
    padding = torch.arange(6) >= lengths[:, None]
    y, _ = attention(x, memory, memory, key_padding_mask=padding, need_weights=False)
    y.backward(cotangent)
    return y, [p.grad for p in attention.parameters()]


def port(attention, *data):
    return list(attention.parameters()), *data


def split_heads(x):
    return x.reshape(2, 6, 4, 4).transpose(1, 2)


def by_hand(weights, x, memory, lengths, cotangent):
    w_in, b_in, w_out, b_out = weights
    w_q, w_k, w_v = w_in.chunk(3)
    b_q, b_k, b_v = b_in.chunk(3)
    q = split_heads(x @ w_q.T + b_q)
    k = split_heads(memory @ w_k.T + b_k)
    v = split_heads(memory @ w_v.T + b_v)
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    real = torch.arange(6) < lengths[:, None]
    scores = scores.masked_fill(~real[:, None, None, :], -math.inf)
    mixed = scores.softmax(dim=-1) @ v
    y = mixed.transpose(1, 2).reshape(2, 6, 16) @ w_out.T + b_out
    y.backward(cotangent)
    return y, [w.grad for w in weights]
