"""Arithmetic that works on every dtype."""

import functools

import torch
from torch import Tensor

_INTEGERS = frozenset({
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16,
    torch.uint32, torch.uint64,
})  # fmt: skip
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def is_inexact(dtype: torch.dtype) -> bool:
    """Packed formats, such as two float4 in a byte, have no arithmetic and count as raw bits."""
    return (dtype.is_floating_point or dtype.is_complex) and not str(dtype).endswith("_x2")


def is_raw(dtype: torch.dtype) -> bool:
    """Such as `uint4`, which torch can neither compute with nor index."""
    return not (is_inexact(dtype) or dtype in _INTEGERS)


@functools.cache
def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if not is_inexact(dtype):
        return dtype
    return torch.complex128 if dtype.is_complex else torch.float64


def as_float64(tensor: Tensor) -> Tensor:
    """In float64, or complex128. It may be the tensor itself."""
    if is_inexact(tensor.dtype):
        return tensor.to(wide_dtype(tensor.dtype))
    if tensor.dtype not in _INTEGERS:
        tensor = tensor.view(_INTEGER_OF_SIZE[tensor.dtype.itemsize])
    return tensor.double()


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().view(_INTEGER_OF_SIZE[tensor.dtype.itemsize])


def as_comparable(tensor: Tensor) -> Tensor:
    """In the narrowest dtype that holds the tensor exactly and that torch can compute with."""
    dtype = tensor.dtype
    if is_inexact(dtype):
        if dtype == torch.complex32:
            return tensor.to(torch.complex64)
        return tensor.float() if dtype.itemsize == 1 else tensor
    if dtype not in _INTEGERS:
        return tensor.view(_INTEGER_OF_SIZE[dtype.itemsize])
    return tensor.long() if dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


@functools.cache
def unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2 if is_inexact(dtype) else 0.0


def is_precise(dtype: torch.dtype) -> bool:
    """float32 or finer, as opposed to the 16-bit and 8-bit floats."""
    return unit(dtype) < 1e-6


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
