"""What recording needs from a device. Each capability is probed, never assumed from a name."""

import contextlib
import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from opdiff._trace.schema import Bytes

_MISSING_CAPABILITY = (AttributeError, NotImplementedError, RuntimeError, TypeError, AssertionError)
GRAPH_DEVICES = "lazy", "xla"
# Ascend's private storage formats, such as FRACTAL_NZ (29), and the plain one behind each.
_PLAIN_FORMATS = {
    **dict.fromkeys((3, 4, 12), 0),
    **dict.fromkeys((29, 50, 51, 52, 53, 54), 2),
    **dict.fromkeys((27, 32, 33), 30),
}
_WHOLE = "_opdiff_whole"  # on a storage in such a format: the largest view seen from its start


class Backend:
    """One device's answers. A question that it cannot answer gets None, or plain `.cpu()`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = getattr(torch, device.type, None)
        self._can_capture = hasattr(self._module, "is_current_stream_capturing")
        ops = getattr(torch.ops, device.type)
        self._has_formats = hasattr(ops, "get_npu_format") and hasattr(ops, "npu_format_cast")

    def ask(self, question: str) -> Any:
        """Some backends' functions take a device, and those with only one device do not."""
        for arguments in ((self._device,), ()):
            try:
                return getattr(self._module, question)(*arguments)
            except TypeError:
                continue
            except _MISSING_CAPABILITY:
                break
        return None

    def is_capturing(self) -> bool:
        """While a graph is captured, kernels do not run, and a copy to the host is an error."""
        return self._can_capture and self.ask("is_current_stream_capturing") is True

    def synchronize(self) -> None:
        if not self.is_capturing():
            self.ask("synchronize")

    def read(self, tensor: torch.Tensor, start: int, end: int) -> Bytes:
        """A range of the storage, with its elements where the strides say that they are."""
        try:
            data = _typed_copy(self._in_plain_format(tensor.detach()), start, end)
        except _MISSING_CAPABILITY:
            data = _rebuilt_storage(tensor)[start:end]
        # A private format pads its storage, and the padding means nothing.
        return data if len(data) == end - start else np.pad(data, (0, end - start - len(data)))

    def snapshot(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The whole storage, copied on the device as a flat tensor. Nothing is waited for."""
        with contextlib.suppress(*_MISSING_CAPABILITY):
            plain = self._in_plain_format(tensor.detach())
            count = plain.untyped_storage().nbytes() // plain.element_size()
            return _as_stored(plain.as_strided((count,), (1,), 0)).clone()
        return None

    def has_private_format(self, tensor: torch.Tensor) -> bool:
        return self._has_formats and self._plain_format(tensor) is not None

    def _plain_format(self, tensor: torch.Tensor) -> int | None:
        return _PLAIN_FORMATS.get(int(getattr(torch.ops, self._device.type).get_npu_format(tensor)))

    def _in_plain_format(self, tensor: torch.Tensor) -> torch.Tensor:
        """Ascend 950 casts only the view that it is given, so it is given all of the storage."""
        if not self.has_private_format(tensor):
            return tensor
        wholes = vars(tensor.untyped_storage()).setdefault(_WHOLE, {})
        known = wholes.get(tensor.dtype)
        if tensor.is_contiguous() and not tensor.storage_offset():
            if known is None or known[0].numel() < tensor.numel():
                known = wholes[tensor.dtype] = tensor.shape, tensor.stride(), 0
        elif known is None and tensor.is_contiguous():
            raise NotImplementedError  # the cast would keep its offset, and not the rest
        whole = tensor if known is None else tensor.as_strided(*known)
        cast = getattr(torch.ops, self._device.type).npu_format_cast
        return cast(whole, self._plain_format(tensor))  # type: ignore[no-any-return]


backend_of = functools.cache(Backend)  # made when the device's first tensor appears


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


def _typed_copy(tensor: torch.Tensor, start: int, end: int) -> Bytes:
    size = tensor.element_size()
    count = (min(end, tensor.untyped_storage().nbytes()) - start) // size
    if count <= 0:
        return np.empty(0, np.uint8)
    flat = _as_stored(tensor.as_strided((count,), (1,), start // size))
    return flat.cpu().view(torch.uint8).numpy()


def _rebuilt_storage(tensor: torch.Tensor) -> Bytes:
    """From `.cpu()` alone. Whatever neither the tensor nor its base covers reads as zero."""
    memory = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8, device="cpu")
    for known in (tensor._base, tensor):
        if known is not None and known.numel():
            typed = memory[: len(memory) - len(memory) % known.element_size()].view(known.dtype)
            once = tuple(slice(None if stride else 1) for stride in known.stride())
            window = typed.as_strided(known.size(), known.stride(), known.storage_offset())
            window[once].copy_(_as_stored(known.detach()).cpu()[once])
    return memory.numpy()


@functools.lru_cache(1024)
def byte_array(size: int) -> Any:
    """Its `from_address` shows memory. `Tensor.numpy()` would make a storage unresizable."""
    return ctypes.c_ubyte * size


def host_bytes(tensor: torch.Tensor, start: int, end: int) -> Bytes:
    """A range of the tensor's storage. On the CPU it is the live memory, not a copy."""
    if tensor.is_cpu:
        address = tensor.untyped_storage().data_ptr()
        return np.frombuffer(byte_array(end - start).from_address(address + start), np.uint8)
    return backend_of(tensor.device).read(tensor, start, end)


def builds_graphs(device: torch.device) -> bool:
    """Its ops only add to a graph, which runs when a value is needed. Its storage is for show."""
    return device.type in GRAPH_DEVICES


def is_being_captured(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and backend_of(tensor.device).is_capturing()


def rng_fingerprint(device: torch.device, generator: torch.Generator | None) -> int | None:
    """A hash of the state that a random op on `device` would draw from, if it can be read."""
    state = None
    if device.type != "cpu" and backend_of(device).is_capturing():
        return None
    with contextlib.suppress(*_MISSING_CAPABILITY):
        if generator is not None:
            state = generator.get_state()
        elif device.type == "cpu":
            state = torch.get_rng_state()
        else:
            state = backend_of(device).ask("get_rng_state")
    if not isinstance(state, torch.Tensor):
        return None
    return xxhash.xxh3_64_intdigest(host_bytes(state, 0, state.nbytes).data)


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return str(torch.backends.cpu.get_cpu_capability())
    return str(backend_of(device).ask("get_device_name") or device.type)


def backend_code() -> Path | None:
    """The package or file that registered an out-of-tree device, if any has."""
    backend: Any = getattr(torch, torch._C._get_privateuse1_backend_name(), None)
    if backend is None:
        return None
    name = getattr(backend, "__module__", None) or getattr(backend, "__name__", "")
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    # A backend inside the user's own package must not hide the rest of that package.
    if not (package.startswith("torch_") or "-packages" in (file or "")):
        file = getattr(sys.modules.get(name), "__file__", None)
    if file is None or name == "__main__":
        return None
    return Path(file).parent if Path(file).stem == "__init__" else Path(file)
