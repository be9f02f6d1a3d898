"""The program in format-2.h5. Run from this folder, it writes that file if there is none.

The file stands for every golden that users hold in this format, so it is never written again.
"""

from pathlib import Path

import torch
from torch import nn

import opdiff

x = (torch.arange(2048.0).view(32, 64) * 37 % 101 - 50) / 64
model = nn.Sequential(nn.Linear(64, 32), nn.Tanh())
model.load_state_dict({"0.weight": x.flip(1) / 8, "0.bias": x[0, :32].clone()})
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
dtypes = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64, torch.int8, torch.bool

with opdiff.golden("format-2.h5", update=not Path("format-2.h5").exists()) as check:
    model(x).sum().backward()
    optimizer.step()

    model(x)
    for dtype in dtypes:
        x.to(dtype)
    torch.view_as_complex(x.view(-1, 2)).conj().neg()
    x.masked_fill(torch.arange(64) < 2, -torch.inf).softmax(-1)
    x.double().mul(1e200).t().cumsum(0)
