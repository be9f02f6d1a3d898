"""The subclasses of `torch.distributed`, which are recorded as the local tensor that they wrap."""

import torch

# By name, since importing their modules would slow down every recording.
_INNER = {"DTensor": "_local_tensor", "AsyncCollectiveTensor": "elem"}


def is_wrapper(kind: type) -> bool:
    return kind.__name__ in _INNER and kind.__module__.startswith("torch.distributed")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    while is_wrapper(type(tensor)):
        tensor = getattr(tensor, _INNER[type(tensor).__name__])
    return tensor
