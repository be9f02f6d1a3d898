"""The program in format-3.h5. Run from this folder, it writes that file if there is none.

The file stands for every trace that users hold in this format, so it is never written again.
"""

import torch

import opdiff

x = torch.zeros(70_001)
x[:3] = torch.tensor([1.0, -2.0, 3.0])

with opdiff.record("format-3.h5"):
    (x * 0.1).add(3) / 7 - x
