"""What the trace is still owed. An accelerator's part is fetched once for a whole block of ops."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from opdiff._capture.sketching import Batches, OwedSketch
from opdiff._devices.backend import backend_of
from opdiff._trace.schema import NONE
from opdiff._trace.sketches import fetched, sketches_of, unobserved
from opdiff._trace.writer import TraceWriter

# Of copies on the device. A larger tensor is waited for, which is little beside reading it.
MOST_BYTES = 64 << 20


class _OwedBuffer(NamedTuple):
    snapshot: Tensor
    size: int
    on_arrival: Callable[[int, int], None]  # gets the key that stood in, and the buffer


class _Check(NamedTuple):
    checksums: tuple[Tensor, Tensor]
    on_change: Callable[[], None]


class Backlog:
    def __init__(self, writer: TraceWriter) -> None:
        self.batches = Batches(writer)
        self._writer = writer
        self._buffers: list[_OwedBuffer] = []
        self._sketches: list[tuple[Tensor, OwedSketch]] = []
        self._checks: list[_Check] = []
        self._devices: set[torch.device] = set()
        self._bytes = 0
        writer.settle = lambda: self.settle(with_checks=True)

    def buffer(self, snapshot: Tensor, size: int, on_arrival: Callable[[int, int], None]) -> int:
        """Returns a key that stands for the buffer until then."""
        self._make_room(snapshot)
        self._buffers.append(_OwedBuffer(snapshot, size, on_arrival))
        self._writer.promised_bytes += size
        return NONE - len(self._buffers)

    def sketch(self, snapshot: Tensor) -> OwedSketch:
        self._make_room(snapshot)
        self._sketches.append((snapshot, owed := OwedSketch()))
        return owed

    def check(self, before: Tensor, now: Tensor, on_change: Callable[[], None]) -> None:
        self._checks.append(_Check((before, now), on_change))

    def settle(self, *, with_checks: bool = False) -> bool:
        """Not while a graph is being captured, when waiting for the device is an error.

        Checks wait for the end of the block, by when the ops that they concern have their rows.
        """
        if with_checks:
            self.batches.settle()
            self._devices |= {check.checksums[0].device for check in self._checks}
        if not self._devices:
            return True
        if any(backend_of(device).is_capturing() for device in self._devices):
            return False
        with unobserved():
            while self._devices:  # the copies may be on any of their streams
                backend_of(self._devices.pop()).synchronize()
            self._settle_buffers()
            self._settle_sketches()
            if with_checks:
                self._settle_checks()
        self._bytes = self._writer.promised_bytes = 0
        return True

    def _make_room(self, snapshot: Tensor) -> None:
        if self._bytes + snapshot.nbytes > MOST_BYTES:
            self.settle()
        self._bytes += snapshot.nbytes
        self._devices.add(snapshot.device)

    def _settle_buffers(self) -> None:
        owed, self._buffers, arrived = self._buffers, [], {}
        copies = fetched([each.snapshot for each in owed])
        for count, (each, copy) in enumerate(zip(owed, copies, strict=True), 1):
            data = copy.view(torch.uint8).numpy()[: each.size]
            if len(data) < each.size:  # a private format pads its storage
                data = np.pad(data, (0, each.size - len(data)))
            arrived[NONE - count] = self._writer.buffer(data, xxhash.xxh3_128_intdigest(data.data))
            each.on_arrival(NONE - count, arrived[NONE - count])
        self._writer.assign_buffers(arrived)

    def _settle_sketches(self) -> None:
        owed, self._sketches = self._sketches, []
        for (_, each), sketch in zip(owed, sketches_of([copy for copy, _ in owed]), strict=True):
            each.settle(sketch, self._writer)

    def _settle_checks(self) -> None:
        checks, self._checks = self._checks, []
        sums = iter(fetched([total for check in checks for total in check.checksums]))
        for check in checks:
            if int(next(sums)) != int(next(sums)):
                check.on_change()
