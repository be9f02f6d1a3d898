"""Reruns a stretch of one trace in float64, each op reading what the rerun itself computed."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from opdiff._judge.budget import shaken
from opdiff._judge.replay import CannotReplay, Part, obstacle, replay
from opdiff._ops import tables, traits
from opdiff._ops.choices import POOLS
from opdiff._ops.numbers import is_inexact, wide_dtype
from opdiff._trace import Op, Value, Version


class Rerun:
    """Holds a float64 shadow of each storage that it has written. All else reads as recorded.

    Args:
        noise: relative noise on every value that enters the rerun from the recording.
        adjust: applied to each output, with its part and its recorded value.
        unscaled: leave out `GradScaler`'s scaling, which the other side may not have.
        keep_kinks: let backward ops see the ReLU masks and pooling indices as recorded. One that
            flips near a tie changes the gradient abruptly, yet nothing is wrong with it.
    """

    def __init__(
        self,
        *,
        noise: float = 0.0,
        adjust: Callable[[Part, Value, Tensor], Tensor] | None = None,
        unscaled: bool = False,
        keep_kinks: bool = False,
    ) -> None:
        self.as_recorded: list[Op] = []  # the ops that could not be replayed
        self.flipped: list[Op] = []  # those whose integers or booleans came out differently
        self._noise, self._adjust, self._unscaled = noise, adjust, unscaled
        self._keep_kinks = keep_kinks
        self._shadows: dict[Version, tuple[torch.dtype, Tensor]] = {}

    def read(self, value: Value) -> Tensor:
        if (memory := self._shadow(value)) is not None:
            return value.window(memory)
        return self._entering(value, value.peek())

    def has_computed(self, value: Value) -> bool:
        return value.version in self._shadows

    def substitute(self, value: Value, tensor: Tensor) -> None:
        """Let `tensor` stand in for a recorded value."""
        self._write(value, self._entering(value, tensor.reshape(value.shape)), None)

    def run(self, parts: Sequence[Part], wanted: Iterable[Value]) -> list[Tensor]:
        wanted = list(wanted)
        uses = Counter(value.version for part in parts for value in part.dependencies)
        uses.update(value.version for value in wanted)
        for part in parts:
            self.step(part)
            for value in part.dependencies:
                uses[value.version] -= 1
                if not uses[value.version]:
                    self._shadows.pop(value.version, None)
        return [self.read(value) for value in wanted]

    def _entering(self, value: Value, tensor: Tensor) -> Tensor:
        return shaken(tensor, self._noise, value.serial, value.dtype) if self._noise else tensor

    def step(self, part: Part) -> None:
        op = part.op
        try:
            outputs = self._compute(part)
        except CannotReplay:
            self.as_recorded.append(op)
            return
        earlier = {after: op.input_values[before] for before, after in op.written.items()}
        for position, tensor in outputs.items():
            value = op.output_values[position]
            # A pool's index flips all the time, while the maximum that it picks hardly moves.
            decides = not is_inexact(value.dtype) and op.name not in POOLS
            if decides and not torch.equal(tensor.to(value.dtype), value.peek()):
                self.flipped.append(op)
            if self._adjust and is_inexact(value.dtype):
                tensor = self._adjust(part, value, tensor)
            self._write(value, tensor, earlier.get(position))

    def _compute(self, part: Part) -> dict[int, Tensor]:
        op = part.op
        if self._unscaled and (traits.is_loss_scaling(op) or traits.is_unscaling(op)):
            return {position: self.read(part.inputs[0]) for position in part.outputs}
        if self._unscaled and "grad_scale" in op.arguments:  # a fused optimizer unscales for itself
            op = dataclasses.replace(op, arguments={**op.arguments, "grad_scale": None})
            part = dataclasses.replace(part, op=op)
        if reason := obstacle(op):
            raise CannotReplay(reason)
        kinks = [value for name in tables.KINKS.get(op.name, ()) for value in op.values_of(name)]
        frozen = {value.serial for value in kinks if self._keep_kinks}
        outputs = replay(part, lambda v: v.peek() if v.serial in frozen else self.read(v))
        if any(tensor.shape != op.output_values[at].shape for at, tensor in outputs.items()):
            self.flipped.append(op)
            raise CannotReplay("replay gave another shape")
        return outputs

    def _shadow(self, value: Value) -> Tensor | None:
        dtype, memory = self._shadows.get(value.version, (None, None))
        if dtype is None or memory is None or dtype == value.dtype:
            return memory
        if is_inexact(dtype) and dtype.to_real() == value.dtype.to_real():  # `view_as_real`
            return memory.view(wide_dtype(value.dtype))
        return None

    def _write(self, value: Value, tensor: Tensor, earlier: Value | None) -> None:
        if value.skipped or not value.numel:
            return
        if (memory := self._shadow(value)) is None:
            dtype = wide_dtype(value.dtype)
            if value.fills_storage and 0 not in value.strides:
                memory = torch.empty(value.storage_bytes // value.dtype.itemsize, dtype=dtype)
            else:
                base = self._shadow(earlier) if earlier else None
                memory = (value.read_memory() if base is None else base).to(dtype, copy=True)
            self._shadows[value.version] = value.dtype, memory
        if value.layout.conj:
            tensor = tensor.conj()
        if value.layout.neg:
            tensor = tensor.neg()
        # An expanded dimension is one element in memory.
        once = tuple(slice(None if stride else 1) for stride in value.strides)
        memory.as_strided(value.shape, value.strides, value.offset)[once].copy_(tensor[once])
