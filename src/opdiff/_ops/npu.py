"""Formulas for Ascend's smaller ops, from the documentation and sources of Ascend/op-plugin."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdiff._ops.numbers import is_inexact
from opdiff._trace import Op
from opdiff._trace.arguments import Slot

_FAST_GELU_SLOPE = 1.702
_MASKED_SCORE = -10000.0


def _matmul_backward(
    grad: Tensor, self: Tensor, other: Tensor, recorded: Op, **_: Any
) -> list[Tensor | None]:
    """A gradient may keep its broadcast dimensions, which autograd then sums."""
    if other.dim() == 1:
        other, grad = other[:, None], grad[..., None]
    if self.dim() == 1:
        self, grad = self[None], grad[..., None, :]
    if (grad.shape[-2], self.shape[-1], grad.shape[-1]) != (self.shape[-2], *other.shape[-2:]):
        raise ValueError("the gradient does not fit the operands")
    gradients: list[Tensor | None] = []
    factors = ((self, grad, other.mH), (other, self.mH, grad))
    for slot, (operand, left, right) in zip(recorded.returned, factors, strict=True):
        if not isinstance(slot, Slot):
            gradients.append(None)
            continue
        shape = recorded.output_values[slot.position].shape
        if math.prod(shape) != operand.numel():
            gradients.append((left @ right).reshape(shape))
        elif math.prod(operand.shape[:-2]) == 1:  # a weight: its batch of gradients would be huge
            gradients.append(torch.einsum("...ij,...jk->ik", left, right).reshape(shape))
        else:
            gradients.append((left @ right).sum_to_size(operand.shape).reshape(shape))
    return gradients


def rotated(x: Tensor, mode: str) -> Tensor:
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _rotary(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", **options: Any
) -> Tensor:
    matrix: Tensor | None = options.get("rotate")
    return self * r1 + (rotated(self, rotary_mode) if matrix is None else self @ matrix) * r2


def _rotary_backward(
    grad: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", **_: Any
) -> Tensor:
    return grad * r1 - rotated(grad * r2, rotary_mode)


def _gated_slope(x: Tensor) -> Tensor:
    """The derivative of `x * sigmoid(x)`."""
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def _swiglu(self: Tensor, dim: int, **_: Any) -> Tensor:
    gate, passed = self.chunk(2, dim)
    return gate * gate.sigmoid() * passed


def _swiglu_backward(grad_output: Tensor, self: Tensor, dim: int, **_: Any) -> Tensor:
    gate, passed = self.chunk(2, dim)
    slopes = passed * _gated_slope(gate), gate * gate.sigmoid()
    return torch.cat([grad_output * slope for slope in slopes], dim)


def _fast_gelu(self: Tensor, **_: Any) -> Tensor:
    return self * (_FAST_GELU_SLOPE * self).sigmoid()


def _fast_gelu_backward(grad: Tensor, self: Tensor, **_: Any) -> Tensor:
    return grad * _gated_slope(_FAST_GELU_SLOPE * self)


def _gelu(self: Tensor, approximate: str, **_: Any) -> Tensor:
    return torch.nn.functional.gelu(self, approximate=approximate)


def _gelu_backward(grad_output: Tensor, self: Tensor, approximate: str, **_: Any) -> Any:
    return torch.ops.aten.gelu_backward(grad_output, self, approximate=approximate)


def _hidden(mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    return (torch.ones_like(mask).triu(1) if fixed_triu_mask else mask).bool()


def _masked_softmax(
    x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool, **_: Any
) -> Tensor:
    return (x * scale).masked_fill(_hidden(mask, fixed_triu_mask), _MASKED_SCORE).softmax(-1)


def _masked_softmax_backward(
    y_grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool, **_: Any
) -> Tensor:
    grad = y * (y_grad - (y_grad * y).sum(-1, keepdim=True)) * scale
    return grad.masked_fill(_hidden(mask, fixed_triu_mask), 0)


def _cast(recorded: Op, **arguments: Any) -> Tensor:
    """To another dtype or storage format. The dtype argument is a number of Ascend's own."""
    source: Tensor = next(arguments[name] for name in ("src", "self", "grad") if name in arguments)
    dtype = recorded.output_values[0].dtype
    return source if is_inexact(dtype) and is_inexact(source.dtype) else source.to(dtype)


CASTS = tuple(
    f"npu.{name}"
    for kind in ("dtype_cast", "dtype_cast_backward", "format_cast")
    for name in (f"npu_{kind}", f"_npu_{kind}")
)
FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.matmul_backward": _matmul_backward,
    "npu.npu_rotary_mul": _rotary,
    "npu.npu_rotary_mul_backward": _rotary_backward,
    "npu.npu_swiglu": _swiglu,
    "npu.npu_swiglu_backward": _swiglu_backward,
    "npu.npu_fast_gelu": _fast_gelu,
    "npu.npu_fast_gelu_backward": _fast_gelu_backward,
    "npu.npu_gelu": _gelu,
    "npu.npu_gelu_backward": _gelu_backward,
    "npu.npu_scaled_masked_softmax": _masked_softmax,
    "npu.npu_scaled_masked_softmax_backward": _masked_softmax_backward,
    **dict.fromkeys((*CASTS, "npu.npu_dtype_cast_", "npu.npu_format_cast_"), _cast),
}
