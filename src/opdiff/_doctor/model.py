"""A few steps of training, with the kinds of ops that devices have kernels of their own for."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from opdiff._devices.targets import Target
from opdiff._run.models import Built, placed


class Model(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.stem, self.batch_norm = nn.Conv2d(3, 32, 3, stride=2), nn.BatchNorm2d(32)
        self.norm, self.qkv, self.head = nn.RMSNorm(32, 1e-5), nn.Linear(32, 96), nn.Linear(32, 8)
        self.gate, self.dropout = nn.Tanh(), nn.Dropout(dropout)

    def forward(self, images: Tensor) -> Tensor:
        x = self.batch_norm(self.stem(images)).flatten(2).transpose(1, 2)
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.gate(mixed.transpose(1, 2).flatten(2))
        scores: Tensor = self.head(self.dropout(F.gelu(x, approximate="tanh")))
        return scores


def build(target: Target, dropout: float = 0.0) -> Built:
    torch.manual_seed(0)
    return placed(Built(Model(dropout), (torch.randn(4, 3, 9, 9),), {}), target)


def train(built: Built, target: Target, steps: int = 2) -> Tensor:
    """Returns the last output."""
    assert isinstance(built.model, nn.Module)
    optimizer = torch.optim.SGD(built.model.parameters(), lr=0.1, momentum=0.9)
    with target.settings():
        for _ in range(steps):
            optimizer.zero_grad()
            with target.autocast():
                output: Tensor = built()
            output.float().square().mean().backward()
            optimizer.step()
    return output
