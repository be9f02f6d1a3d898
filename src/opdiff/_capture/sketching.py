"""Chooses which views of a storage that is not stored get a sketch."""

import copy

import torch

from opdiff._trace.sketches import Sketch

Extent = tuple[int, int]


class SketchedViews:
    """Of one storage, between two writes.

    Each op's outputs are sketched, and so is each other view that shows something new. A transpose
    or an expansion of sketched memory shows nothing new, and a reshape has the very same sketch.
    A slice is sketched once an op computes with it.
    """

    __slots__ = "is_covered", "runs", "values"

    def __init__(self) -> None:
        self.values: set[int] = set()
        self.runs: dict[tuple[torch.dtype, Extent], Sketch] = {}
        self.is_covered = False

    def duplicate(self) -> "SketchedViews":
        other = copy.copy(self)
        other.values, other.runs = set(self.values), dict(self.runs)
        return other
