"""With several images per prompt, token embeddings are repeated prompt by prompt but pooled ones
are tiled, so images mix two prompts. From https://github.com/huggingface/diffusers/pull/12306."""

import sys

import torch
from torch import nn

PROMPTS, IMAGES = 2, 3


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch, self.out, self.norm = nn.Linear(4, 16), nn.Linear(16, 4), nn.LayerNorm(16)
        self.time, self.text = nn.Linear(1, 16), nn.Linear(12, 16)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(16, 32))
        self.attention = nn.MultiheadAttention(16, 2, kdim=12, vdim=12, batch_first=True)

    def forward(self, latents, sigma, tokens, pooled):
        condition = self.time(sigma.view(1, 1)) + self.text(pooled)  # culprit
        shift, scale = self.modulation(condition)[:, None].chunk(2, -1)
        h = self.norm(self.patch(latents)) * (1 + scale) + shift
        return self.out(h + self.attention(h, tokens, tokens, need_weights=False)[0])


def setup():
    torch.manual_seed(0)
    tokens = nn.Embedding(30, 12).requires_grad_(False)(torch.randint(30, (PROMPTS, 5)))
    return Denoiser(), torch.randn(PROMPTS * IMAGES, 9, 4), tokens, tokens[:, -1].tanh()


@torch.no_grad()
def sample(model, latents, tokens, pooled):
    sigmas = torch.linspace(1, 0, 4)
    for i in range(3):
        latents = latents + (sigmas[i + 1] - sigmas[i]) * model(latents, sigmas[i], tokens, pooled)
    return latents


def reference():
    model, noise, tokens, pooled = setup()
    images = []
    for i, latents in enumerate(noise.split(IMAGES)):
        prompt = tokens[i].expand(IMAGES, -1, -1), pooled[i].expand(IMAGES, -1)
        images.append(sample(model, latents, *prompt))
    return torch.cat(images)


def fixed():
    model, noise, tokens, pooled = setup()
    tokens = tokens.repeat(1, IMAGES, 1).view(PROMPTS * IMAGES, 5, -1)
    pooled = pooled.repeat(1, IMAGES).view(PROMPTS * IMAGES, -1)
    return sample(model, noise, tokens, pooled)


def candidate():
    model, noise, tokens, pooled = setup()
    tokens = tokens.repeat(1, IMAGES, 1).view(PROMPTS * IMAGES, 5, -1)
    pooled = pooled.repeat(1, IMAGES, 1).view(PROMPTS * IMAGES, -1)  # culprit
    return sample(model, noise, tokens, pooled)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
