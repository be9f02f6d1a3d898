"""Follows which `nn.Module` is running, by its path in the outermost one."""

import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

_WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class ModulePath(NamedTuple):
    root: str
    path: str


OUTSIDE = ModulePath("", "")


class _Known(NamedTuple):
    module: weakref.ref[nn.Module]
    root: weakref.ref[nn.Module]
    path: ModulePath


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[int, nn.Module, ModulePath]] = []  # module's id, root, path


def walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules()`, without the segments that wrappers add."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield path, module
    for name, child in module.named_children():
        wraps = name in _WRAPPER_SEGMENTS or isinstance(module, _PARALLEL_WRAPPERS)
        yield from walk(child, path if wraps else f"{path}.{name}".removeprefix("."), seen)


def _owner_on_stack(module: nn.Module) -> nn.Module:
    """`generate` or a direct `forward` runs no hook, but its `self` is the root."""
    owner = module
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and any(owner is part for part in caller.modules()):
                owner = caller
        frame = frame.f_back
    return owner


class Modules:
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._running = _Running()

    def outside(self, depth: int) -> ModulePath | None:
        """The running module, not counting that many of the innermost ones."""
        calls = self._running.calls
        return calls[-1 - depth][2] if depth < len(calls) else None

    def enter(self, module: nn.Module) -> list[tuple[str, Tensor]]:
        """Returns the named parameters and buffers of a root that is seen for the first time."""
        calls = self._running.calls
        known = self._lookup(module)
        if calls:
            root = calls[-1][1]
        else:  # a checkpoint reruns a block with no module around it, so remember whose part it is
            earlier = known.root() if known else None
            root = _owner_on_stack(module if earlier is None else earlier)
        tensors = []
        if known is None or known.root() is not root:
            tensors = self._index(root)
            known = self._lookup(module)
        path = known.path if known and known.root() is root else self.outside(0)
        calls.append((id(module), root, path or OUTSIDE))
        return tensors

    def children(self) -> list[str]:
        """The paths just inside the outermost modules that have run."""
        paths = (known.path.path.partition(".")[0] for known in self._known.values())
        return list(filter(None, dict.fromkeys(paths)))

    def leave(self, module: nn.Module) -> ModulePath | None:
        """Returns the module's path if this ends an outermost call."""
        calls = self._running.calls
        for depth in reversed(range(len(calls))):
            if calls[depth][0] == id(module):
                path = calls[depth][2]
                del calls[depth:]
                return None if calls else path
        return None

    def _lookup(self, module: nn.Module) -> _Known | None:
        known = self._known.get(id(module))
        return known if known and known.module() is module else None

    def _index(self, root: nn.Module) -> list[tuple[str, Tensor]]:
        parts = list(walk(root, "", set()))
        name = next(type(part).__name__ for path, part in reversed(parts) if not path)
        tensors: list[tuple[str, Any]] = []
        for path, part in parts:
            known = _Known(weakref.ref(part), weakref.ref(root), ModulePath(name, path))
            self._known[id(part)] = known
            tensors += part.named_parameters(path, recurse=False)
            tensors += part.named_buffers(path, recurse=False)
        return [(name, tensor) for name, tensor in tensors if not nn.parameter.is_lazy(tensor)]
