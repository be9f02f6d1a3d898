"""Decoding with transformers' cache, each new token one position too late."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(initializer_range=0.1, eos_token_id=None, **sizes, **heads)
    return LlamaForCausalLM(config).eval().requires_grad_(False), torch.randint(256, (2, 12))


def decode(bug):
    model, ids = llama()
    first = model(ids[:, :1], use_cache=True)
    logits, cache = [first.logits], first.past_key_values
    for t in range(1, 12):
        positions = torch.tensor([[t + bug]])  # culprit
        out = model(ids[:, t : t + 1], position_ids=positions, past_key_values=cache)  # culprit
        logits.append(out.logits)
    return torch.cat(logits, 1)


def reference():
    model, ids = llama()
    return model(ids, use_cache=False).logits


def fixed():
    return decode(False)


def candidate():
    return decode(True)
