"""Values held in memory, not in a trace, so that an op can be cut down and judged again."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdiff._graph.parts import Part
from opdiff._trace import Op, Value
from opdiff._trace.arguments import Slot, leaves, map_leaves, positions
from opdiff._trace.held import ALIGNMENT, held_in
from opdiff._trace.model import span


def _elements(value: Value) -> Tensor:
    """As they lie in memory, before any pending conjugation or negation."""
    if value.skipped or not value.numel:
        return torch.zeros(value.shape, dtype=value.dtype)
    return value.read_memory().as_strided(value.shape, value.strides, value.offset)


def _holding(value: Value, elements: Tensor, strides: Sequence[int]) -> Value:
    """The gaps are zeroed: they hold other tensors' data, which the user did not mean to share."""
    shape = tuple(elements.shape)
    offset = value.offset % ALIGNMENT if elements.numel() else 0
    memory = torch.zeros(offset + span(shape, strides), dtype=value.dtype)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    memory.as_strided(shape, strides, offset)[distinct].copy_(elements[distinct])
    layout = dataclasses.replace(value.layout, shape=shape, strides=tuple(strides), skipped=None)
    return held_in(memory, value, layout, offset)


def packed(value: Value) -> Value:
    """With the same strides, in memory of its own. One that was never written becomes zeros."""
    elements = _elements(value)
    return _holding(value, elements, elements.stride() if value.layout.skipped else value.strides)


def with_packed_inputs(op: Op) -> Op:
    return dataclasses.replace(op, input_values=tuple(map(packed, op.input_values)))


def narrowed(value: Value, dims: Sequence[int], start: int, length: int) -> Value:
    if not dims or value.layout.skipped:
        return value
    elements = _elements(value)
    for dim in dims:
        elements = elements.narrow(dim, start, length)
    return _holding(value, elements, _strides_like(value, elements.shape))


def _strides_like(value: Value, shape: Sequence[int]) -> list[int]:
    """For a smaller shape: the same order of dimensions, the same ones expanded, the same gaps."""
    strides = list(value.strides)
    old_extent = new_extent = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (value.strides[dim], value.shape[dim])):
        stride = value.strides[dim]
        if stride == 0:
            continue
        if value.shape[dim] == 1:
            strides[dim] = new_extent
            continue
        if stride < old_extent:  # windows that overlap, as `unfold` makes
            return list(value.strides)
        strides[dim] = new_extent if stride == old_extent else 2 * new_extent
        old_extent, new_extent = stride * value.shape[dim], strides[dim] * shape[dim]
    return strides


def only_member(part: Part) -> tuple[Op, dict[int, int]]:
    """An op over lists, on the part's tensors alone, and where each output has moved to."""
    op = part.op
    inputs = {old: new for new, old in enumerate(positions(part.arguments))}
    written = {before: after for before, after in op.written.items() if before in inputs}
    returned = list(leaves(op.returned))[part.member or 0 :][:1]
    kept = dict.fromkeys([*positions(returned), *written.values()])
    outputs = {old: new for new, old in enumerate(kept)}

    def moved(item: Any, places: dict[int, int]) -> Any:
        return Slot(places[item.position]) if isinstance(item, Slot) else item

    alone = dataclasses.replace(
        op,
        arguments=map_leaves(lambda item: moved(item, inputs), part.arguments),
        returned=[moved(item, outputs) for item in returned] if positions(returned) else None,
        written={inputs[before]: outputs[after] for before, after in written.items()},
        input_values=tuple(op.input_values[old] for old in inputs),
        output_values=tuple(op.output_values[old] for old in outputs),
    )
    return alone, outputs


def device_of(op: Op) -> str:
    """Where the op ran. Beside an accelerator's tensors it may take scalars on the CPU."""
    devices = (value.device for value in (*op.output_values, *op.input_values))
    return next((device for device in devices if device != "cpu"), "cpu")
