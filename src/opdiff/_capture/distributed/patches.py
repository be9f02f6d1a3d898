"""What happens outside the dispatcher in a distributed job. Applied at its first collective."""

import contextlib
import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from opdiff._capture.distributed.flights import Flights
from opdiff._capture.mode import RecordingMode, active_mode, muted
from opdiff._capture.modules import OUTSIDE
from opdiff._capture.patching import replace
from opdiff._capture.places import Position, Scope
from opdiff._capture.quiet import pushed
from opdiff._capture.recorder import Recorder
from opdiff._capture.signatures import Signature
from opdiff._trace.schema import NONE

_FIRST_CALLBACK = 1 << 24  # as a thread's number, past those of real threads
_RESIZE = Signature("aten.resize_", "storage", allocates=True, may_draw=False)


def follow_waits(
    recorder: Recorder, stack: contextlib.ExitStack, after: Callable[[Any, int | None], None]
) -> None:
    wait: Callable[..., Any] = dist.Work.wait

    def recorded_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        mode = active_mode(recorder)
        with muted():  # gloo finishes some collectives here, with ops on buffers of its own
            result = wait(work, *args, **kwargs)
            if recorder.is_open:
                after(work, mode.thread if mode else None)
        return result

    replace(stack, dist.Work, "wait", recorded_wait)


def follow_callbacks(recorder: Recorder, stack: contextlib.ExitStack) -> None:
    """A future's callback, as in DDP's comm hooks, runs at once or later on the backend's thread.

    Either way it is recorded as a thread of its own, called from where it was attached.
    """
    numbers = itertools.count(_FIRST_CALLBACK)

    def recorded(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        caller, number = recorder.stack_at(sys._getframe(1)), next(numbers)
        module = recorder.modules.outside(0) or OUTSIDE

        def run(future: Any) -> Any:
            start = sys._getframe()

            def position() -> Position:
                return Position(recorder.stack_under(caller, _lines_below(start), None), module)

            with muted(), pushed(RecordingMode(recorder, number, Scope(NONE, position))):
                return callback(future)

        return run

    def attaching(attach: Any) -> Callable[..., Any]:
        return lambda future, then: attach(future, recorded(then) if recorder.is_open else then)

    for name in ("then", "add_done_callback"):
        replace(stack, torch._C.Future, name, attaching(getattr(torch._C.Future, name)))


def _lines_below(start: FrameType) -> list[tuple[str, int, str]]:
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not start:
        lines.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return lines[::-1]


def follow_resizes(recorder: Recorder, stack: contextlib.ExitStack, flights: Flights) -> None:
    """FSDP frees a parameter's storage and allocates it again, which leaves garbage in it."""
    resize = torch.UntypedStorage.resize_

    def whole(storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def recorded_resize(storage: torch.UntypedStorage, size: int) -> Any:
        if (mode := active_mode(recorder)) is None or size == storage.nbytes():
            return resize(storage, size)
        with muted(), torch._C.DisableTorchFunction():
            flights.before_use([whole(storage)], mode.thread)
            result = resize(storage, size)
            if call := recorder.begin(_RESIZE, {"size": [size]}, mode.thread, None):
                recorder.finish(call, whole(storage))
        return result

    stack.callback(delattr, torch.UntypedStorage, "resize_")  # it is inherited
    torch.UntypedStorage.resize_ = recorded_resize  # type: ignore[method-assign,assignment]


def follow_rebuilds(
    stack: contextlib.ExitStack, around: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    owner = torch._C._distributed_c10d.Reducer
    rebuild = owner._rebuild_buckets

    def recorded_rebuild(reducer: Any) -> Any:
        with around():
            return rebuild(reducer)

    replace(stack, owner, "_rebuild_buckets", recorded_rebuild)
