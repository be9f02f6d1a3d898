"""Follows a storage at the sketch level: hashed to notice writes, and never stored."""

import copy

import numpy as np
import torch

from opdiff._capture.memory import Memory, Span, byte_range
from opdiff._devices.backend import host_bytes
from opdiff._trace import schema
from opdiff._trace.sketches import Sketch, sketch_of, storage_checksum
from opdiff._trace.writer import Place, TraceWriter


class SketchedMemory(Memory):
    """Each op's outputs are sketched, and so is each other view that shows something new.

    A transpose or an expansion of sketched memory shows nothing new, and a reshape has the very
    same sketch. A slice is sketched once an op computes with it.
    """

    def __init__(self, serial: int, size: int, origin: Place | None) -> None:
        super().__init__(serial, size, origin)
        self._has_content = False
        self._forget_sketches()

    @property
    def has_content(self) -> bool:
        return self._has_content

    def duplicate(self) -> Memory:
        other = super().duplicate()
        assert isinstance(other, SketchedMemory)
        other._sketched, other._runs = copy.copy(self._sketched), copy.copy(self._runs)
        return other

    def store(self, tensor: torch.Tensor, writer: TraceWriter) -> None:
        self._digest, self._pages, self._has_content = self._hash_whole(tensor), None, True
        self._forget_sketches()

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if tensor.is_cpu or self.writes_under_way or not tensor.numel():
            return super().has_changed(tensor)
        return self._hash_whole(tensor) != self._digest

    def before_partial_write(self, tensors: list[torch.Tensor], writer: TraceWriter) -> Span | None:
        """The old bytes matter only where they show which elements a scatter initialises."""
        starts, ends = zip(*map(byte_range, tensors), strict=True)
        start, end = min(starts), max(ends)
        if self._unwritten is False:
            return start, np.broadcast_to(np.uint8(0), end - start)
        return start, host_bytes(tensors[0], start, end).copy()

    def store_change(self, tensor: torch.Tensor, before: Span, writer: TraceWriter) -> None:
        if self._pages is None:
            self.store(tensor, writer)
        else:
            self._rehash(tensor, before[0], before[0] + len(before[1]))
            self._has_content = True
            self._forget_sketches()

    def sketch(self, tensor: torch.Tensor, value: int, writer: TraceWriter, is_used: bool) -> None:
        if value in self._sketched or not tensor.numel():
            return
        extent = byte_range(tensor)
        is_run = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        sketch = self._runs.get((tensor.dtype, extent)) if is_run else None
        if sketch is None:
            spans_all = extent == (0, self.size) and tensor.nbytes >= self.size
            is_known = self._is_covered and (spans_all or tensor.nbytes > self.size)
            if not is_used or is_known or self.state_of(tensor) != schema.INITIALISED:
                return
            is_hashed = is_run and spans_all and tensor.is_cpu and self._pages is None
            sketch = sketch_of(tensor, self._digest if is_hashed else None)
            self._is_covered |= spans_all
            if is_run:
                self._runs[tensor.dtype, extent] = sketch
        self._sketched.add(value)
        writer.sketch(value, sketch)

    def _forget_sketches(self) -> None:
        self._sketched: set[int] = set()
        self._runs: dict[tuple[torch.dtype, tuple[int, int]], Sketch] = {}
        self._is_covered = False

    def _hash_whole(self, tensor: torch.Tensor) -> int:
        found = None if tensor.is_cpu else storage_checksum(tensor)
        return super()._hash_whole(tensor) if found is None else found
