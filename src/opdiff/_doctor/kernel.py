"""A Triton kernel. It is imported only where Triton can run."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale(x, out, factor, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at) * factor)


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    out = torch.empty_like(x)
    scale[(len(x),)](x, out, factor, x.shape[1])
    return out
