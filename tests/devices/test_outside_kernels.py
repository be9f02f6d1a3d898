"""Kernels that write through numpy, as a Triton kernel writes through a pointer."""

import numpy as np
import pytest
import torch
from support import assert_match, compare_runs, line_of


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, errors):
        ctx.x, ctx.error = x.detach().numpy(), errors["backward"]
        out = torch.empty_like(x)
        out.numpy()[...] = ctx.x / (1 + np.abs(ctx.x)) * (1 + errors["forward"])
        return out

    @staticmethod
    def backward(ctx, grad):
        result = grad.new_empty(grad.shape)
        result.numpy()[...] = grad.numpy() / (1 + np.abs(ctx.x)) ** 2 * (1 + ctx.error)
        return result, None


def program(side):
    """`errors` is None for torch's own ops."""
    dtype, errors = side
    first, second = (torch.nn.Linear(16, 16).to(dtype) for _ in range(2))
    hidden = first(torch.randn(8, 16).to(dtype))
    hidden = Softsign.apply(hidden, errors) if errors else hidden / (1 + hidden.abs())
    second(hidden).square().mean().backward()


RIGHT = {"forward": 0.0, "backward": 0.0}
REFERENCES = [
    (dtype, errors) for dtype in (torch.float32, torch.float64) for errors in (RIGHT, None)
]


@pytest.mark.parametrize("reference", REFERENCES, ids=str)
def test_right_kernel_matches(reference):
    assert_match(compare_runs(program, reference, (torch.float32, RIGHT)))


@pytest.mark.parametrize("phase", RIGHT)
@pytest.mark.parametrize("reference", REFERENCES, ids=str)
def test_wrong_kernel_is_named_and_its_consumer_is_not(reference, phase):
    report = compare_runs(program, reference, (torch.float32, RIGHT | {phase: 1e-3}))
    (finding,) = report.findings
    assert (finding.op, finding.phase, finding.side) == ("opdiff.opaque_write", phase, "candidate")
    if phase == "forward":
        assert finding.source.line == line_of(Softsign, "empty_like")
