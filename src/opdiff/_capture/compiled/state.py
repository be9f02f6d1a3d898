"""Lets a graph run an extra time without a trace of it: on copies, and with the RNG put back."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from opdiff._capture.skipping import skip_reason
from opdiff._capture.wrappers import arrived, local_of, wrapped_like


def _over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=like.device)
    tensor.set_(storage, like.storage_offset(), like.size(), like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _copy_of_storage(tensor: Tensor) -> torch.UntypedStorage:
    """Through a tensor, since a device need not be able to clone a bare storage."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    flat = tensor.detach().as_strided((count,), (1,), 0)
    torch._C._set_conj(flat, False)
    torch._C._set_neg(flat, False)
    return flat.clone().untyped_storage()


class _Computed(torch.autograd.Function):
    """The same memory as a leaf, which unlike the leaf may be written in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        local = local_of(leaf)
        return wrapped_like(leaf, _over(local.untyped_storage(), local))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Copies:
    """Copies that keep strides and share memory as their originals do."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            members = [self(member) for member in item]
            return type(item)(*members) if hasattr(item, "_fields") else type(item)(members)
        if isinstance(item, dict):
            return type(item)({key: self(member) for key, member in item.items()})
        if not isinstance(item, Tensor):
            return item
        if skip_reason(local := arrived(item)):  # such as a sparse tensor, which has no one storage
            return item.detach().clone()
        if id(item) not in self._tensors:
            storage = local.untyped_storage()
            if storage._cdata not in self._storages:
                self._storages[storage._cdata] = storage, _copy_of_storage(local)
            leaf = copy = wrapped_like(item, _over(self._storages[storage._cdata][1], local))
            leaf.requires_grad_(item.requires_grad)
            if not item.is_leaf:
                with torch.enable_grad():
                    copy = _Computed.apply(leaf)  # type: ignore[no-untyped-call]
            self._tensors[id(item)] = item, copy, leaf
        return self._tensors[id(item)][1]

    def leaf(self, original: Tensor) -> Tensor:
        """Where the gradient of the original's copy ends up."""
        return self._tensors[id(original)][2]


class RandomState:
    """The generators of the CPU and of these devices, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = {d for d in devices if hasattr(getattr(torch, d.type, 0), "get_rng_state")}
        self._cpu = torch.get_rng_state()
        self._others = {d: getattr(torch, d.type).get_rng_state(d) for d in self.devices}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            getattr(torch, device.type).set_rng_state(state, device)

    def is_current(self) -> bool:
        now = RandomState(self.devices)
        same = (torch.equal(state, now._others[d]) for d, state in self._others.items())
        return torch.equal(self._cpu, now._cpu) and all(same)


@contextlib.contextmanager
def without_effect(devices: Iterable[torch.device]) -> Iterator[None]:
    """A graph may draw random numbers, switch gradients off, or save tensors through a hook."""
    random = RandomState(devices)
    with contextlib.ExitStack() as stack:
        stack.callback(random.restore)
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        stack.enter_context(torch._C._PreserveDispatchKeyGuard())
        top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # from 2.8 on
        if top is None or top(True) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
        yield


def _same(tensor: Tensor) -> Tensor:
    return tensor
