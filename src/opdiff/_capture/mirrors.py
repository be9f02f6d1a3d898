"""Host copies of tensors that have no memory to read, such as those of `lazy`, XLA and torchax.

The recorder is shown the copies. They alias as torch's own tensors would, and hold what the device
really has, so a write that never reaches the base of a view shows at the op that made it.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from opdiff._capture.signatures import Signature
from opdiff._devices.backend import builds_graphs
from opdiff._trace.sketches import unobserved


class _Mirror(NamedTuple):
    copy: torch.Tensor
    base: "weakref.ref[torch.Tensor] | None" = None


def is_mirrored(item: Any) -> bool:
    """A tensor without memory on a device, or a subclass that stands for a device of its own."""
    if not isinstance(item, torch.Tensor) or (type(item) is torch.Tensor and item.is_cpu):
        return False
    keys = torch._C._dispatch_keys(item)
    if keys.has(DispatchKey.Python):
        return (
            keys.has(DispatchKey.Meta)
            and not (is_traceable_wrapper_subclass(item) or hasattr(item, "fake_mode"))
            and str(item.device) not in ("cpu", "meta")
        )
    if item.is_cpu or item.is_meta or item.is_nested or item.layout != torch.strided:
        return False
    return builds_graphs(item.device) or not torch._C._has_storage(item)


def _inner(tensor: torch.Tensor) -> torch.Tensor:
    """The program holds a wrapper, which turns views and writes into ops on immutable tensors."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._functionalize_sync(tensor)
    return torch._from_functional_tensor(tensor)


@functools.cache
def view_behind(func: Any) -> Any:
    """`aten.t` for `aten.t_copy`, which such a wrapper calls in its place. None for other ops."""
    if func is torch.ops.aten._unsafe_view.default:  # a view, although its schema denies it
        return func
    if torch.Tag.view_copy not in getattr(func, "tags", ()):
        return None
    name, overload = func._schema.name.removeprefix("aten::"), func._overloadname
    view = getattr(getattr(torch.ops.aten, name.removesuffix("_copy"), None), overload, None)
    return view if view is not None and view.is_view else None


def _same_bits(mine: torch.Tensor, theirs: torch.Tensor) -> bool:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        plain = tensor.resolve_conj().resolve_neg().contiguous()
        return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)

    kinds = {(type(tensor), tensor.is_cpu, tensor.shape, tensor.dtype) for tensor in (mine, theirs)}
    return len(kinds) == 1 and mine.is_cpu and torch.equal(bits(mine), bits(theirs))


class Mirrors:
    """`on_copy` hears of each new copy, and of the device that it stands for."""

    def __init__(self, on_copy: Callable[[torch.Tensor, str], None]) -> None:
        self.exist = False
        self._mirrors = WeakIdKeyDictionary()
        self._weights = WeakIdKeyDictionary()  # wrappers, and the copy that has each one's name
        self._on_copy = on_copy

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the recorder is shown for a tensor that the program holds."""
        inner = _inner(tensor) if is_mirrored(tensor) else tensor
        return self._known(inner) if is_mirrored(inner) else inner

    def of_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = self.of(tensor)
        if copy is not tensor and torch._is_functional_tensor(tensor):
            self._weights[tensor] = copy
        return copy

    def replaced_weights(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """A wrapper's update makes a new tensor. The caller must copy each new one into the old."""
        for weight, old in list(self._weights.items()):
            new = self.of(weight)
            if new is not old and (new.shape, new.dtype) == (old.shape, old.dtype):
                yield old, new
                self._mirrors[_inner(weight)] = _Mirror(old)

    def before(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments to record: the same dictionary, if they hold no such tensor."""
        for item in arguments.values():
            if any(map(is_mirrored, item)) if isinstance(item, list) else is_mirrored(item):
                return {name: self._mirrored(item) for name, item in arguments.items()}
        return arguments

    def after(self, func: Any, signature: Signature, arguments: dict[str, Any], result: Any) -> Any:
        """The result to record. It also brings the copies of written arguments up to date."""
        results = result if isinstance(result, list | tuple) else [result]
        if not (self._mirrors or any(map(is_mirrored, results))):
            return result
        written = tree_leaves([arguments.get(name) for name in signature.written_names(arguments)])
        for tensor in filter(is_mirrored, written):
            self._refresh_with_bases(tensor)
        source: Any = next(iter(arguments.values()), None)
        if signature.views and is_mirrored(source) and all(map(is_mirrored, results)):
            for view, copy in zip(results, self._views(func, arguments), strict=False):
                if view is not source:
                    self._mirrors[_inner(view)] = _Mirror(copy, weakref.ref(source))
        elif result is source and func is torch.ops.aten.copy.default:
            self._mirrors.pop(source, None)  # XLA overwrites this one, which no wrapper holds now
        return tree_map_only(is_mirrored, self._output, result)

    def _output(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Where other devices return None, `lazy` returns a tensor without a value."""
        copy = self._known(tensor)
        return None if not copy.is_cpu and builds_graphs(tensor.device) else copy

    def takes_as_views(self, view: Any, arguments: dict[str, Any], result: Any) -> bool:
        """Whether the copies in `result` hold just what `view` would show. They then become it."""
        results, views = tree_leaves(result), self._views(view, arguments)
        pairs = list(zip(views, map(self._fetch, results), strict=False))
        with unobserved():
            if len(views) != len(results) or not all(_same_bits(*pair) for pair in pairs):
                return False
        for tensor, copy in zip(results, views, strict=True):
            self._mirrors[_inner(tensor)] = _Mirror(copy)
        return True

    def _mirrored(self, item: Any) -> Any:
        return tree_map_only(is_mirrored, self._refresh, item)

    def _known(self, tensor: torch.Tensor) -> torch.Tensor:
        mirror: _Mirror | None = self._mirrors.get(_inner(tensor))
        return mirror.copy if mirror else self._refresh(tensor)

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """Or the tensor itself, if it has no value."""
        # A subclass makes the copy in Python, and a lazy device runs its graph for it.
        is_subclass = torch._C._dispatch_keys(tensor).has(DispatchKey.Python)
        with contextlib.nullcontext() if is_subclass else unobserved(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a copy that the program never made
            with contextlib.suppress(RuntimeError):
                tensor = torch.ops.aten._to_copy.default(_inner(tensor), device=torch.device("cpu"))
        return tensor

    def _refresh(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = _inner(tensor)
        if type(now := self._fetch(tensor)) is not torch.Tensor or not now.is_cpu:
            return tensor  # it has no host form, and is recorded as skipped
        mirror: _Mirror | None = self._mirrors.get(tensor)
        with unobserved():
            now, self.exist = now.detach(), True
            if mirror is None or (mirror.copy.shape, mirror.copy.dtype) != (now.shape, now.dtype):
                mirror = self._mirrors[tensor] = _Mirror(now.clone())
                self._on_copy(mirror.copy, str(tensor.device))
            elif not _same_bits(mirror.copy, now) and 0 not in mirror.copy.stride():
                mirror.copy.copy_(now)
        return mirror.copy

    def _refresh_with_bases(self, tensor: torch.Tensor | None) -> None:
        while tensor is not None:
            self._refresh(tensor)
            mirror: _Mirror | None = self._mirrors.get(tensor)
            tensor = mirror.base() if mirror and mirror.base else None

    def _views(self, func: Any, arguments: dict[str, Any]) -> list[torch.Tensor]:
        copies = tree_map_only(is_mirrored, self._known, arguments)
        try:
            with unobserved():
                return tree_leaves(func(**copies))
        except RuntimeError:  # the device allows a view that these strides do not
            return []
