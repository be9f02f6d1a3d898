"""Cuts an op into slabs: smaller ops that each give one block of its outputs."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from opdiff._check.replay import is_formula
from opdiff._evidence.chunking import Block, blocks, tiles
from opdiff._graph.parts import Part
from opdiff._ops import replayable, traits
from opdiff._trace import Value
from opdiff._trace.arguments import positions

Axes = tuple[int | None, ...]  # for each dimension of a tensor, the output's that it runs along


class Slab(NamedTuple):
    part: Part
    origin: tuple[int, ...]


class Cut(NamedTuple):
    """Only the first `free` dimensions of the output may be cut. `inputs` is by position."""

    part: Part
    free: int
    inputs: dict[int, Axes]
    terms: int = 0  # of a matmul

    def slabs(self, size: int) -> Iterator[Slab]:
        """Each has about `size` elements in its largest tensor, or else one row."""
        op, shape = self.part.op, self.part.output_values[0].shape
        every = tuple(range(len(shape)))
        for block in self._blocks(shape, size):
            inputs, outputs = list(op.input_values), list(op.output_values)
            for at, axes in self.inputs.items():
                inputs[at] = _narrowed(inputs[at], axes, block)
            for at in self.part.outputs:
                outputs[at] = _narrowed(outputs[at], every, block)
            smaller = dataclasses.replace(
                op, input_values=tuple(inputs), output_values=tuple(outputs)
            )
            origin = tuple(along.start for along in block) + (0,) * (len(shape) - self.free)
            yield Slab(Part(smaller, self.part.member, self.part.outputs, whole=self.part), origin)

    def _blocks(self, shape: tuple[int, ...], size: int) -> list[Block]:
        if not self.terms:
            return blocks(shape[: self.free], size // math.prod(shape[self.free :]))
        # Under eight columns, `as_rows` would merge rows.
        side = max(min(size // self.terms, math.isqrt(size)), 8)
        rows, columns = (min(side, length) for length in shape[-2:])
        matrices = size // max(rows * columns, max(rows, columns) * self.terms)
        return tiles(shape, [max(matrices, 1), rows, columns][-len(shape) :])


def cut_of(part: Part) -> Cut | None:
    """For elementwise ops, ops that work on each row alone, and matmuls."""
    op, outputs = part.op, part.output_values
    if is_formula(op) or not outputs or not (shape := outputs[0].shape) or 0 in shape:
        return None
    used = positions(part.arguments)
    inputs = {at: _broadcast(op.input_values[at], len(shape)) for at in used}
    free, terms = _free_dimensions(part), 0
    if factors := matmul_factors(part):
        *batch, row, column = range(free := len(shape))
        inputs |= {factors[0]: (*batch, row, None), factors[1]: (*batch, None, column)}
        terms = op.input_values[factors[0]].shape[-1]
    tensors = [(op.input_values[at], axes) for at, axes in inputs.items()]
    tensors += [(value, tuple(range(len(shape)))) for value in outputs]
    if free <= 0 or not all(_fits(value, axes, shape) for value, axes in tensors):
        return None
    return Cut(part, free, inputs, terms)


def matmul_factors(part: Part) -> tuple[int, int] | None:
    """Their positions, if it multiplies matrices or batches of them, and their shapes fit."""
    op = part.op
    names = replayable.FACTORS.get(traits.functional_name(op.name), ())
    found = positions([op.arguments.get(name) for name in names])
    if len(found) != 2 or len(part.outputs) != 1:
        return None
    left, right = (op.input_values[at].shape for at in found)
    is_sound = len(left) == len(right) in (2, 3) and left[:-2] + left[-1:] == right[:-1]
    is_sound = is_sound and left[-1] > 0 and part.output_values[0].shape == left[:-1] + right[-1:]
    return (found[0], found[1]) if is_sound else None


def _free_dimensions(part: Part) -> int:
    op, rank = part.op, len(part.output_values[0].shape)
    name = traits.functional_name(op.name)
    if traits.is_pointwise(op) or name in replayable.SAME_PLACE or part.member is not None:
        return rank
    if name not in replayable.ROW_WISE:
        return 0
    if isinstance(row := op.arguments.get("normalized_shape"), list):
        return rank - len(row)
    return dim % rank if isinstance(dim := op.arguments.get("dim"), int) else 0


def _broadcast(value: Value, rank: int) -> Axes:
    return tuple(range(rank - len(value.shape), rank))


def _fits(value: Value, axes: Axes, shape: tuple[int, ...]) -> bool:
    return len(value.shape) == len(value.strides) == len(axes) <= len(shape) and all(
        axis is None or size in (1, shape[axis])
        for size, axis in zip(value.shape, axes, strict=True)
    )


def _narrowed(value: Value, axes: Axes, block: Block) -> Value:
    shape, offset = list(value.shape), value.offset
    for dim, axis in enumerate(axes):
        if axis is not None and axis < len(block) and shape[dim] > 1:
            shape[dim] = block[axis].stop - block[axis].start
            offset += block[axis].start * value.strides[dim]
    layout = dataclasses.replace(value.layout, shape=tuple(shape))
    return dataclasses.replace(value, layout=layout, offset=offset)
