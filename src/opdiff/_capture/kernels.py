"""Runs an op's kernel as it would have run without a dispatch mode.

Inside a mode, torch switches off every dispatch key above it, and they stay off for the ops that
the kernel itself calls. A kernel would then lose its `conj()` calls, so that a complex `pinv` is
simply wrong, and a custom or composite op would escape autocast.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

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


class _Facts(NamedTuple):
    func: Any  # held, so that its id stays its own
    is_own_layer: bool  # any other op may be a part of one whose autocast rule has run
    autocast_passed_through: DispatchKeySet  # where there is a rule, it has switched autocast off
    non_blocking_place: int | None


_known: dict[int, _Facts] = {}  # by id, since an op is hashed in Python


def _learn(func: Any) -> _Facts:
    names = [argument.name for argument in func._schema.arguments]
    facts = _known[id(func)] = _Facts(
        func,
        func.namespace != "aten" or func.name() in _WHOLE_LAYERS,
        _key_set(key for key in _AUTOCAST if not func.has_kernel_for_dispatch_key(key)),
        names.index("non_blocking") if "non_blocking" in names else None,
    )
    return facts


def _off_for_the_caller() -> DispatchKeySet:
    with torch.overrides.enable_reentrant_dispatch():
        return torch._C._dispatch_tls_local_exclude_set()


def run_kernel(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keys: DispatchKeySet | None = None
) -> Any:
    """`keys` choose the kernel, in the place of the arguments and the thread's modes."""
    if (facts := _known.get(id(func))) is None:
        if isinstance(func, torch._ops.HigherOrderOperator):  # dispatched in Python, no key is off
            return func(*args, **kwargs)
        facts = _learn(func)
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
    included = torch._C._dispatch_tls_local_include_set()
    if facts.is_own_layer or torch.is_inference_mode_enabled():
        excluded -= facts.autocast_passed_through - _off_for_the_caller()
    if "device" in kwargs and _enters_a_graph(args, kwargs["device"]):
        excluded -= _FUNCTIONALIZE - _off_for_the_caller() - included
    with torch._C._ForceDispatchKeyGuard(included, excluded):
        result = func(*args, **kwargs) if keys is None else func.redispatch(keys, *args, **kwargs)
    if facts.non_blocking_place is not None:
        _await_copy(facts.non_blocking_place, args, kwargs, result)
    return result


def _enters_a_graph(args: tuple[Any, ...], device: Any) -> bool:
    """With Functionalize off, such a device makes a bare tensor, on which every view fails."""
    if not (isinstance(device, torch.device) and builds_graphs(device)):
        return False
    return all(leaf.is_cpu for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))


def _await_copy(place: int, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Host memory is read in place, so a copy from a device must have arrived by then."""
    if not kwargs.get("non_blocking", place < len(args) and args[place]):
        return
    leaves = tree_leaves((args, kwargs, result))
    devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}
    if len(devices) > 1:
        for device in devices - {torch.device("cpu")}:
            backend_of(device).synchronize()
