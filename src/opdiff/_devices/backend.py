"""What recording needs from a device. Each capability is probed, never assumed from a name."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from opdiff._trace.schema import Bytes

_MISSING_CAPABILITY = (AttributeError, NotImplementedError, RuntimeError, TypeError, AssertionError)


class _Range:
    """Memory as numpy sees it. `Tensor.numpy()` would make the storage unresizable for good."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }


def host_bytes(tensor: torch.Tensor, start: int, end: int) -> Bytes:
    """A range of the tensor's storage. On the CPU it is the live memory, not a copy."""
    if tensor.device.type == "cpu":
        address = tensor.untyped_storage().data_ptr()
        return np.asarray(_Range(address + start, end - start))
    # A typed copy, since a device may keep raw bytes in a private order.
    size = tensor.element_size()
    flat = tensor.detach().as_strided(((end - start) // size,), (1,), start // size)
    flat = flat.conj() if flat.is_conj() else flat
    flat = torch._neg_view(flat) if flat.is_neg() else flat
    return flat.cpu().view(torch.uint8).numpy()


def rng_fingerprint(device: torch.device, generator: torch.Generator | None) -> int | None:
    """A hash of the state that a random op on `device` would draw from, if it can be read."""
    try:
        if generator is not None:
            state = generator.get_state()
        elif device.type == "cpu":
            state = torch.get_rng_state()
        else:
            state = getattr(torch, device.type).get_rng_state(device)
    except _MISSING_CAPABILITY:
        return None
    return xxhash.xxh3_64_intdigest(host_bytes(state, 0, state.nbytes).data)


def describe_device(device: torch.device) -> str:
    with contextlib.suppress(*_MISSING_CAPABILITY):
        if device.type == "cpu":
            return str(torch.backends.cpu.get_cpu_capability())
        return str(getattr(torch, device.type).get_device_name(device))
    return device.type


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
