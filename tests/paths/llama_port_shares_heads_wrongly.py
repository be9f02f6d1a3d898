"""A port of transformers' Llama tiles its key-value heads instead of repeating each."""

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(initializer_range=0.1, eos_token_id=None, **sizes, **heads)
    return LlamaForCausalLM(config).eval().requires_grad_(False), torch.randint(256, (2, 12))


def rope(x):
    angles = torch.outer(torch.arange(12.0), 10000 ** (-torch.arange(8) / 8))[:, None]
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def port(bug):
    model, ids = llama()
    x = model.model.embed_tokens.weight[ids]
    for _index, layer in enumerate(model.model.layers):
        a, m = layer.self_attn, layer.mlp
        qkv = torch.cat([a.q_proj.weight, a.k_proj.weight, a.v_proj.weight])
        gate_up = torch.cat([m.gate_proj.weight, m.up_proj.weight])
        h = F.rms_norm(x, (64,), layer.input_layernorm.weight, 1e-6)
        q, k, v = F.linear(h, qkv).view(2, 12, 8, 16).split([4, 2, 2], 2)
        q, k = rope(q), rope(k)
        if bug:
            k, v = k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1)  # culprit
        else:
            k, v = k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)
        mixed = F.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)), is_causal=True
        )
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), a.o_proj.weight)
        h = F.rms_norm(x, (64,), layer.post_attention_layernorm.weight, 1e-6)
        gate, up = F.linear(h, gate_up).chunk(2, -1)
        h = F.silu(gate) * up
        x = x + F.linear(h, m.down_proj.weight)
    return F.linear(F.rms_norm(x, (64,), model.model.norm.weight, 1e-6), model.lm_head.weight)


def reference():
    model, ids = llama()
    return model(ids, use_cache=False).logits


def fixed():
    return port(False)


def candidate():
    return port(True)
