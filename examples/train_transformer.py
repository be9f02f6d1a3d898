"""Three steps of training a small transformer, on the CPU or an NPU."""

import argparse
import importlib

import torch
from torch import nn
from torch.nn import functional as F

WORDS, WIDTH, HEADS, LENGTH = 96, 32, 4, 12


class Block(nn.Module):
    def __init__(self, gelu, dropout):
        super().__init__()
        self.gelu, self.dropout = gelu, dropout
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(self.mlp_norm(x)), approximate=self.gelu)
        return x + F.dropout(self.down(hidden), self.dropout)


class Model(nn.Module):
    def __init__(self, gelu, dropout):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(gelu, dropout), Block(gelu, dropout))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--npu", metavar="MODULE", help="what registers it, such as torch_npu")
    parser.add_argument("--gelu", choices=("none", "tanh"), default="none")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--hf32", action="store_true")
    options = parser.parse_args()
    device = "npu" if options.npu else "cpu"
    if options.npu:
        importlib.import_module(options.npu)
    if options.hf32:
        torch.npu.matmul.allow_hf32 = True

    torch.manual_seed(0)
    model = Model(options.gelu, options.dropout).to(device)
    batches = torch.randint(WORDS, (3, 4, LENGTH + 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=device == "npu")
    for batch in batches:
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
