"""Follows one run from module to module, and notes what each saves for backward."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from opdiff._capture.compiled.dynamo import never_compile
from opdiff._capture.modules import walk
from opdiff._capture.naming import named_tensors
from opdiff._capture.patching import hide_global_hooks
from opdiff._profile.state import dense_parts

Shapes = list[list[int]]
_hooks: Any = torch.nn.modules.module


@dataclass(slots=True)
class Visit:
    """One call of a module. `first` and `last` number the marks at its entry and exit."""

    path: str
    module: nn.Module | None
    caller: "Visit | None"
    first: int
    last: int = 0
    seconds: float = 0.0
    saved_bytes: int = 0
    inputs: Shapes = field(default_factory=list)
    outputs: Shapes = field(default_factory=list)


def module_tree(roots: dict[str, nn.Module]) -> list[tuple[str, nn.Module]]:
    """A wrapper, such as torch.compile's, shares the path of what it wraps, and comes first."""
    seen: set[int] = set()
    return [part for name, root in roots.items() for part in walk(root, name, seen)]


def storage_of(tensor: Tensor) -> StorageWeakRef:
    """While it is held, no other storage can be mistaken for this one, yet the memory is free."""
    return StorageWeakRef(tensor.untyped_storage())


def shapes_of(item: object) -> Shapes:
    """A nested tensor has no shape, so its elements stand for it."""
    tensors = (tensor for _, tensor in named_tensors("", item))
    return [list((next(dense_parts(t)) if t.is_nested else t).shape) for t in tensors]


class Watch:
    """`mark` is called at each entry and exit. Timing is lighter without `details`."""

    def __init__(self, paths: dict[int, str], mark: Callable[[], None], *, details: bool) -> None:
        self.visits: list[Visit] = []
        self.saved_storages: dict[StorageWeakRef, int] = {}
        self._paths, self._mark, self._details = paths, mark, details
        self._parameters: set[StorageWeakRef] = set()
        self._open: list[Visit] = []
        self._marks = 0

    def run(self, call: Callable[[], Any], inputs: object) -> None:
        self.enter("", None, inputs)
        output = call()
        while self._open:
            self.leave(self._open[-1].module, {}, output)

    def saving(self, parameters: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        self._parameters = {storage_of(part) for t in parameters for part in dense_parts(t)}
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor)

    def enter_module(self, module: nn.Module, args: object) -> None:
        if (path := self._paths.get(id(module))) is not None:
            self.enter(path, module, args)

    def enter(self, path: str, module: nn.Module | None, args: object) -> None:
        visit = Visit(path, module, self._open[-1] if self._open else None, self._next_mark())
        if self._details:
            visit.inputs = shapes_of(args)
        self.visits.append(visit)
        self._open.append(visit)
        visit.seconds = -time.perf_counter()

    def leave(self, module: nn.Module | None, kwargs: object, output: object) -> None:
        if not self._open or self._open[-1].module is not module:
            return
        visit = self._open.pop()
        visit.last = self._next_mark()
        visit.seconds += time.perf_counter()
        if self._details:
            visit.inputs += shapes_of(kwargs)
            visit.outputs = shapes_of(output)

    def _next_mark(self) -> int:
        self._mark()
        self._marks += 1
        return self._marks - 1

    def _pack(self, tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        for part in () if isinstance(base, nn.Parameter) else dense_parts(tensor):
            if (storage := storage_of(part)) not in self._parameters:
                self._open[-1].saved_bytes += part.nbytes
                self.saved_storages[storage] = part.untyped_storage().nbytes()
        return tensor.detach()  # an output that held itself would never be freed


class Hooks:
    """Global ones: a module's own would change it, and turn off the fast path of some."""

    def __init__(self) -> None:
        self.watch: Watch | None = None
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for function in (Hooks._before, Hooks._after, Watch._pack):
            never_compile(function)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_hooks.register_module_forward_pre_hook(self._before))
            after = _hooks.register_module_forward_hook(
                self._after, with_kwargs=True, always_call=True
            )
            stack.enter_context(after)
            stack.callback(_hooks._global_forward_hooks_with_kwargs.pop, after.id, None)
            hide_global_hooks(stack)
            yield

    def _before(self, module: nn.Module, args: object) -> None:
        # Traced into a graph, a hook must leave nothing there: it would change what is saved.
        if not torch.compiler.is_compiling() and (watch := self._own_watch()):
            watch.enter_module(module, args)

    def _after(self, module: nn.Module, _args: object, *rest: object) -> None:
        """After an exception, torch passes no keyword arguments."""
        if not torch.compiler.is_compiling() and (watch := self._own_watch()):
            watch.leave(module, rest[:-1], rest[-1])

    def _own_watch(self) -> Watch | None:
        return self.watch if threading.get_ident() == self._thread else None
