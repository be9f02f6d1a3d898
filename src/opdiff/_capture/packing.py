"""Packed tensors, whose elements are not one strided array, and a plain stand-in for each kind.

All here must run `unobserved`, without gradients. It works on a tensor's plain parts where it can,
since torch's own conversions trust indices that the program may never have checked or filled.
"""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from opdiff._capture.skipping import NO_DATA, skip_reason
from opdiff._capture.wrappers import is_wrapper
from opdiff._devices.backend import is_being_captured

_LARGEST_DENSE = 1 << 24  # elements
_FOLDED_BITS = 20
_MIXERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class CannotUnpack(Exception):
    """Its argument, if it has one, is a better reason for skipping than the tensor's kind."""


class Packing(NamedTuple):
    """`parts` live in the tensor's storages. With `form`, they tell it from any other tensor."""

    kind: str
    parts: list[Tensor]
    form: Hashable
    stand_in: Callable[[], Tensor]  # a new one, on the CPU


def packing_of(tensor: Tensor, reason: str) -> Packing:
    """For a tensor that has this `skip_reason`."""
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        if is_wrapper(type(tensor)) or not _inner_names(tensor):
            raise CannotUnpack
        return _jagged(tensor, reason) if tensor.is_nested else _subclass(tensor, reason)
    if is_being_captured(tensor):
        raise CannotUnpack
    if tensor.is_nested:
        parts = _plain(*tensor.unbind())
        return Packing(reason, parts, None, lambda: _joined(parts))
    if tensor.is_mkldnn:  # it has no storage
        form = torch.ops.mkldnn.data_ptr(tensor), tensor.shape, tensor.dtype
        return Packing(reason, [], form, lambda: tensor.to_dense().contiguous())
    if tensor.is_quantized:
        return Packing(reason, [tensor], None, lambda: tensor.dequantize().cpu().contiguous())
    if tensor.layout != torch.strided:
        return _sparse(tensor, reason)
    raise CannotUnpack


def _plain(*parts: Tensor) -> list[Tensor]:
    if reason := next(filter(None, map(skip_reason, parts)), None):
        raise CannotUnpack(reason) if reason == NO_DATA else CannotUnpack
    return list(parts)


def _joined(tensors: list[Tensor]) -> Tensor:
    """End to end, in a dtype that holds them all."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        (dtype,) = dtypes
    elif any(each.is_complex for each in dtypes):
        dtype = torch.complex128
    else:
        fits = all(each.itemsize <= 2 or each == torch.float32 for each in dtypes)
        dtype = torch.float32 if fits else torch.float64
    return torch.cat([tensor.detach().reshape(-1).to(dtype) for tensor in tensors]).cpu()


def _jagged(tensor: Any, kind: str) -> Packing:
    bounds = [tensor._offsets] if tensor._lengths is None else [tensor._offsets, tensor._lengths]
    parts, dim = _plain(tensor._values, *bounds), tensor._ragged_idx - 1

    def stand_in() -> Tensor:
        values, (starts, *given) = parts[0].detach().cpu(), (part.tolist() for part in bounds)
        lengths = given[0] if given else [end - start for start, end in itertools.pairwise(starts)]
        return _joined([values.narrow(dim, *run) for run in zip(starts, lengths, strict=False)])

    return Packing(kind, parts, dim, stand_in)


def _inner_names(tensor: Any) -> list[str]:
    """Those that it declares for `torch.compile`, or else whichever attributes hold tensors."""
    if is_traceable_wrapper_subclass(tensor):
        return list(tensor.__tensor_flatten__()[0])
    if hasattr(tensor, "fake_mode") or tensor.is_meta:
        return []
    slots = [name for kind in type(tensor).__mro__ for name in vars(kind).get("__slots__", ())]
    names = [*slots, *getattr(tensor, "__dict__", ())]
    return [name for name in names if isinstance(getattr(tensor, name, None), Tensor)]


def _subclass(tensor: Any, kind: str) -> Packing:
    members = (getattr(tensor, name) for name in _inner_names(tensor))
    inner = [_member(member) for member in members if isinstance(member, Tensor)]
    parts = [part for each in inner for part in each.parts]
    form = tuple(each.form for each in inner)
    return Packing(kind, parts, form, lambda: _joined([each.stand_in() for each in inner]))


def _member(tensor: Tensor) -> Packing:
    reason = skip_reason(tensor)
    return packing_of(tensor, reason) if reason else Packing("", [tensor], None, lambda: tensor)


def _sparse(tensor: Tensor, kind: str) -> Packing:
    layout, shape = tensor.layout, tuple(tensor.shape)
    if layout == torch.sparse_coo:
        parts = _plain(tensor._values(), tensor._indices())
    elif layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = _plain(tensor.values(), tensor.crow_indices(), tensor.col_indices())
    else:
        parts = _plain(tensor.values(), tensor.ccol_indices(), tensor.row_indices())
    is_folded = math.prod(shape) > _LARGEST_DENSE

    def stand_in() -> Tensor:
        values, *indices = (part.cpu() for part in parts)
        if layout == torch.sparse_coo:
            coordinates = list(indices[0])
        else:
            coordinates, values = _uncompressed(layout, values, *indices)
        positions, values = _positions(coordinates, shape, len(values)), values.reshape(-1)
        if is_folded:
            return _folded(positions, values)
        dense = torch.zeros(math.prod(shape), dtype=values.dtype)
        return dense.index_add_(0, positions, values).view(shape)

    return Packing(f"folded {kind}" if is_folded else kind, parts, (layout, shape), stand_in)


def _uncompressed(
    layout: torch.layout, values: Tensor, compressed: Tensor, plain: Tensor
) -> tuple[list[Tensor], Tensor]:
    """The coordinates and values that the tensor would have in COO."""
    batch_dims = plain.dim() - 1
    is_blocked = layout in (torch.sparse_bsr, torch.sparse_bsc)
    height, width = values.shape[batch_dims + 1 : batch_dims + 3] if is_blocked else (1, 1)
    *batch, entry, down, across = torch.meshgrid(
        *map(torch.arange, (*plain.shape, height, width)), indexing="ij"
    )
    entries = entry[..., 0, 0].contiguous()
    major = torch.searchsorted(compressed.long().contiguous(), entries, right=True) - 1
    by_rows = layout in (torch.sparse_csr, torch.sparse_bsr)
    rows, columns = (major, plain.long()) if by_rows else (plain.long(), major)
    inside = rows[..., None, None] * height + down, columns[..., None, None] * width + across
    coordinates = [each.reshape(-1) for each in (*batch, *inside)]
    return coordinates, values.flatten(0, batch_dims + 2 * is_blocked)


def _positions(coordinates: list[Tensor], shape: tuple[int, ...], count: int) -> Tensor:
    """Of each stored element, in the flattened dense form."""
    first = torch.zeros(count, dtype=torch.int64)
    for along, size in zip(coordinates, shape, strict=False):
        if bool(((along < 0) | (along >= size)).any()):
            raise CannotUnpack
        first = first * size + along
    width = math.prod(shape[len(coordinates) :])
    return (first[:, None] * width + torch.arange(width)).reshape(-1)


def _folded(positions: Tensor, values: Tensor) -> Tensor:
    """A count sketch: each element is added to one place, with a sign, both by its position.

    It keeps distances, and like the dense form it ignores order, duplicates and explicit zeros.
    """
    mixed = positions + 1
    for factor in _MIXERS:
        mixed = mixed * (factor - (1 << 64))
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
    is_inexact = values.is_floating_point() or values.is_complex()
    wide = torch.promote_types(values.dtype, torch.float64 if is_inexact else torch.int64)
    signed = values.to(wide) * torch.where(mixed < 0, -1, 1)
    sums = torch.zeros(1 << _FOLDED_BITS, dtype=wide)
    sums.index_add_(0, mixed & (len(sums) - 1), signed)
    return sums.to(values.dtype) if is_inexact else sums
