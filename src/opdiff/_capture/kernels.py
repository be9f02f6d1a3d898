"""Runs an op's kernel as it would have run without a dispatch mode.

Inside a mode, torch switches off every dispatch key above it, and they stay off for the ops that
the kernel itself calls. A kernel would then lose its `conj()` calls, so that a complex `pinv` is
simply wrong, and a custom or composite op would escape autocast.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves

from opdiff._devices.backend import backend_of, builds_graphs


def _key_set(keys: Iterable[DispatchKey]) -> DispatchKeySet:
    none = DispatchKeySet(DispatchKey.Undefined)
    return functools.reduce(operator.or_, map(DispatchKeySet, keys), none)


_LAZY_VALUES = _key_set([DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor])
_FUNCTIONALIZE = DispatchKeySet(DispatchKey.Functionalize)
_AUTOCAST = [getattr(DispatchKey, name) for name in dir(DispatchKey) if name.startswith("Autocast")]
_WHOLE_LAYERS = ("aten::_transformer_encoder_layer_fwd",)


@functools.cache
def _autocast_passed_through(func: Any) -> DispatchKeySet:
    """Where an op has an autocast rule, that rule has run and switched autocast off."""
    return _key_set(key for key in _AUTOCAST if not func.has_kernel_for_dispatch_key(key))


def run_kernel(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(func, torch._ops.HigherOrderOperator):  # dispatched in Python, with no key off
        return func(*args, **kwargs)
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
    # Any other op may be a part of one whose autocast rule has run, and there is no telling.
    if (
        func.namespace != "aten"
        or func.name() in _WHOLE_LAYERS
        or torch.is_inference_mode_enabled()
    ):
        with torch.overrides.enable_reentrant_dispatch():
            off_for_the_caller = torch._C._dispatch_tls_local_exclude_set()
        excluded -= _autocast_passed_through(func) - off_for_the_caller
    included = torch._C._dispatch_tls_local_include_set()
    if "device" in kwargs and _enters_a_graph(args, kwargs["device"]):
        with torch.overrides.enable_reentrant_dispatch():
            off_for_the_caller = torch._C._dispatch_tls_local_exclude_set()
        excluded -= _FUNCTIONALIZE - off_for_the_caller - included
    with torch._C._ForceDispatchKeyGuard(included, excluded):
        result = func(*args, **kwargs)
    if (place := _non_blocking_place(func)) is not None:
        _await_copy(place, args, kwargs, result)
    return result


def _enters_a_graph(args: tuple[Any, ...], device: Any) -> bool:
    """With Functionalize off, such a device makes a bare tensor, on which every view fails."""
    if not (isinstance(device, torch.device) and builds_graphs(device)):
        return False
    return all(leaf.is_cpu for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))


@functools.cache
def _non_blocking_place(func: Any) -> int | None:
    names = [argument.name for argument in func._schema.arguments]
    return names.index("non_blocking") if "non_blocking" in names else None


def _await_copy(place: int, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Host memory is read in place, so a copy from a device must have arrived by then."""
    if not kwargs.get("non_blocking", place < len(args) and args[place]):
        return
    leaves = tree_leaves((args, kwargs, result))
    devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}
    if len(devices) > 1:
        for device in devices - {torch.device("cpu")}:
            backend_of(device).synchronize()
