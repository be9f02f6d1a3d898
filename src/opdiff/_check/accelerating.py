"""Lets an accelerator do the heavy float64 arithmetic, once it has shown that it can."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import gap
from opdiff._ops import traits
from opdiff._trace import Op

_device = ContextVar[torch.device | None]("device", default=None)
_LEAST = 1 << 14  # elements of the largest input
_FLOAT64 = 1e-13  # a device that computes in anything less is off by far more
_TRIALS: dict[str, Callable[[Tensor], Tensor]] = {
    "a matmul": lambda x: x[0] @ x[1].mT,
    "a convolution": lambda x: F.conv2d(x, x[..., :3, :3]),
    "a softmax": lambda x: (x * 8).softmax(-1),
    "a product beyond float32's range": lambda x: (x[0] * 1e-100) @ x[1],
}


def accelerator() -> torch.device | None:
    return _device.get()


def accelerator_for(op: Op) -> torch.device | None:
    """Where to replay the op, if not on the CPU."""
    if (device := _device.get()) is None or all(v.numel < _LEAST for v in op.input_values):
        return None
    return device if traits.is_heavy(op) else None  # others take longer to send than to run


@contextlib.contextmanager
def replaying_on(device: torch.device | None) -> Iterator[None]:
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def self_test(device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 4, 96, 96, generator=generator, dtype=torch.float64, device="cpu")
    for name, trial in _TRIALS.items():
        try:
            apart = gap(trial(x), trial(x.to(device)).cpu())
        except (RuntimeError, TypeError) as error:
            why = f"{name} raised {type(error).__name__}: {str(error).splitlines()[0]}"
        else:
            why = "" if apart <= _FLOAT64 else f"{name} is off by {apart:.0e}"
        if why:
            raise OpdiffError(f"{device} cannot judge, since it failed a test in float64: {why}")
