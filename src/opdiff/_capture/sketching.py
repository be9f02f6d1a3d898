"""Chooses which views of a storage that is not stored get a sketch, and batches the small ones."""

import copy
from typing import Any

import torch

from opdiff._trace.sketches import Sketch, sketches_of_rows
from opdiff._trace.writer import TraceWriter

Extent = tuple[int, int]
BATCHED = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_BATCH_BYTES = 1 << 18  # to stay in the cache


class OwedSketch:
    """Of a copy that waits for its turn, and the values that are to have it."""

    __slots__ = "sketch", "values"

    def __init__(self) -> None:
        self.sketch: Sketch | None = None
        self.values: list[int] = []

    def settle(self, sketch: Sketch, writer: TraceWriter) -> None:
        self.sketch = sketch
        for value in self.values:
            writer.sketch(value, sketch)


class Batches:
    """Projecting a small tensor alone takes several times as long as the op that made it."""

    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer
        self._waiting: dict[tuple[torch.dtype, int], tuple[bytearray, list[int], list[Any]]] = {}

    def add(self, data: Any, dtype: torch.dtype, digest: int) -> OwedSketch:
        """`data` are a contiguous tensor's bytes, and `digest` their hash."""
        if (batch := self._waiting.get(key := (dtype, len(data)))) is None:
            batch = self._waiting[key] = bytearray(), [], []
        copies, digests, owed = batch
        copies += data
        digests.append(digest)
        owed.append(new := OwedSketch())
        if len(copies) >= _BATCH_BYTES:
            self._settle(key)
        return new

    def settle(self) -> None:
        for key in list(self._waiting):
            self._settle(key)

    def _settle(self, key: tuple[torch.dtype, int]) -> None:
        copies, digests, owed = self._waiting.pop(key)
        for each, sketch in zip(owed, sketches_of_rows(copies, key[0], digests), strict=True):
            each.settle(sketch, self._writer)


class SketchedViews:
    """Of one storage, between two writes.

    Each op's outputs are sketched, and so is each other view that shows something new. A transpose
    or an expansion of sketched memory shows nothing new, and a reshape has the very same sketch.
    A slice is sketched once an op computes with it.
    """

    __slots__ = "is_covered", "runs", "values"

    def __init__(self) -> None:
        self.values: set[int] = set()
        self.runs: dict[tuple[torch.dtype, Extent], Sketch | OwedSketch] = {}
        self.is_covered = False

    def duplicate(self) -> "SketchedViews":
        other = copy.copy(self)
        other.values, other.runs = set(self.values), dict(self.runs)
        return other
