"""A trainer replays a sampler's steps but casts the noise level to bfloat16 before scaling it to a
timestep, so the sinusoidal embedding gets another time. From Tencent-Hunyuan/UniRL#438."""

import torch
from torch import nn


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 64))
        self.patch, self.norm, self.out = nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 8)

    def forward(self, latents, timestep):
        phase = timestep.float()[:, None] * torch.exp(torch.arange(16) * (-9.21 / 16))
        waves = torch.cat([phase.cos(), phase.sin()], -1)
        shift, scale = self.time(waves.to(latents.dtype))[:, None].chunk(2, -1)
        return self.out(self.norm(self.patch(latents)) * (1 + scale) + shift)


def setup():
    torch.manual_seed(0)
    steps = torch.linspace(1, 0.25, 6)
    sigmas = 5 * steps / (1 + 4 * steps)
    return Denoiser().bfloat16().requires_grad_(False), torch.randn(6, 2, 10, 8).bfloat16(), sigmas


def reference():
    model, trajectory, sigmas = setup()
    timesteps = sigmas * 1000
    return torch.stack(
        [model(latents, t.expand(2)) for latents, t in zip(trajectory, timesteps, strict=True)]
    )


def replay(predict):
    model, trajectory, sigmas = setup()
    predictions = []
    for i in range(len(sigmas)):
        predictions.append(predict(model, trajectory[i], sigmas[i].repeat(2)))
    return torch.stack(predictions)


def predict_in_float32(model, latents, sigma):
    timestep = sigma.float() * 1000
    return model(latents, timestep)


def predict_in_model_dtype(model, latents, sigma):
    timestep = sigma.to(latents.dtype) * 1000  # culprit
    return model(latents, timestep)


def fixed():
    return replay(predict_in_float32)


def candidate():
    return replay(predict_in_model_dtype)
