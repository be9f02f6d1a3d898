"""Follows a storage on an accelerator without waiting for it at each op.

Its bytes are copied on the device and fetched later, and a checksum there stands in for the hash.
A device that cannot compute that checksum rightly is read at once, as the CPU is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opdiff._capture.backlog import MOST_BYTES
from opdiff._capture.memory import Memory, Span
from opdiff._devices.backend import backend_of, host_bytes
from opdiff._trace.schema import NONE, Bytes
from opdiff._trace.sketches import storage_checksum, unobserved
from opdiff._trace.writer import TraceWriter


class DeviceMemory(Memory):
    _checksum: torch.Tensor | None = None
    _is_known_to_differ = False

    def duplicate(self) -> Memory:
        self._backlog.settle()
        return super().duplicate()

    def _copy(self, tensor: torch.Tensor) -> Any:
        """It is fetched only if code outside the dispatcher writes here."""
        with unobserved():
            is_small = 0 < self.size <= MOST_BYTES
            snapshot = backend_of(tensor.device).snapshot(tensor) if is_small else None
            return super()._copy(tensor) if snapshot is None else snapshot

    def _garbage_on_host(self) -> Bytes:
        if isinstance(self._garbage, torch.Tensor):
            with unobserved():
                data = host_bytes(self._garbage, 0, self._garbage.nbytes)[: self.size]
            self._garbage = np.pad(data, (0, self.size - len(data)))
        return super()._garbage_on_host()

    def store(self, tensor: torch.Tensor, writer: TraceWriter | None) -> None:
        is_checked, snapshot = self._take_checksum(tensor), None
        if is_checked and writer and self.size <= MOST_BYTES and self.is_initialised:
            with unobserved():
                snapshot = backend_of(tensor.device).snapshot(tensor)
        if not is_checked or (writer and snapshot is None):
            return super().store(tensor, writer)
        self.buffer, self.has_content, self._sketched, self._patched_bytes = NONE, True, None, 0
        if snapshot is not None:
            self.buffer = self._backlog.buffer(snapshot, self.size, self._receive)
        return None

    def _receive(self, key: int, buffer: int) -> None:
        if self.buffer == key:
            self.buffer = buffer

    def store_change(self, tensor: torch.Tensor, before: Span, writer: TraceWriter | None) -> None:
        """A patch is made on the host, from the bytes before and after, so this does wait."""
        if writer is None or not self._backlog.settle():
            self.store(tensor, writer)
        else:
            super().store_change(tensor, before, writer)

    def _rehash(self, tensor: torch.Tensor, start: int, end: int) -> None:
        if not self._take_checksum(tensor):
            super()._rehash(tensor, start, end)

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if self._checksum is None or self.writes_under_way or not tensor.numel():
            return super().has_changed(tensor)
        if (now := self._checksum_now(tensor)) is None:
            return False
        with unobserved():
            return int(now) != int(self._checksum)

    @property
    def can_check_later(self) -> bool:
        """Memory from `empty` is what a Triton kernel fills, so that is always checked at once."""
        is_usual = self.is_initialised and not self._is_known_to_differ
        return is_usual and self._checksum is not None and not self.writes_under_way

    def check_later(self, tensor: torch.Tensor, on_change: Callable[[], None]) -> None:
        def note_change() -> None:
            self._is_known_to_differ = self._checksum is before
            on_change()

        if (before := self._checksum) is not None and (
            now := self._checksum_now(tensor)
        ) is not None:
            self._backlog.check(before, now, note_change)

    def _take_checksum(self, tensor: torch.Tensor) -> bool:
        # A flat view of a padded storage reaches past the elements, and nothing would refuse it.
        is_flat = self.size and not backend_of(tensor.device).has_private_format(tensor)
        self._checksum = storage_checksum(tensor) if is_flat else None
        self._checked_as, self._is_known_to_differ = tensor.dtype, False
        return self._checksum is not None

    def _checksum_now(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return storage_checksum(tensor, self._checked_as)

    def _sketch_of(self, tensor: torch.Tensor, *, is_whole: bool) -> Any:
        if self._checksum is None or tensor.nbytes > MOST_BYTES:
            return super()._sketch_of(tensor, is_whole=is_whole)
        with unobserved():
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        return self._backlog.sketch(copy)
