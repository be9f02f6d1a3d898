"""Merging a LoRA adapter scales its weight update but adds its bias unscaled, so the merged model
differs whenever alpha is not the rank. From huggingface/peft#2489."""

import torch
from torch import nn


class LoraLinear(nn.Module):
    def __init__(self, inputs, outputs, rank=4, alpha=16):
        super().__init__()
        self.base_layer = nn.Linear(inputs, outputs)
        self.lora_A, self.lora_B = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs)
        self.scaling = alpha / rank

    def forward(self, x):
        result = self.base_layer(x)
        update = self.lora_B(self.lora_A(x))
        return result + update * self.scaling  # culprit


def merge_weight(layer):
    layer.base_layer.weight += layer.scaling * (layer.lora_B.weight @ layer.lora_A.weight)


def setup():
    torch.manual_seed(0)
    model = nn.Sequential(
        LoraLinear(24, 48), nn.GELU(), LoraLinear(48, 24), nn.LayerNorm(24), nn.Linear(24, 10)
    )
    return model, torch.randn(6, 24)


@torch.no_grad()
def reference():
    model, x = setup()
    return model(x)


@torch.no_grad()
def fixed():
    model, x = setup()
    for index, layer in enumerate(list(model)):
        if isinstance(layer, LoraLinear):
            merge_weight(layer)
            layer.base_layer.bias += layer.scaling * layer.lora_B.bias
            model[index] = layer.base_layer
    return model(x)


@torch.no_grad()
def candidate():
    model, x = setup()
    for index, layer in enumerate(list(model)):
        if isinstance(layer, LoraLinear):
            merge_weight(layer)
            layer.base_layer.bias += layer.lora_B.bias  # culprit
            model[index] = layer.base_layer
    return model(x)
