"""The model whose msProbe dumps are the fixtures. `make_dumps.py` runs it."""

import contextlib

import numpy as np
import torch
import torch.nn.functional as F
from faults import planted
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore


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


# These go through numpy, since msProbe would dump any torch call that they made.
def last_bits(out):
    """Rounding noise: two thirds of the elements move to a neighbouring float."""
    x = out.detach().numpy()
    signs = np.random.default_rng(x.size).integers(-1, 2, x.shape).astype(x.dtype)
    x[...] = np.nextafter(x, x + signs * abs(x))


def one_percent(out):
    out.detach().numpy()[...] *= 1.01


def swapped_rows(out):
    x = out.detach().numpy()
    x[:, [0, -1]] = x[:, [-1, 0]]


def kernels(changes):
    stack = contextlib.ExitStack()
    faults = {
        "noise": [(name, last_bits) for name in ("addmm", "mm", "bmm", "_softmax")],
        "tanh": [("tanh", one_percent)],
        "gelu_backward": [("gelu_backward", one_percent)],
        "swap": [("gelu", swapped_rows)],
    }
    for name, spoil in (fault for change in changes for fault in faults.get(change, ())):
        stack.enter_context(planted(name, spoil))
    return stack


def train(debugger, changes, *, steps=2, rank=None, recording=None):
    """With a `rank`, it takes that rank's half of each batch."""
    torch.manual_seed(0)
    model = Tagger(width=8, depth=1, eps=1e-2 if "eps" in changes else 1e-5)
    if "weight" in changes:
        model.blocks[0].up.weight.data[3] += 0.5
    if "softsign" in changes:
        model.blocks[0].act = nn.Softsign()
    if "bf16" in changes:
        model.bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.15 if "rate" in changes else 0.1)
    batches = torch.randint(11, (steps, 2, 6))[: steps - ("short" in changes)]
    if rank is not None:
        model, batches = nn.parallel.DistributedDataParallel(model), batches[:, rank, None].clone()
    reduction = "sum" if "sum" in changes else "mean"
    with kernels(changes), recording or contextlib.nullcontext():
        for tokens, tags in zip(batches, batches % 5, strict=True):
            debugger.start(model=model)
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tags.flatten(), reduction=reduction)
            loss.backward()
            debugger.stop()
            optimizer.step()
            optimizer.zero_grad()
            debugger.step()


def on_ranks(debugger, changes, rank):
    """torch's fake process group gives a process a rank, with no peer to talk to."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    train(debugger, ["tanh"] * rank, steps=1)


def many_calls(debugger, changes):
    """Ways to call torch that differ from the aten ops' own signatures."""
    torch.manual_seed("seed" in changes)
    data = torch.Generator().manual_seed(0)
    x = torch.randn(2, 4, 6, generator=data).requires_grad_()
    weight, mask = torch.randn(4, 4, 3, generator=data), x > 0
    mean, variance = torch.zeros(4), torch.ones(4)
    debugger.start()
    outputs = [
        F.conv1d(x, weight, None, 1, 1),
        F.batch_norm(x, mean, variance, training=True),
        F.batch_norm(x, mean, variance),
        F.group_norm(x, 2),
        F.max_pool1d(x, 2),
        F.pad(x, (1, 2), value=3.0),
        F.mse_loss(x, x.flip(0), reduction="sum"),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.relu(x) + F.silu(x) + F.log_softmax(x, 1) + x.sigmoid(),
        x.where(mask, 1 - x) + torch.where(mask, x, 2 / x),
        x.sum(1) ** 2,
        x.mean(dim=(0, 2), keepdim=True),
        x.max(-1).values,
        x.masked_fill(mask, -2.0).clamp(min=-1),
        torch.cat([x, x], dim=1).permute(2, 0, 1)[1:, ..., 0],
        torch.add(x, x, alpha=3).div_(2, rounding_mode="floor"),
        x.to(torch.bfloat16).float(),
        torch.empty(3).fill_(1.0),
        F.dropout(x, 0.5),
    ]
    sum(output.sum() for output in outputs).backward()
    debugger.stop()
