"""A small language model that is fine in float32, and quietly wrong in float16.

Trained transformers develop a few very large activations. Here they
appear in the third block, and the hand-written RMS norms after it square them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HEADS, VOCABULARY = 64, 4, 256


class RMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        squares = x.pow(2)
        return x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-5) * self.gain


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RMSNorm(), RMSNorm()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return torch.add(x, self.down(F.gelu(self.up(self.mlp_norm(x)))))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        blocks = [Block() for _ in range(4)]
        with torch.no_grad():
            blocks[2].down.weight[7] *= 900
        self.blocks = nn.Sequential(*blocks)
        self.norm, self.head = RMSNorm(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.norm(self.blocks(self.embed(tokens))))
        return logits


def build() -> tuple[nn.Module, tuple[Tensor]]:
    return LanguageModel().eval(), (torch.randint(VOCABULARY, (2, 32)),)
