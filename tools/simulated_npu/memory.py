"""Device tensors over host memory, in a plain storage format or a tiled one."""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from simulated_npu import settings

DEVICE = torch.device("npu", 0)
ND, FRACTAL_NZ = 2, 29
PLAIN_FORMATS = (0, 1, ND, 30)
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TILE = 16


class Undefined(Exception):
    """The real device would raise nothing, so no fallback may rely on catching this."""


@dataclass
class Allocation:
    """What lies behind a device storage. A tiled one has the `shape` that it was tiled from."""

    host: torch.UntypedStorage
    format: int = ND
    shape: tuple[int, ...] | None = None


def is_on_device(item):
    return isinstance(item, torch.Tensor) and item.device.type == DEVICE.type


def allocation_of(tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "allocation"):  # torch made it, with no elements
        storage.allocation = Allocation(torch.UntypedStorage(0, device="cpu"))
    return storage.allocation


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _view(storage, dtype, *geometry):
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)


def attach(tensor, allocation, like):
    """Make a device tensor the view of `allocation` that `like` describes."""
    host = allocation.host
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.allocation = allocation
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(ON_CPU, tensor, storage, *_geometry(like))


def to_device(host, allocation=None):
    host = host.resolve_conj().resolve_neg()
    shell = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return attach(shell, allocation or Allocation(host.untyped_storage()), host)


def to_host(tensor):
    """The same memory, except that a tiled tensor is copied, and then needs `write_back`."""
    allocation = allocation_of(tensor)
    storage = allocation.host
    if allocation.shape is not None:
        storage = _untiled(_view(storage, tensor.dtype), allocation.shape).untyped_storage()
        last = sum((size - 1) * step for size, step in zip(*_geometry(tensor)[1:], strict=True))
        if tensor.storage_offset() + last >= math.prod(allocation.shape):
            raise Undefined("The view reaches into the padding of a private storage format.")
    host = _view(storage, tensor.dtype, *_geometry(tensor))
    host = host.conj() if tensor.is_conj() else host
    return torch._neg_view(host) if tensor.is_neg() else host


def write_back(tensor, host):
    """After a kernel has written to `host`, which it may also have resized."""
    allocation = allocation_of(tensor)
    if allocation.shape is not None:
        whole = _view(host.untyped_storage(), host.dtype).view(allocation.shape)
        _view(allocation.host, host.dtype).copy_(_tiled(whole))
    elif _geometry(host) != _geometry(tensor):
        if host.untyped_storage().nbytes() == tensor.untyped_storage().nbytes():
            torch.ops.aten.as_strided_.default.redispatch(
                ON_CPU, tensor, host.shape, host.stride(), host.storage_offset()
            )
        else:
            attach(tensor, allocation, host)


def _tiled(whole):
    """Columns of 16 by 16 tiles, padded with ones so that reading the padding shows."""
    matrices = torch.atleast_2d(whole)
    rows, columns = matrices.shape[-2:]
    padded = pad(matrices, (0, -columns % _TILE, 0, -rows % _TILE), value=1)
    return padded.unflatten(-1, (-1, _TILE)).transpose(-2, -3).flatten().clone()


def _untiled(flat, shape):
    *batch, rows, columns = (1, *shape) if len(shape) == 1 else shape
    tiles = flat.view(*batch, -1, rows + -rows % _TILE, _TILE).transpose(-2, -3)
    return tiles.flatten(-2)[..., :rows, :columns].flatten().clone()


def format_cast(tensor, acl_format):
    """The same view of a copy of the whole storage. Every private format is tiled like NZ.

    It follows torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp.
    """
    host, shape = to_host(tensor), allocation_of(tensor).shape
    if settings.is_aclnn_only():  # which copies only the view, and yet keeps its offset
        if shape and not host.is_contiguous():
            raise RuntimeError("npu_format_cast does not support a non-contiguous internal format")
        if host.storage_offset():
            raise Undefined("The result lies outside its storage.")
        host, shape = host.clone(memory_format=torch.contiguous_format), None
    whole = _view(host.untyped_storage(), host.dtype)
    if acl_format in PLAIN_FORMATS:
        return to_device(host, Allocation(whole.clone().untyped_storage(), acl_format))
    fills = host.is_contiguous() and host.dim() and host.numel() == whole.numel()
    shape = shape or tuple(host.shape if fills else whole.shape)
    tiles = _tiled(whole.view(shape)).untyped_storage()
    return to_device(host, Allocation(tiles, acl_format, shape))
