"""The tensors whose elements cannot be stored as they lie. `packing.py` has a way for some."""

import torch

from opdiff._capture.memory import byte_range
from opdiff._devices.backend import builds_graphs, is_being_captured
from opdiff._trace import Layout

NO_DATA = "tensor without data"
_CPU = torch.device("cpu")


def skip_reason(tensor: torch.Tensor) -> str | None:
    """Why the tensor's elements cannot be stored as they lie, or None if they can."""
    if tensor.is_nested:
        return "nested tensor"
    if tensor.layout != torch.strided:
        return "mkldnn tensor" if tensor.is_mkldnn else "sparse tensor"
    if tensor.is_quantized:
        return "quantized tensor"
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return f"tensor subclass {type(tensor).__name__}"
    if torch._is_functional_tensor(tensor):
        return NO_DATA
    if tensor.is_meta or tensor._is_zerotensor() or not torch._C._has_storage(tensor):
        return NO_DATA
    if not tensor.is_cpu and builds_graphs(tensor.device):
        return NO_DATA
    storage = tensor.untyped_storage()
    if tensor.numel() and byte_range(tensor)[1] > storage.nbytes():
        return NO_DATA  # FSDP frees the storage under a live parameter
    if tensor.is_cpu and storage.nbytes() and not (storage.device == _CPU and storage.data_ptr()):
        return NO_DATA
    return "graph capture" if is_being_captured(tensor) else None


def without_elements(tensor: torch.Tensor, reason: str) -> Layout:
    is_plain = not tensor.is_nested and all(type(size) is int for size in tensor.size())
    shape = tuple(tensor.size()) if is_plain else ()
    return Layout(tensor.dtype, shape, (), str(tensor.device), skipped=reason)
