"""The program in format-1.h5. Run from this folder, it writes that file if there is none.

The file stands for every trace that users hold in this format, so it is never recorded again.
"""

import torch
from torch import nn

import opdiff

model = nn.Sequential(nn.Linear(2, 1), nn.ReLU())
model.load_state_dict({"0.weight": torch.tensor([[1.0, 2.0]]), "0.bias": torch.tensor([0.5])})
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
x = torch.tensor([[1.0, 2.0], [-3.0, 0.5]])
dtypes = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64, torch.int8, torch.bool

with opdiff.record("format-1.h5"):
    model(x).sum().backward()
    optimizer.step()

    model(x)
    for dtype in dtypes:
        x.to(dtype)
    torch.view_as_complex(x).conj()
    x.clamp(-torch.inf, 1.0).to_sparse()

    cache = torch.zeros(2, 1024)
    cache[:, 0:2].copy_(x)
    cache[:, 2:4].copy_(-x)
    cache[:, :5].abs()

    scratch = torch.empty(2)
    scratch.numpy()[:] = 1.25, 2.5
    scratch.prod()
