"""What all of opdiff's dispatch modes share, and the stack that they lie on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch._higher_order_ops
from torch.utils._python_dispatch import TorchDispatchMode


class QuietMode(TorchDispatchMode):
    """A mode that leaves the compiler and higher-order ops working."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):  # before torch 2.8
            for op in torch._ops._higher_order_ops.values():
                op.py_impl(cls)(
                    lambda mode, *a, _op=op, **k: mode.__torch_dispatch__(_op, (), a, k)
                )

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile would silently run eagerly, and `cond` would fail.
        return True


def is_tracing() -> bool:
    """Whether ops are running on fake tensors, to build a graph rather than to compute."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _modes() -> list[Any]:
    depths = range(torch._C._len_torch_dispatch_stack())
    return [torch._C._get_dispatch_stack_at(depth) for depth in depths]


def set_modes(modes: list[Any]) -> None:
    for _ in user_modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def user_modes() -> list[Any]:
    """torch keeps its own, for tracing, below the others."""
    return [mode for mode in _modes() if not hasattr(mode, "_mode_key")]


@contextlib.contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode:` also saves and restores process-wide flags, which threads would tangle."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:  # the program may have entered modes of its own, and not left them yet
        set_modes([other for other in user_modes() if other is not mode])
