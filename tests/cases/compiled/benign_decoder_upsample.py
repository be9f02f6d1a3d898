"""Not a bug: the decomposition of bilinear resizing orders its arithmetic differently from the
eager kernel, so the two differ by a rounding step and are equally close to float64. The report
was closed. The label is model-labelled. Reported in
https://github.com/pytorch/pytorch/issues/185894."""

import torch
from torch import nn

REFERENCE = "cpu"
CANDIDATE = "cpu+inductor"
PHASE = "forward"
CULPRIT_OPS = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.refine = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, image):
        h = nn.functional.silu(self.stem(image))
        h = nn.functional.interpolate(h, size=(37, 53), mode="bilinear", align_corners=False)
        return self.head(torch.tanh(self.refine(h)))


def build():
    """returns (model, args_tuple), seeded and deterministic"""
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(2, 3, 30, 44),)
