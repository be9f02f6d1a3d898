"""The subclasses of `torch.distributed`, which are recorded as the local tensor that they wrap."""

from typing import Any

import torch

# By name, since importing their modules would slow down every recording.
_INNER = {"DTensor": "_local_tensor", "AsyncCollectiveTensor": "elem"}


def is_wrapper(kind: type) -> bool:
    return kind.__name__ in _INNER and kind.__module__.startswith("torch.distributed")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    while is_wrapper(type(tensor)):
        tensor = getattr(tensor, _INNER[type(tensor).__name__])
    return tensor


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The local tensor, once any collective that is to deliver it has."""
    while is_wrapper(kind := type(tensor)):
        wait = getattr(tensor, "trigger_wait", None)
        tensor = wait() if wait else getattr(tensor, _INNER[kind.__name__])
    return tensor


def wrapped_like(wrapper: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor with the same placements. Any other wrapper only stands for its tensor."""
    if not hasattr(wrapper, "_spec"):
        return local
    return type(wrapper)(local, wrapper._spec, requires_grad=False)  # type: ignore[no-any-return]


def placements_of(item: object) -> object:
    return getattr(item, "placements", None)
