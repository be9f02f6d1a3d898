"""Host copies of tensors that have no storage to read, such as torchax's, which wrap JAX arrays.

The recorder is shown the copies. They alias as torch's own tensors would, and hold what the device
really has, so a write that never reaches the base of a view shows at the op that made it.
"""

import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from opdiff._capture.signatures import Signature


class _Mirror(NamedTuple):
    copy: torch.Tensor
    base: "weakref.ref[torch.Tensor] | None" = None


def is_mirrored(item: Any) -> bool:
    """A subclass that stands for a device of its own, rather than wrapping other tensors."""
    return (
        type(item) is not torch.Tensor
        and isinstance(item, torch.Tensor)
        and torch._C._dispatch_keys(item).has(torch._C.DispatchKey.Python)
        and torch._C._dispatch_keys(item).has(torch._C.DispatchKey.Meta)
        and not (is_traceable_wrapper_subclass(item) or hasattr(item, "fake_mode"))
        and str(item.device) not in ("cpu", "meta")
    )


class Mirrors:
    def __init__(self) -> None:
        self.exist = False
        self._mirrors = WeakIdKeyDictionary()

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
            self._add_views(func, arguments, source, list(results))
        return tree_map_only(is_mirrored, self._known, result)

    def _mirrored(self, item: Any) -> Any:
        return tree_map_only(is_mirrored, self._refresh, item)

    def _known(self, tensor: torch.Tensor) -> torch.Tensor:
        mirror: _Mirror | None = self._mirrors.get(tensor)
        return mirror.copy if mirror else self._refresh(tensor)

    def _refresh(self, tensor: torch.Tensor) -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):  # about a copy that the program never made
            now: torch.Tensor = torch.ops.aten._to_copy.default(tensor, device=torch.device("cpu"))
        if type(now) is not torch.Tensor:  # it has no host form, and is recorded as skipped
            return tensor
        now, self.exist = now.detach(), True
        mirror: _Mirror | None = self._mirrors.get(tensor)
        if mirror is None or (mirror.copy.shape, mirror.copy.dtype) != (now.shape, now.dtype):
            mirror = self._mirrors[tensor] = _Mirror(now.clone())
        elif not torch.equal(mirror.copy, now) and 0 not in mirror.copy.stride():
            mirror.copy.copy_(now)
        return mirror.copy

    def _refresh_with_bases(self, tensor: torch.Tensor | None) -> None:
        while tensor is not None:
            self._refresh(tensor)
            mirror: _Mirror | None = self._mirrors.get(tensor)
            tensor = mirror.base() if mirror and mirror.base else None

    def _add_views(
        self, func: Any, arguments: dict[str, Any], source: torch.Tensor, views: list[torch.Tensor]
    ) -> None:
        try:
            copies = tree_leaves(func(**tree_map_only(is_mirrored, self._known, arguments)))
        except RuntimeError:  # the device allows a view that these strides do not
            return
        for view, copy in zip(views, copies, strict=False):
            if view is not source:
                self._mirrors[view] = _Mirror(copy, weakref.ref(source))
