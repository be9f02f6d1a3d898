"""distilgpt2: 32 tokens in one forward pass, against one at a time with a cache."""

import torch
from transformers import AutoModelForCausalLM

BUGS = "position", "temperature", "token"


def prepare():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return model, torch.randint(1000, 5000, (1, 32))


def reference(model, tokens):
    return (model(tokens).logits / 0.7).log_softmax(-1)


def candidate(model, tokens, bug=None):
    cache, steps = None, []
    for at in range(tokens.shape[1]):
        position = torch.tensor([[at]])
        token = tokens[:, at : at + 1]
        if bug == "position" and at >= 8:
            position = torch.tensor([[at + 1]])  # bug: position
        if bug == "token" and at == 20:
            token = tokens[:, at - 1 : at]  # bug: token
        output = model(token, position_ids=position, past_key_values=cache, use_cache=True)
        cache, logits = output.past_key_values, output.logits / 0.7
        if bug == "temperature":
            logits = logits / 0.7  # bug: temperature
        steps.append(logits.log_softmax(-1))
    return torch.cat(steps, 1)
