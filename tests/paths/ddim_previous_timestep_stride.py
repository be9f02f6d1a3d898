"""A DDIM step finds the previous timestep by a fixed stride, which is not the next entry of a
linspace schedule. From https://github.com/huggingface/diffusers/issues/12633."""

import sys

import torch
from torch import nn

TRAIN_STEPS, STEPS = 1000, 6


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.first = nn.Linear(8, 12), nn.Conv2d(2, 12, 3, padding=1)
        self.last = nn.Sequential(nn.GroupNorm(3, 12), nn.SiLU(), nn.Conv2d(12, 2, 3, padding=1))

    def forward(self, x, t):
        time = self.time(torch.sin(t * 0.3 ** torch.arange(8)))
        return x + 0.2 * self.last(self.first(x) + time[:, None, None])


class Scheduler:
    def __init__(self):
        self.alphas = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, TRAIN_STEPS) ** 2).cumprod(0)
        self.timesteps = torch.linspace(TRAIN_STEPS - 1, 0, STEPS).round().long().tolist()

    def previous(self, t):
        return [*self.timesteps, -1][self.timesteps.index(t) + 1]

    def step(self, noise, t, x):
        before = self.alphas[s] if (s := self.previous(t)) >= 0 else torch.tensor(1.0)  # culprit
        clean = (x - (1 - self.alphas[t]).sqrt() * noise) / self.alphas[t].sqrt()
        return before.sqrt() * clean + (1 - before).sqrt() * noise  # culprit


class StridedScheduler(Scheduler):
    def previous(self, t):
        return t - TRAIN_STEPS // STEPS  # culprit


def reference():
    torch.manual_seed(0)
    model, x, schedule = Denoiser().requires_grad_(False), torch.randn(2, 2, 6, 6), Scheduler()
    levels = torch.cat([schedule.alphas[schedule.timesteps], torch.ones(1)])
    signal, spread = levels.sqrt(), (1 - levels).sqrt()
    for i, t in enumerate(schedule.timesteps):
        noise = model(x, t)
        x = signal[i + 1] * ((x - spread[i] * noise) / signal[i]) + spread[i + 1] * noise
    return x


def sample(scheduler):
    torch.manual_seed(0)
    model, x = Denoiser().requires_grad_(False), torch.randn(2, 2, 6, 6)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t), t, x)
    return x


def fixed():
    return sample(Scheduler())


def candidate():
    return sample(StridedScheduler())


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
