"""A one-layer GPT-2 from transformers against a port, with the tied embedding's gradient."""

import math

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

from mutation.computations import redrawn


def prepare(dtype):
    sizes = {"vocab_size": 24, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, n_inner=16, bos_token_id=0, eos_token_id=0)
    model = redrawn(GPT2LMHeadModel(config), dtype).eval().requires_grad_(False)
    model.transformer.wte.requires_grad_()
    return model, torch.randint(24, (2, 6))


def library(model, tokens):
    logits = model(tokens, use_cache=False).logits
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    return loss, model.transformer.wte.weight.grad


def port(model, tokens):
    body = model.transformer
    return body.wte.weight, body.wpe.weight, body.h[0], body.ln_f, tokens


def dense(x, layer):
    return x @ layer.weight + layer.bias


def norm(x, layer):
    return F.layer_norm(x, (16,), layer.weight, layer.bias, eps=1e-5)


def gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3)))


def attend(x, layer):
    q, k, v = dense(x, layer.c_attn).split(16, dim=2)
    future = torch.arange(6)[:, None] < torch.arange(6)
    heads = []
    for start in range(0, 16, 8):
        scores = q[..., start : start + 8] @ k[..., start : start + 8].mT / 8**0.5
        heads.append(scores.masked_fill(future, -math.inf).softmax(2) @ v[..., start : start + 8])
    return dense(torch.cat(heads, dim=2), layer.c_proj)


def by_hand(embedding, positions, block, last_norm, tokens):
    x = embedding[tokens] + positions[:6]
    h = x + attend(norm(x, block.ln_1), block.attn)
    out = h + dense(gelu(dense(norm(h, block.ln_2), block.mlp.c_fc)), block.mlp.c_proj)
    logits = norm(out, last_norm) @ embedding.T
    picked = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])
    loss = -picked.mean()
    loss.backward()
    return loss, embedding.grad
