"""Puts back whatever a call changes: tensors, attributes, containers and random streams."""

import functools
import random
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from opdiff._devices.backend import backend_of
from opdiff._errors import OpdiffError

# How far to follow plain objects among the arguments: a cache, its layers, and their tensors.
_ARGUMENT_DEPTH = 3


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The strided tensors that hold its memory: a shard, or a sparse tensor's members."""
    if is_traceable_wrapper_subclass(tensor):
        members = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        for member in members:
            yield from dense_parts(member) if isinstance(member, Tensor) else ()
    elif tensor.layout == torch.sparse_coo:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from (tensor.crow_indices(), tensor.col_indices(), tensor.detach().values())
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from (tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values())
    elif tensor.is_nested:
        yield tensor.detach().values()
    elif tensor.layout == torch.strided:
        yield tensor


class Snapshot:
    """Copies are kept on the host, so that they add nothing to an accelerator's memory."""

    def __init__(self, modules: list[nn.Module], arguments: object) -> None:
        self.tensors: list[Tensor] = []
        self._undo: list[Callable[[], object]] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._seen: set[int] = set()
        self._keep(arguments, _ARGUMENT_DEPTH)
        self._keep(modules, 0)
        self._keep(torch.default_generator, 0)
        self._undo.append(functools.partial(random.setstate, random.getstate()))
        self._undo.append(functools.partial(np.random.set_state, np.random.get_state()))
        for device in self.accelerators:
            if (state := backend_of(device).ask("get_rng_state")) is not None:
                setter = getattr(torch, device.type).set_rng_state
                self._undo.append(functools.partial(setter, state, device))

    @property
    def accelerators(self) -> list[torch.device]:
        devices = dict.fromkeys(tensor.device for tensor in self.tensors)
        real = [device for device in devices if device.type != "meta"] or list(devices)
        return [device for device in real if device.type != "cpu"]

    def rewind(self) -> None:
        """To the state before the first call, but without gradients, which a call would add to."""
        for undo in self._undo:
            undo()
        for tensor, _ in self._gradients:
            tensor.grad = None

    def restore(self) -> None:
        self.rewind()
        for tensor, gradient in self._gradients:
            tensor.grad = gradient

    def _keep(self, item: Any, depth: int) -> None:
        if id(item) in self._seen:
            return
        members: list[Any] = []
        if isinstance(item, Tensor):
            self._keep_tensor(item)
        elif isinstance(item, torch.Generator):
            self._undo.append(functools.partial(item.set_state, item.get_state()))
        elif isinstance(item, nn.Module):
            self._keep_sharded(item)
            members, depth = [vars(item)], 0
        elif isinstance(item, dict | list | set | deque):
            members = list(item.values() if isinstance(item, dict) else item)
            before = dict(item) if isinstance(item, dict) else members
            self._undo.append(functools.partial(_refill, item, before))
        elif isinstance(item, tuple):
            members = list(item)
        elif isinstance(item, UserDict) or (depth and _is_plain_object(item)):
            members, depth = [vars(item)], max(depth - 1, 0)
        else:
            return
        self._seen.add(id(item))
        for member in members:
            self._keep(member, depth)

    def _keep_sharded(self, module: nn.Module) -> None:
        """FSDP remembers which parameters it has swapped in, so it must swap them back itself."""
        if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
            return
        if isinstance(module, fsdp.FullyShardedDataParallel):
            raise OpdiffError(
                "A FullyShardedDataParallel model cannot be put back as it was found. "
                "Profile it before it is wrapped, or shard it with fully_shard."
            )
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
            self._undo.insert(0, module.reshard)

    def _keep_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise OpdiffError(
                "The model has lazy parameters, which profiling would initialise. "
                "Call the model once first."
            )
        self.tensors.append(tensor)
        if tensor.is_leaf:
            self._gradients.append((tensor, tensor.grad))
        for part in dense_parts(tensor):
            if not part.is_meta and (part.untyped_storage().nbytes() or not part.numel()):
                copied = _unexpanded(part.data).to("cpu", copy=True)
                self._undo.append(functools.partial(_rewrite, part, part.data, copied))


def _is_plain_object(item: object) -> bool:
    return hasattr(item, "__dict__") and not (callable(item) or isinstance(item, ModuleType))


def _refill(container: Any, before: Any) -> None:
    """Only where it changed, since some containers refuse to be written."""
    if _identities(container) == _identities(before):
        return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(before)


def _identities(container: Any) -> list[int]:
    members = [*container, *container.values()] if isinstance(container, dict) else container
    return [id(member) for member in members]


def _unexpanded(tensor: Tensor) -> Tensor:
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _rewrite(tensor: Tensor, alias: Tensor, copied: Tensor) -> None:
    """Through `.data`, which autograd does not see. Only if changed: memory may be read-only."""
    with torch.inference_mode(tensor.is_inference()):
        if _place(tensor) != _place(alias):
            tensor.data = alias
        if not _is_same(_unexpanded(alias).cpu(), copied):
            _unexpanded(alias).copy_(copied)


def _is_same(now: Tensor, before: Tensor) -> bool:
    """By bits where possible, since NaN equals nothing."""
    if now.is_floating_point() and not now.is_neg():
        bits = getattr(torch, f"int{8 * now.element_size()}")
        now, before = now.view(bits), before.view(bits)
    return torch.equal(now, before)
