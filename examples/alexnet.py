"""AlexNet, with the layout and module names that torchvision gives it.

opdiff profile memory examples/alexnet.py:build
"""

import torch
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, size: int, **options: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, **options), nn.ReLU(inplace=True)]


def dense(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Dropout(0.5), nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]


class AlexNet(nn.Module):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *convolution(3, 64, 11, stride=4, padding=2),
            nn.MaxPool2d(3, stride=2),
            *convolution(64, 192, 5, padding=2),
            nn.MaxPool2d(3, stride=2),
            *convolution(192, 384, 3, padding=1),
            *convolution(384, 256, 3, padding=1),
            *convolution(256, 256, 3, padding=1),
            nn.MaxPool2d(3, stride=2),
        )
        self.avgpool = nn.AdaptiveAvgPool2d(6)
        self.classifier = nn.Sequential(
            *dense(256 * 6 * 6, 4096), *dense(4096, 4096), nn.Linear(4096, classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(images)).flatten(1))


def build(batch: int = 64) -> tuple[nn.Module, tuple[Tensor]]:
    return AlexNet(), (torch.randn(batch, 3, 224, 224),)
