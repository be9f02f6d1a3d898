"""Follows a storage on an accelerator, which is never copied to the host only to be hashed."""

import torch

from opdiff._capture.memory import Memory, Span
from opdiff._trace.schema import NONE
from opdiff._trace.sketches import storage_checksum
from opdiff._trace.writer import TraceWriter


class DeviceMemory(Memory):
    _checksum: int | None = None  # stands in for the hash while the bytes are not stored

    def allocate(self, tensor: torch.Tensor) -> None:
        self._unwritten = True
        if not self._check_on_device(tensor):
            super().allocate(tensor)

    def store(self, tensor: torch.Tensor, writer: TraceWriter | None) -> None:
        if writer is None and self._check_on_device(tensor):
            self.buffer, self.has_content, self._sketched = NONE, True, None
        else:
            self._checksum = None
            super().store(tensor, writer)

    def store_change(self, tensor: torch.Tensor, before: Span, writer: TraceWriter | None) -> None:
        if writer is None:
            self.store(tensor, None)
        else:
            super().store_change(tensor, before, writer)

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if self._checksum is None or self.writes_under_way or not tensor.numel():
            return super().has_changed(tensor)
        return storage_checksum(tensor) != self._checksum

    def _check_on_device(self, tensor: torch.Tensor) -> bool:
        self._checksum = storage_checksum(tensor) if self.size else None
        return self._checksum is not None
