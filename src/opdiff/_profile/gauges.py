"""The memory in use at each mark, and the most that was in use since the mark before."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from opdiff._devices.backend import Backend, backend_of
from opdiff._profile import profiler

_MARK = "opdiff: mark"


class Reading(NamedTuple):
    level: int
    highest: int


class Gauge:
    """For a device that keeps no statistics. It gives no readings."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def mark(self) -> None:
        pass


class HostGauge(Gauge):
    """The CPU's allocator reports to the profiler, so a kernel's scratch memory counts too."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with profiler.profiling(memory=True) as finished:
            yield
        events = profiler.in_order(profiler.outermost_events(finished))
        sizes: dict[int, int] = {}  # the allocator's own totals go stale between profilers
        level = highest = 0
        for event in sorted(events, key=lambda event: event.start_time_ns):
            if allocation := profiler.host_allocation(event):
                address, size = allocation
                level -= sizes.pop(address, 0)
                if size > 0:
                    sizes[address] = size
                    level += size
                highest = max(highest, level)
            elif event.name == _MARK:
                self.readings.append(Reading(level, highest))
                highest = level

    def mark(self) -> None:
        with profiler.label(_MARK):
            pass


class AllocatorGauge(Gauge):
    """Over several devices, the peaks of each are added."""

    def __init__(self, backends: list[Backend]) -> None:
        super().__init__()
        self._backends = backends

    def mark(self) -> None:
        level = sum(backend.ask("memory_allocated") for backend in self._backends)
        highest = sum(backend.ask("max_memory_allocated") for backend in self._backends)
        self.readings.append(Reading(level, highest))
        for backend in self._backends:
            backend.ask("reset_peak_memory_stats")


def gauge_for(accelerators: list[torch.device]) -> Gauge:
    if not accelerators:
        profiler.refuse_inside_another()
        return HostGauge()
    backends = [backend_of(device) for device in accelerators]
    if any(backend.ask("max_memory_allocated") is None for backend in backends):
        return Gauge()
    return AllocatorGauge(backends)
