"""Collectives that have been issued, and whose results have yet to be recorded.

A collective lands, and gets its record, when the program has waited for it or first uses its
result. That is the same point in every run, however long the other ranks take.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from opdiff._capture.calls import Call
from opdiff._capture.memory import byte_range
from opdiff._capture.recorder import Recorder
from opdiff._capture.skipping import skip_reason

_Extent = tuple[int, int, int]  # a storage, and a range of its bytes
_MOST_IN_FLIGHT = 1024  # each keeps its tensors alive


def _extents(tensors: list[torch.Tensor]) -> list[_Extent]:
    """A sparse tensor stands for itself, since a collective replaces its storages."""
    return [
        (t._cdata, 0, 1) if skip_reason(t) else (t.untyped_storage()._cdata, *byte_range(t))
        for t in tensors
    ]


@dataclass(eq=False)
class Flight:
    """`fresh` are the tensors that it returned, as against those that it was given to fill."""

    call: Call
    filled: list[torch.Tensor]
    fresh: list[torch.Tensor]
    work: Any
    only_sends: bool  # as the root of a broadcast, which may go on reading its tensor
    shares_storage: bool = False
    on_landing: list[Callable[[], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.extents = _extents(self.filled + self.fresh)

    def has_finished(self) -> bool:
        """Without an error. A future's callbacks run just before its work counts as completed."""
        if self.work is None:
            return False
        try:
            future = self.work.get_future()
        except RuntimeError:  # a receive has none
            return bool(self.work.is_completed())
        try:
            return bool(future.done() and future.value() is not None)
        except RuntimeError:
            return False


class Flights:
    def __init__(self, recorder: Recorder) -> None:
        self.waiting: list[Flight] = []
        self._recorder = recorder
        self._lock = threading.RLock()

    def add(self, flight: Flight, thread: int) -> None:
        with self._lock:
            for other in self._sharing(flight.extents):
                flight.shares_storage = other.shares_storage = True
            self.waiting.append(flight)
            if len(self.waiting) > _MOST_IN_FLIGHT and self.waiting[0].has_finished():
                self._land(self.waiting[0], thread)

    def holding(self, tensors: list[torch.Tensor]) -> Flight | None:
        """One that writes to the storage of any of these."""
        with self._lock:
            return next(iter(self._sharing(_extents(tensors))), None)

    def before_use(self, tensors: list[torch.Tensor], thread: int) -> None:
        """On an accelerator the stream has waited by now, and is read in its own order."""
        with self._lock:
            for flight in self._overlapping(_extents(tensors)):
                is_on_host = flight.work is not None and all(t.is_cpu for t in flight.filled)
                if is_on_host and not (flight.only_sends or flight.has_finished()):
                    name = flight.call.signature.name
                    text = f"the program used the result of {name} before that had finished"
                    self._recorder.note("doubt", {"text": text})
                self._land(flight, thread)

    def after_waiting(self, tensors: list[torch.Tensor], work: Any, thread: int) -> None:
        with self._lock:
            awaited = [each for each in self.waiting if work is not None and each.work is work]
            for flight in awaited or self._overlapping(_extents(tensors)):
                self._land(flight, thread)

    def settle(self) -> None:
        """At the end. What is still under way is left out, since waiting might never end."""
        with self._lock:
            for flight in list(self.waiting):
                if flight.has_finished():
                    self._land(flight, 0)
            if names := ", ".join(sorted({each.call.signature.name for each in self.waiting})):
                text = f"Collectives that failed or were never waited for are left out: {names}"
                self._recorder.note("remark", {"text": text})
            self.waiting.clear()

    def _sharing(self, extents: list[_Extent]) -> list[Flight]:
        storages = {storage for storage, _, _ in extents}
        return [f for f in self.waiting if any(each[0] in storages for each in f.extents)]

    def _overlapping(self, extents: list[_Extent]) -> list[Flight]:
        found = []
        for flight in self._sharing(extents):
            pairs = ((a, b) for a in extents for b in flight.extents if a[0] == b[0])
            if any(a[1] < b[2] and b[1] < a[2] for a, b in pairs):
                found.append(flight)
            else:
                flight.shares_storage = True
        return found

    def _land(self, flight: Flight, thread: int) -> None:
        """In the sequence of the thread that needs it, where its place does not depend on time."""
        self.waiting.remove(flight)
        call = flight.call
        call.where = call.where._replace(place=call.where.place._replace(thread=thread))
        for write in call.pending if flight.shares_storage else ():
            write.before = None  # what was stored meanwhile may hold some of the result already
        self._recorder.finish(call, flight.fresh or flight.filled)
        for callback in flight.on_landing:
            callback()
