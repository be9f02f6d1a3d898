"""The dispatch mode. There is one for each recorded thread."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opdiff._capture.kernels import run_kernel
from opdiff._capture.recorder import Recorder
from opdiff._capture.signatures import signature_of


class RecordingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, thread: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder
        self.thread = thread

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # `cond` compiles its branches to find what they close over, and fails if that is skipped.
        return True

    @contextlib.contextmanager
    def pushed(self) -> Iterator[None]:
        """`with mode:` also saves and restores process-wide flags, which threads would tangle."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            self._remove()

    def _remove(self) -> None:
        """The program may have entered modes of its own, and not left them yet."""
        if self not in _modes():
            return
        later = []
        while (mode := torch._C._pop_torch_dispatch_stack(None)) is not self:
            later.append(mode)
        for mode in reversed(later):
            torch._C._push_on_torch_dispatch_stack(mode)

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if is_tracing() or (signature := signature_of(func)) is None:
            return func(*args, **kwargs)
        if not self.recorder.is_open:
            return run_kernel(func, args, kwargs)
        arguments = signature.bind(args, kwargs)
        if correction := self.recorder.correction:
            corrected = correction.before(self.recorder.next_index, signature.name, arguments)
            if corrected is not arguments:
                args, kwargs, arguments = (), corrected, corrected
        call = self.recorder.begin(signature, arguments, self.thread)
        if call is None:
            return run_kernel(func, args, kwargs)
        try:
            result = run_kernel(func, args, kwargs)
        except BaseException:
            self.recorder.finish(call, None, raised=True)
            raise
        self.recorder.finish(call, result)
        return result


def is_tracing() -> bool:
    """Whether ops are running on fake tensors, to build a graph rather than to compute."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _modes() -> list[Any]:
    depths = range(torch._C._len_torch_dispatch_stack())
    return [torch._C._get_dispatch_stack_at(depth) for depth in depths]


def active_mode(recorder: Recorder) -> RecordingMode | None:
    """The mode that records the calling thread. There is none inside an op, such as `cond`."""
    for mode in _modes():
        if isinstance(mode, RecordingMode) and mode.recorder is recorder and recorder.is_open:
            return mode
    return None
