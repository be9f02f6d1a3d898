"""A one-layer Llama from transformers against a port to plain functions, forward only."""

import math

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from mutation.computations import redrawn


def prepare(dtype):
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
    )
    model = redrawn(LlamaForCausalLM(config), dtype).eval().requires_grad_(False)
    return model, torch.randint(32, (2, 6))


def library(model, tokens):
    return model(tokens, use_cache=False).logits


def port(model, tokens):
    return {name.split(".")[-2]: p for name, p in model.named_parameters()}, tokens


def rms_norm(x, gain):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


def rotate(x):
    frequencies = 1.0 / 10000.0 ** (torch.arange(0, 8, 2) / 8)
    angles = torch.outer(torch.arange(x.shape[2]), frequencies)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    low, high = x[..., :4], x[..., 4:]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def project(x, w):
    return F.linear(x, w).unflatten(-1, (-1, 8)).transpose(1, 2)


def attend(x, w):
    q = rotate(project(x, w["q_proj"]))
    k = rotate(project(x, w["k_proj"])).repeat_interleave(2, dim=1)
    v = project(x, w["v_proj"]).repeat_interleave(2, dim=1)
    mask = torch.full((6, 6), -math.inf, dtype=x.dtype).triu(1)
    probabilities = F.softmax(q @ k.transpose(2, 3) / math.sqrt(8) + mask, dim=-1)
    return F.linear((probabilities @ v).transpose(1, 2).flatten(2), w["o_proj"])


def by_hand(w, tokens):
    x = w["embed_tokens"][tokens]
    h = x + attend(rms_norm(x, w["input_layernorm"]), w)
    normed = rms_norm(h, w["post_attention_layernorm"])
    gated = F.silu(F.linear(normed, w["gate_proj"])) * F.linear(normed, w["up_proj"])
    out = h + F.linear(gated, w["down_proj"])
    logits = F.linear(rms_norm(out, w["norm"]), w["lm_head"])
    return logits  # noqa: RET504 (a return is not mutated)
