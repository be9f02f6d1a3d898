"""Float8 products, and wrappers that do not declare their inner tensors."""

import pytest
import torch
from faults import planted, scaled
from support import assert_match, blamed, compare_runs, trace_of

import opdiff

pytestmark = pytest.mark.filterwarnings("ignore")


def product(scale, rows=(), multiply=torch._scaled_mm):
    left, right = torch.randn(2, 16, 16).to(torch.float8_e4m3fn)
    scales = torch.tensor(scale).expand(rows).contiguous(), torch.full(rows[::-1], 0.5)
    return multiply(left, right.t(), *scales, out_dtype=torch.float32).tanh()


def plainly(left, right, scale_a, scale_b, out_dtype):
    return (left.float() @ right.float()) * scale_a * scale_b


@torch.library.custom_op("kinds::product", mutates_args=())
def unknown(
    left: torch.Tensor,
    right: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    return plainly(left, right, a, b, out_dtype)


@pytest.mark.parametrize("rows", [(), (16, 1)])
def test_a_float8_product_has_a_reference(rows):
    try:
        fused = trace_of(product, 0.1, rows)
    except (RuntimeError, NotImplementedError):
        pytest.skip("this torch has no such CPU kernel")
    assert_match(opdiff.compare(trace_of(product, 0.1, rows, plainly), fused))
    wrong = trace_of(product, 0.1, rows, fault=planted("_scaled_mm", scaled(1.0)))
    assert blamed(opdiff.check(wrong)) == ("aten._scaled_mm", "kernel")


def test_another_scale_is_found_where_float8_would_excuse_its_effect():
    report = compare_runs(lambda scale: product(scale, multiply=unknown), 0.1, 0.11)
    assert blamed(report) == ("kinds.product", "input")


def test_a_masked_tensor_is_compared_through_what_it_holds():
    def program(factor):
        masked = torch.masked.masked_tensor(torch.randn(4, 4), torch.rand(4, 4) > 0.3)
        return (masked * factor).tanh().get_data()

    assert_match(compare_runs(program, 2.0, 2.0))
    assert blamed(compare_runs(program, 2.0, 2.1)) == ("aten.mul", "argument")
