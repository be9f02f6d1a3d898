"""Reinforcement learning: the trainer's log-probabilities leave out the sampler's temperature."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(initializer_range=0.1, eos_token_id=None, **sizes, **heads)
    return LlamaForCausalLM(config).eval().requires_grad_(False), torch.randint(256, (2, 12))


def sample():
    model, ids = llama()
    options = {
        "max_new_tokens": 6,
        "do_sample": True,
        "temperature": 0.9,
        "top_k": 0,
        "pad_token_id": 0,
    }
    out = model.generate(ids[:1, :6], output_scores=True, return_dict_in_generate=True, **options)
    return model, out


def train(temperature):
    model, out = sample()
    logits = model(out.sequences, use_cache=False).logits[:, 5:-1]
    scores = (logits / temperature).log_softmax(-1)  # culprit
    return scores.gather(-1, out.sequences[:, 6:, None])


def reference():
    _, out = sample()
    return torch.stack(out.scores, 1).log_softmax(-1).gather(-1, out.sequences[:, 6:, None])


def fixed():
    return train(0.9)


def candidate():
    return train(1.0)
