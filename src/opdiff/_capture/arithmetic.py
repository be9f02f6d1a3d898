"""Tells which ops should be one IEEE operation on whole storages, and so need not be stored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from opdiff._devices.backend import host_bytes
from opdiff._trace.recipes import OPERATIONS, SMALLEST, Arithmetic

_NUMBERS = {
    f"aten.{name}": n for name, n in zip(("add", "sub", "mul", "div"), OPERATIONS, strict=True)
}
_FLOATS = {torch.float32: "<f4", torch.float64: "<f8"}


def arithmetic_of(name: str, args: tuple[Any, ...], result: Tensor) -> Arithmetic | None:
    """For plain tensors on the CPU. It is a guess, which the trace's writer tests."""
    if name not in _NUMBERS or len(args) != 2 or result.dtype not in _FLOATS:
        return None
    if result.nbytes < SMALLEST or not _fills_its_storage(result):
        return None
    left, right = args
    if name in ("aten.add", "aten.mul") and not _lies_as(left, result):
        left, right = right, left
    if not _lies_as(left, result):
        return None
    if isinstance(right, int | float):
        with np.errstate(over="ignore"):
            repeated = np.array([float(right)], _FLOATS[result.dtype]).view(np.uint8)
    elif _lies_as(right, result) or _is_a_row_of(right, result):
        repeated = host_bytes(right, 0, right.nbytes)
    else:
        return None
    data = host_bytes(left, 0, left.nbytes)
    return Arithmetic(_NUMBERS[name], result.element_size(), data, repeated)


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _lies_as(operand: Any, result: Tensor) -> bool:
    if not (isinstance(operand, Tensor) and _fills_its_storage(operand)):
        return False
    mine = operand.dtype, operand.shape, operand.stride()
    return mine == (result.dtype, result.shape, result.stride())


def _is_a_row_of(operand: Any, result: Tensor) -> bool:
    """As a bias is."""
    if not (isinstance(operand, Tensor) and _fills_its_storage(operand)):
        return False
    is_trailing = operand.shape == result.shape[result.dim() - operand.dim() :]
    return is_trailing and operand.dtype == result.dtype and result.is_contiguous()
