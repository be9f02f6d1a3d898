"""The model whose msProbe dumps are the fixtures. `make_dumps.py` runs it."""

import contextlib

import torch
import torch.nn.functional as F
from faults import planted, scaled, swapped_rows
from torch import nn


class Block(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=eps)
        self.qkv = nn.Linear(width, 3 * width)
        self.up = nn.Linear(width, 2 * width)
        self.act = nn.Tanh()
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        weights = F.softmax(q @ k.transpose(1, 2) * 0.25, dim=-1)
        x = x + torch.matmul(weights, v)
        hidden = self.act(self.up(x))
        out = self.down(F.gelu(hidden))
        out += x
        return out


class Tagger(nn.Module):
    def __init__(self, width, depth, eps):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width, eps) for _ in range(depth))
        self.head = nn.Linear(width, 5)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def last_bits(out):
    """Rounding noise: about half of the elements move to a neighbouring float."""
    generator = torch.Generator().manual_seed(out.numel())
    towards = out + torch.randint(-1, 2, out.shape, generator=generator) * out.abs()
    out.copy_(torch.nextafter(out, towards))


def kernels(changes):
    stack = contextlib.ExitStack()
    faults = {
        "noise": [(name, last_bits) for name in ("addmm", "mm", "bmm", "_softmax")],
        "tanh": [("tanh", scaled(0.01))],
        "gelu_backward": [("gelu_backward", scaled(0.01))],
        "swap": [("gelu", swapped_rows())],
    }
    for name, spoil in (fault for change in changes for fault in faults.get(change, ())):
        stack.enter_context(planted(name, spoil))
    return stack


def train(debugger, changes, width=8, depth=1, steps=2):
    torch.manual_seed(0)
    model = Tagger(width, depth, eps=1e-2 if "eps" in changes else 1e-5)
    if "weight" in changes:
        model.blocks[0].up.weight.data[3] += 0.5
    if "bf16" in changes:
        model.bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = torch.randint(11, (steps, 2, 6))
    with kernels(changes):
        for tokens, tags in zip(batches, batches % 5, strict=True):
            debugger.start(model=model)
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tags.flatten())
            loss.backward()
            debugger.stop()
            optimizer.step()
            optimizer.zero_grad()
            debugger.step()
