"""Starts torch's profiler, and reads its events. Its private parts are touched only here."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C._profiler import _EventType, _ExperimentalConfig
from torch.profiler import ProfilerActivity

from opdiff._errors import OpdiffError

Event = Any  # torch._C._profiler._ProfilerEvent
label = torch._C._profiler._RecordFunctionFast


def refuse_inside_another() -> None:
    """A second profiler would end the first, and lose what it holds."""
    ascend = sys.modules.get("torch_npu.profiler._profiler_path_creator")
    if (
        torch._C._autograd._profiler_enabled()
        or torch.autograd.profiler._is_profiler_enabled
        or (ascend and getattr(ascend.ProfPathCreator(), "is_prof_inited", False))
    ):
        raise OpdiffError(
            "Another profiler is already running, and torch allows only one at a time. "
            "Call this outside that profiler's `with` block."
        )


@contextlib.contextmanager
def profiling(*devices: ProfilerActivity, memory: bool = False) -> Iterator[Any]:
    # Read once, when the first profiler starts. Without it, each start and stop is logged.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    profiler = torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *devices],
        profile_memory=memory,
        experimental_config=_ExperimentalConfig(capture_overload_names=True),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        profiler.start()
    try:
        yield profiler
    finally:
        profiler.stop()


def outermost_events(profiler: Any) -> list[Event]:
    return list(profiler.profiler.kineto_results.experimental_event_tree())


def in_order(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        yield from in_order(event.children)


def is_op(event: Event) -> bool:
    return bool(event.tag == _EventType.TorchOp)


def host_allocation(event: Event) -> tuple[int, int] | None:
    """An address, and a size that is negative for a release."""
    if event.tag != _EventType.Allocation or event.extra_fields.device.type != "cpu":
        return None
    return event.extra_fields.ptr, event.extra_fields.alloc_size
