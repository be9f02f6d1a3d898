"""Dropout, given the mask that it drew. Ascend packs that mask, one bit to an element."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdiff._trace import Op

DRAWING = frozenset({"aten.native_dropout", "npu._npu_dropout"})


def kept(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """True for each element that survives. Packed bits run from the lowest, and end in padding."""
    if mask.dtype != torch.uint8 or (mask.shape == shape and bool((mask <= 1).all())):
        return mask.bool()
    bits = mask.reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8) & 1
    return bits.flatten()[: torch.Size(shape).numel()].view(shape).bool()


def _scale(p: float) -> float:
    return 0.0 if p == 1 else 1 / (1 - p)


def _dropout(p: float, recorded: Op, **arguments: Any) -> Tensor:
    tensor: Tensor = arguments["input" if "input" in arguments else "self"]
    if arguments.get("train") is False:
        return tensor
    return _masked(tensor, recorded.output_values[1].peek(), _scale(p))


def _masked(grad_output: Tensor, mask: Tensor, scale: float, **_: Any) -> Tensor:
    return grad_output * kept(mask, grad_output.shape) * scale


def _npu_backward(grad_output: Tensor, mask: Tensor, p: float, **_: Any) -> Tensor:
    return _masked(grad_output, mask, _scale(p))


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.native_dropout": _dropout,
    "npu._npu_dropout": _dropout,
    "aten.native_dropout_backward": _masked,
    "npu.npu_dropout_backward": _npu_backward,
}
