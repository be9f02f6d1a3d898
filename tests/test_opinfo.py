"""A slice of `tools/opinfo.py`, and plain-torch evidence that the alarms left in it are true."""

from pathlib import Path

import pytest
import torch
from support import blamed, trace_of
from torch.nn import functional as F

import opdiff

ENTRIES = [
    "addmm",
    "cumsum",
    "floor_divide",
    "index_put",
    "linalg.eigh",
    "native_layer_norm",
    "nn.functional.batch_norm",
    "nn.functional.grid_sample",
    "nn.functional.scaled_dot_product_attention",
    "topk",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_samples_raise_no_alarm(dtype):
    import opinfo

    entries = [i for i in opinfo.op_db if i.name in ENTRIES and i.supports_dtype(dtype, "cpu")]
    assert len(entries) >= 9
    for info in entries:
        report, _, _ = opinfo.check_op(info, dtype, 10, Path("t.h5"))
        assert report.verdict == "match", (info.name, report)


@pytest.mark.parametrize(
    ("op", "dtype", "compute"),
    [
        (
            "aten.linalg_matrix_exp",
            torch.float16,
            lambda dtype: torch.matrix_exp(torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=dtype)),
        ),
        (
            "aten.soft_margin_loss",
            torch.float16,
            lambda dtype: F.soft_margin_loss(*torch.tensor([[12.0], [-1.0]], dtype=dtype)),
        ),
        ("aten.logspace", torch.bfloat16, lambda dtype: torch.logspace(4.3, 4.3, 2, dtype=dtype)),
    ],
)
def test_alarm_on_torchs_own_kernel_is_a_true_inaccuracy(op, dtype, compute):
    exact = compute(torch.float64)
    assert exact.to(dtype).isfinite().all()
    if compute(dtype).double().allclose(exact, rtol=3 * torch.finfo(dtype).eps):
        pytest.skip("this torch has fixed the kernel")
    assert blamed(opdiff.check(trace_of(compute, dtype))) == (op, "kernel")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_grid_sample_gradient_is_far_worse_in_16_bits_than_rounding_once(dtype):
    volume, grid = (
        torch.randn(1, 2, 24, 24, 24).to(dtype),
        (torch.rand(1, 8, 8, 8, 3) * 2).to(dtype),
    )

    def gradient(wide):
        points = grid.to(wide, copy=True).requires_grad_()
        F.grid_sample(
            volume.to(wide), points, padding_mode="reflection", align_corners=False
        ).sum().backward()
        return points.grad.to(dtype).double()

    exact = gradient(torch.float64)
    assert (gradient(dtype) - exact).norm() > 20 * (gradient(torch.float32) - exact).norm()
    assert (gradient(dtype) - exact).norm() > 0.02 * exact.norm()
