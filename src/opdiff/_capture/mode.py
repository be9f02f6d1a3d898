"""The dispatch mode. There is one for each recorded thread."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opdiff._capture.allocations import run_watched
from opdiff._capture.following import SELECTIONS
from opdiff._capture.kernels import run_kernel
from opdiff._capture.mirrors import view_behind
from opdiff._capture.places import Scope
from opdiff._capture.quiet import QuietMode, set_modes, user_modes
from opdiff._capture.recorder import Recorder
from opdiff._capture.signatures import Signature, signature_of
from opdiff._trace.sketches import unobserved

ORDINARY = object()
_ONLY_PLAIN = (torch.Tensor,), (torch.nn.Parameter,)
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_mode_of, _has_function_mode = torch._C._get_dispatch_mode, torch._C._is_torch_function_mode_enabled


class RecordingMode(QuietMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's wrapper for that costs a tenth of a small op's time. `hooks` tells Dynamo instead.
        return False

    def __init__(self, recorder: Recorder, thread: int, scope: Scope | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder
        self.thread = thread
        self.scope = scope
        self.made: list[weakref.ref[torch.Tensor]] | None = None  # inside `opdiff.opaque`

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _mode_of(_FAKE) is not None or (signature := signature_of(func)) is None:
            return func(*args, **kwargs)
        recorder, distributed = self.recorder, self.recorder.distributed
        if types and types in _ONLY_PLAIN:  # `detach` names a tensor's class even then
            types = ()
        if recorder.is_open and (types or distributed.is_in_use or signature.kind == "collective"):
            result = distributed.dispatch(self, func, signature, types, args, kwargs)
            if result is not ORDINARY:
                return result
        if types or recorder.mirrors.exist or recorder.intervenes or self.made is not None:
            return self._dispatch_with_care(func, signature, args, kwargs)
        if recorder.is_filtered and not self.scope and recorder.leaves_out(signature):
            return run_kernel(func, args, kwargs)
        if _leaves_the_host(args, kwargs):
            return self._dispatch_with_care(func, signature, args, kwargs)
        is_quick = signature.is_ordinary and recorder.takes_short_cuts and not self.scope
        if is_quick and not _has_function_mode():
            call, result = recorder.run_ordinary(func, signature, args, kwargs, self.thread)
        else:
            call = recorder.begin(signature, kwargs, self.thread, self.scope, args)
            try:
                result = self._run(signature, func, args, kwargs)
            except BaseException:
                recorder.finish(call, None, raised=True)
                raise
        if call is not None:
            is_tensor = type(result) is torch.Tensor
            shown = result if is_tensor else recorder.mirrors.after(func, signature, {}, result)
            recorder.finish(call, shown)
        return result

    def _run(self, signature: Signature, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if signature.is_custom and self.recorder.is_open:
            return run_watched(func, args, kwargs, self.recorder.note_inside)
        return run_kernel(func, args, kwargs)

    def write_back_weights(self) -> None:
        """As on other devices, an optimizer's step then updates the memory that has the name."""
        copy, recorder = torch.ops.aten.copy_.default, self.recorder
        for pair in recorder.mirrors.replaced_weights():
            with unobserved():
                signature = signature_of(copy)
                assert signature is not None
                call = recorder.begin(signature, {}, self.thread, None, pair)
                recorder.finish(call, copy(*pair))

    def _dispatch_with_care(
        self, func: Any, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """With devices or subclasses, inside `opdiff.opaque`, or where an option changes ops."""
        recorder, arguments = self.recorder, signature.bind(args, kwargs)
        if recorder.correction and recorder.is_open:
            corrected = recorder.correction.before(recorder.next_index, signature.name, arguments)
            if corrected is not arguments:
                args, kwargs, arguments = (), corrected, corrected
        shown = recorder.mirrors.before(arguments) if recorder.is_open else arguments
        if shown is not arguments and (view := view_behind(func)):
            result = run_kernel(func, args, kwargs)
            if recorder.mirrors.takes_as_views(view, arguments, result):
                signature = signature_of(view) or signature
            call = recorder.begin(signature, shown, self.thread, self.scope)
            recorder.finish(call, tree_map_only(torch.Tensor, recorder.mirrors.of, result))
            return result
        call = recorder.begin(signature, shown, self.thread, self.scope)
        try:
            if recorder.synced:
                result = recorder.synced.run(signature, func, args, kwargs, self._run)
            else:
                result = self._run(signature, func, args, kwargs)
        except BaseException:
            recorder.finish(call, None, raised=True)
            raise
        if call is not None:
            recorder.finish(call, recorder.mirrors.after(func, signature, arguments, result))
        if self.made is not None:
            self.made += (
                weakref.ref(t) for t in tree_leaves(result) if isinstance(t, torch.Tensor)
            )
        if call and signature.name in SELECTIONS and self.scope is None and not signature.writes:
            return recorder.follow(call, arguments, result)
        return result


def _leaves_the_host(args: Iterable[Any], kwargs: dict[str, Any]) -> bool:
    for item in args:
        if isinstance(item, torch.Tensor):
            if not item.is_cpu:
                return True
        elif (
            type(item) is list and item and type(item[0]) is not int and _leaves_the_host(item, {})
        ):
            return True
    if not kwargs:
        return False
    is_elsewhere = getattr(kwargs.get("device"), "type", "cpu") != "cpu"
    return is_elsewhere or _leaves_the_host(kwargs.values(), {})


def active_mode(recorder: Recorder | None = None) -> RecordingMode | None:
    """The mode that records the calling thread. There is none inside an op or a compiled graph."""
    for depth in range(torch._C._len_torch_dispatch_stack()):
        mode = torch._C._get_dispatch_stack_at(depth)
        is_open = isinstance(mode, RecordingMode) and mode.scope is None and mode.recorder.is_open
        if is_open and recorder in (None, mode.recorder):
            return mode  # type: ignore[no-any-return]
    return None


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Ops take the path that they take without a recording."""
    modes = user_modes()
    swap_for_this_node(None)
    try:
        yield
    finally:
        set_modes(modes)


def swap_for_this_node(replacement: TorchDispatchMode | None) -> None:
    """In a hook of an autograd node. Autograd itself puts the modes back before the next node."""
    others = [mode for mode in user_modes() if not isinstance(mode, RecordingMode)]
    set_modes([*others, replacement] if replacement else others)
