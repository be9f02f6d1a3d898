"""Reinforcement learning: a bfloat16 sampler, and a float32 trainer that scores its tokens."""

import torch
from torch import nn


def policy():
    torch.manual_seed(0)
    layers = nn.Embedding(100, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 100)
    return nn.Sequential(*layers).bfloat16().requires_grad_(False)


def sample():
    model, tokens, logprobs = policy(), [torch.tensor([1])], []
    for _ in range(16):
        scores = (model(tokens[-1]).float() / 0.8).log_softmax(-1)
        tokens.append(scores.exp().multinomial(1)[0])
        logprobs.append(scores[0, tokens[-1]])
    return torch.cat(tokens), torch.cat(logprobs)


def sampler():
    return sample()[1]


def trainer(temperature=0.8):
    tokens, _ = sample()
    logits = policy().float()(tokens[:-1])
    scores = (logits / temperature).log_softmax(-1)
    return scores.gather(1, tokens[1:, None])[:, 0]
