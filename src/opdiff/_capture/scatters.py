"""Which elements of `self` an in-place scatter writes.

Its effect cannot tell: it may write the very bytes that `empty` left there.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from opdiff._capture.memory import Mask, byte_range
from opdiff._devices.backend import host_bytes
from opdiff._ops import tables


def reads_what_it_writes(name: str, arguments: dict[str, Any]) -> bool:
    combines = name in tables.COMBINING or arguments.get("accumulate") or arguments.get("reduce")
    return bool(combines and arguments.get("include_self", True))


def chosen_by(name: str, arguments: dict[str, Any]) -> Mask | None:
    """In numpy, since the kernel is under test. None if the arguments cannot be read or are bad."""
    chosen = np.zeros(arguments["self"].shape, bool)
    marks = np.atleast_1d(chosen)
    try:
        if "mask" in arguments:
            marks |= _on_host(arguments["mask"])
        elif "indices" in arguments:
            given = arguments["indices"]
            indices = given if isinstance(given, list | tuple) else [given]
            marks[tuple(slice(None) if at is None else _on_host(at) for at in indices)] = True
        elif "index" not in arguments:
            np.fill_diagonal(marks, True, arguments["wrap"])
        elif "dim" not in arguments:
            marks.flat[_on_host(arguments["index"])] = True
        else:
            index = np.atleast_1d(_on_host(arguments["index"]))
            places: list[Any] = [slice(None)] * marks.ndim
            if name.startswith("aten.scatter"):
                places = list(np.indices(index.shape, sparse=True))
            places[arguments["dim"]] = index
            marks[tuple(places)] = True
    except (IndexError, ValueError, TypeError, RuntimeError):
        return None
    return chosen


def _on_host(tensor: torch.Tensor) -> npt.NDArray[Any]:
    size = tensor.element_size()
    kind = bool if size == 1 else f"i{size}"  # torch takes bytes for a mask too
    if not tensor.numel():
        return np.zeros(tensor.shape, kind)
    strides = [stride * size for stride in tensor.stride()]
    return np.ndarray(tensor.shape, kind, host_bytes(tensor, *byte_range(tensor)), strides=strides)
