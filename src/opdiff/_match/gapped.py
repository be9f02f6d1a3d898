"""What can be compared of outputs that a custom op or outside code has written only in part."""

import dataclasses

import torch

from opdiff._evidence.distances import is_measurable
from opdiff._graph.graph import UNINITIALISED
from opdiff._ops.numbers import is_raw
from opdiff._trace import Value

_MOST_VIEWS = 16


def written_parts(left: Value, right: Value) -> list[tuple[Value, Value]]:
    """Their views that are written on both sides, and all elements that are known to be."""
    mine, theirs = (
        {
            (view.shape, view.strides, view.offset): view
            for view in value.views()
            if view.state == "initialised" and view.numel and is_measurable(view)
        }
        for value in (left, right)
    )
    found = [(view, theirs[place]) for place, view in mine.items() if place in theirs][:_MOST_VIEWS]
    both = left, right
    if any(v.skipped or v.state == UNINITIALISED or is_raw(v.dtype) for v in both):
        return found
    # A gap is stored as zeros, and may hide an element that was written with the bytes it held.
    is_gap = torch.zeros(left.shape, dtype=torch.bool)
    for value in (value for value in both if value.state != "initialised"):
        is_gap |= value.peek() == 0
    return [*found, (_without(left, is_gap), _without(right, is_gap))]


def _without(value: Value, is_gap: torch.Tensor) -> Value:
    tensor = torch.where(is_gap, torch.zeros((), dtype=value.dtype), value.peek()).contiguous()
    return dataclasses.replace(
        value,
        layout=dataclasses.replace(value.layout, strides=tensor.stride(), conj=False, neg=False),
        offset=0,
        storage_bytes=tensor.nbytes,
        content_hash=None,
        read_memory=tensor.flatten,
    )
