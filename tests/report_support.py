"""Shared by the tests of the page and the CSV."""

import csv
import runpy
from pathlib import Path

import torch
from faults import planted
from support import trace_of
from torch import nn

import opdiff

MARKUP = "</script><img src=x onerror=\"document.title='run'\">"
HOSTILE = f"""\
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        # before: <!-- <script> {{{{ 7 * 7 }}}} $x$ é 模型 \u202e
        y = x.tanh()  # {MARKUP}
        return y  # after: </style></iframe>

net = nn.Sequential()
for name in ("=1+1", "<b>gras é", "模型\u200c\u202e\\x1b\\ud800", "a;@b"):
    net.add_module(name, Gate())
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(8, 8), nn.GELU()

    def forward(self, x):
        hidden = self.up(x)
        # The lines around the culprit are shown too.
        return self.act(hidden) + x


def train(dtype=torch.float32, fault=None, path=None, **options):
    """Two steps of three blocks."""
    torch.manual_seed(0)
    net, x = nn.Sequential(Block(), Block(), Block()).to(dtype), torch.randn(2, 6, 8).to(dtype)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)

    def steps():
        for _ in range(2):
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    if path is None:
        return trace_of(steps, fault=fault)
    with fault or torch.enable_grad(), opdiff.record(path, **options):
        steps()
    return path


def wrong_gelu():
    """In block 1 of step 1, and only in elements [1, 4:, 5]."""
    return planted("gelu", lambda out: out[1, 4:, 5].add_(0.25), call=4)


def hostile_report():
    path = Path("<i>mödel&.py")
    path.write_text(HOSTILE, encoding="utf-8")
    net, x = runpy.run_path(str(path))["net"], torch.randn(4, 4)
    fault = planted("tanh", lambda out: out.mul_(1.01))
    report = opdiff.compare(trace_of(net, x), trace_of(net, x, fault=fault))
    path.unlink()
    return report


def csv_rows(report):
    report.write_csv("ops.csv")
    with Path("ops.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
