"""A batched log-mel front end takes its dynamic-range floor from the loudest recording, so a quiet
one gets other features than it does alone. From https://github.com/openai/whisper/pull/2862."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def log_mel(audio):
    spectrum = torch.stft(audio, 64, 32, window=torch.hann_window(64), return_complex=True)
    edges = 4 * (9 ** torch.linspace(0, 1, 14) - 1)[:, None]
    rising = (torch.arange(33) - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - torch.arange(33)) / (edges[2:] - edges[1:-1])
    filters = torch.minimum(rising, falling).clamp(min=0)
    return (filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()


def compress(features):
    floor = features.max() - 8.0  # culprit
    features = torch.maximum(features, floor)  # culprit
    return (features + 4.0) / 4.0


def compress_each(features):
    floor = features.amax((-2, -1), keepdim=True) - 8.0
    return (torch.maximum(features, floor) + 4.0) / 4.0


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(12, 16, 3, padding=1), nn.Conv1d(16, 16, 3, 2, 1)
        self.norm = nn.LayerNorm(16)

    @torch.no_grad()
    def forward(self, features):
        return self.norm(F.gelu(self.second(F.gelu(self.first(features)))).mT)


def setup():
    torch.manual_seed(0)
    time = torch.arange(640)
    audio = torch.sin(time * torch.tensor([[0.4], [0.9], [1.5]])) + 0.02 * torch.randn(3, 640)
    return Stem(), audio * (time < 512) * torch.tensor([[0.9], [0.2], [0.01]])


def reference():
    stem, audio = setup()
    return torch.stack([stem(compress(log_mel(recording))) for recording in audio])


def fixed():
    stem, audio = setup()
    return stem(compress_each(log_mel(audio)))


def candidate():
    stem, audio = setup()
    return stem(compress(log_mel(audio)))


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
