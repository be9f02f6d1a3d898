"""Looks into a custom op for the memory that it allocates, which it may return partly written."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opdiff._capture.kernels import run_kernel
from opdiff._capture.quiet import QuietMode, is_tracing, pushed
from opdiff._capture.signatures import Signature, signature_of
from opdiff._capture.skipping import skip_reason

Listener = Callable[[Signature, torch.Tensor], None]

_BENEATH_MODES = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)


class _Watching(QuietMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_tracing() or (signature := signature_of(func)) is None:
            return func(*args, **(kwargs or {}))
        if signature.is_custom:
            return run_watched(func, args, kwargs or {}, self._listener)
        result = run_kernel(func, args, kwargs or {})
        is_overwritten = signature.writes and not signature.scatters
        if type(result) is torch.Tensor and (signature.allocates or is_overwritten):
            self._listener(signature, result)
        return result


def run_watched(func: Any, args: Any, kwargs: dict[str, Any], listener: Listener) -> Any:
    """`listener` hears of what the op's own ops allocate or overwrite.

    A mode sees those only if the op itself skips all modes, so it must need none, nor any subclass.
    """
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not (tensors and all(map(_is_plain, tensors))) or torch._C._len_torch_dispatch_stack():
        return run_kernel(func, args, kwargs)
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors)) & _BENEATH_MODES
    with pushed(_Watching(listener)):
        return run_kernel(func, args, kwargs, keys)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Other devices' kernels have allocators of their own."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return (tensor.is_cpu or tensor.is_cuda) and not (is_lazy or skip_reason(tensor))
