"""Reruns ops of one trace in float64, each reading what the rerun itself computed."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from opdiff._check.replay import CannotReplay, obstacle, replay
from opdiff._graph.parts import Part
from opdiff._ops.numbers import is_inexact, is_raw, wide_dtype
from opdiff._trace import Value, Version

OTHER_SHAPE = "replay gave another shape"


class Rerun:
    """Holds a float64 shadow of each storage that it has written. All else reads as recorded."""

    def __init__(self) -> None:
        self.shadows: dict[Version, tuple[torch.dtype, Tensor]] = {}

    def read(self, value: Value) -> Tensor:
        memory = self._shadow(value)
        return self._entering(value) if memory is None else value.window(memory)

    def has_computed(self, value: Value) -> bool:
        return value.version in self.shadows

    def substitute(self, value: Value, tensor: Tensor) -> None:
        """Let `tensor` stand in for a recorded value."""
        self._write(value, tensor.reshape(value.shape), None)

    def run(self, parts: Sequence[Part], wanted: Iterable[Value]) -> list[Tensor]:
        wanted = list(wanted)
        uses = Counter(value.version for part in parts for value in part.dependencies)
        uses.update(value.version for value in wanted)
        for part in parts:
            self.step(part)
            for value in part.dependencies:
                uses[value.version] -= 1
                if not uses[value.version]:
                    self.shadows.pop(value.version, None)
        return [self.read(value) for value in wanted]

    def step(self, part: Part) -> None:
        op = part.op
        try:
            outputs = self._compute(part)
        except CannotReplay as reason:
            outputs = self._instead(part, reason)
        earlier = {after: op.input_values[before] for before, after in op.written.items()}
        for position, tensor in outputs.items():
            self._write(op.output_values[position], tensor, earlier.get(position))

    def _compute(self, part: Part, *, has_garbage: bool = False) -> dict[int, Tensor]:
        op = part.op
        if reason := obstacle(op, has_garbage=has_garbage):
            raise CannotReplay(reason)
        outputs = self._replay(part)
        if any(tensor.shape != op.output_values[at].shape for at, tensor in outputs.items()):
            raise CannotReplay(OTHER_SHAPE)
        return outputs

    def _replay(self, part: Part) -> dict[int, Tensor]:
        return replay(part, self.read)

    def _instead(self, part: Part, reason: CannotReplay) -> dict[int, Tensor]:
        """The outputs of a part that cannot be replayed. Those left out read as recorded."""
        return {}

    def _entering(self, value: Value) -> Tensor:
        return value.peek()

    def _overwritten(self, value: Value, earlier: Value | None) -> Tensor:
        """A float64 storage of its own, with what a write of this value leaves as it was."""
        base = self._shadow(earlier) if earlier else None
        return (value.read_memory() if base is None else base).to(
            wide_dtype(value.dtype), copy=True
        )

    def _shadow(self, value: Value) -> Tensor | None:
        dtype, memory = self.shadows.get(value.version, (None, None))
        if dtype is None or memory is None or dtype == value.dtype:
            return memory
        if is_inexact(dtype) and dtype.to_real() == value.dtype.to_real():  # `view_as_real`
            return memory.view(wide_dtype(value.dtype))
        return None

    def _write(self, value: Value, tensor: Tensor, earlier: Value | None) -> None:
        if value.skipped or not value.numel or is_raw(value.dtype) or tensor.shape != value.shape:
            return
        if (memory := self._shadow(value)) is None:
            dtype = wide_dtype(value.dtype)
            if value.fills_storage and 0 not in value.strides:
                memory = torch.empty(value.storage_bytes // value.dtype.itemsize, dtype=dtype)
            else:
                memory = self._overwritten(value, earlier)
            self.shadows[value.version] = value.dtype, memory
        if value.layout.conj:
            tensor = tensor.conj()
        if value.layout.neg:
            tensor = tensor.neg()
        if tensor.untyped_storage() is memory.untyped_storage():
            tensor = tensor.clone()  # it may lie there in another order
        # An expanded dimension is one element in memory.
        once = tuple(slice(None if stride else 1) for stride in value.strides)
        memory.as_strided(value.shape, value.strides, value.offset)[once].copy_(tensor[once])
