"""A run's twin: the same run in exact arithmetic, in memory that follows its live tensors."""

import copy
import dataclasses
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opdiff._check.budget import shaken
from opdiff._check.replay import CannotReplay, large_weight, obstacle, replay
from opdiff._check.rerun import OTHER_SHAPE, Rerun
from opdiff._check.unrounding import keeps_codes, unrounded
from opdiff._evidence.constants import is_round
from opdiff._evidence.metrics import gap, mean_size
from opdiff._evidence.rounding import working_unit
from opdiff._findings import SIDES
from opdiff._graph.graph import UNINITIALISED, Graph
from opdiff._graph.parts import Part, parts_of
from opdiff._ops import tables, traits
from opdiff._ops.choices import POOLS
from opdiff._ops.dropout import DRAWING
from opdiff._ops.numbers import is_inexact, is_raw, unit, wide_dtype
from opdiff._thresholds import RELATED
from opdiff._trace import Op, Value, Version
from opdiff._trace.model import span

Adjust = Callable[[Part, Value, Tensor], Tensor]
EXACT = 1e-15  # the blur of a value that float64 alone has rounded


@dataclass
class Start:
    """What a twin takes in place of what was recorded, so that two twins start alike.

    Attributes:
        borrowed: for a storage, a value in it and the other side's, whose elements it gets.
        rounded: storages that are rounded to a dtype, as the other side holds them.
        loose: leaves of which the other side has no copy, and which may have been computed.
        arguments: by op, those that stand for the same number as the other side's.
        derived: scalars that Python may have computed from numbers that it read.
        quantisers: the ops whose rounding to whole numbers is left out.
        products: by op, the outputs of costly matmuls, which a later twin need not repeat.
    """

    borrowed: dict[Version, tuple[Value, Value]] = field(default_factory=dict)
    rounded: dict[Version, torch.dtype] = field(default_factory=dict)
    loose: set[Version] = field(default_factory=set)
    arguments: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    derived: set[float] = field(default_factory=set)
    quantisers: set[int] = field(default_factory=set)
    products: dict[int, dict[int, Tensor]] = field(default_factory=dict)
    room: int = 1 << 25  # for elements of those

    def copy(self) -> "Start":
        return Start(**{name: copy.copy(item) for name, item in vars(self).items()})


class Twin(Rerun):
    """Holds a value only until its last reader has run.

    Args:
        start: given where it is to be compared with another twin. It then leaves out
            `GradScaler`'s scaling, and reads numbers of its own from uninitialised memory.
            Without one it is compared with its own run, and so backward ops see ReLU masks and
            pooling indices as recorded: a flip there is abrupt, and yet nothing is wrong with it.
        keeps_choices: take the recorded indices, where they were picked by comparing floats.
        shake: unless 0, the seed of noise, as large as their error, on numbers that it must trust.
        adjust: applied to each floating output, with its part and its recorded value.
        operands: the same, for each input.
    """

    def __init__(
        self,
        graph: Graph,
        start: Start | None = None,
        *,
        keeps_choices: bool = False,
        shake: int = 0,
        adjust: Adjust | None = None,
        operands: Adjust | None = None,
    ) -> None:
        super().__init__()
        self.flipped: Op | None = None  # the first op to choose otherwise than it did in the run
        self.has_chosen = False  # whether any index came out differently
        self.as_recorded: dict[int, CannotReplay] = {}
        self._graph, self._start, self._adjust = graph, start or Start(), adjust
        self._is_paired, self._keeps_choices = start is not None, keeps_choices
        self._shake, self._operands = shake, operands
        self._blur = np.zeros(len(graph.trace))
        self._numbers: dict[float, float] = {}  # what Python read in the run, and in the twin
        self._read_errors: dict[tuple[int, str], float] = {}  # the worst, by step and phase
        self._scalar_errors: dict[float, float] = {}
        self._expiring: list[tuple[int, Version]] = []
        self._codes: set[Version] = set()  # what a quantiser gave, until it is scaled back
        self._kept: set[Version] = set()

    def play(self, indices: Iterable[int], keeping: Iterable[Value] = ()) -> Iterator[Op]:
        """Yields each op once it has run, while its outputs can still be read."""
        self._kept = {value.version for value in keeping}
        for index in indices:
            while self._expiring and self._expiring[0][0] < index:
                self.shadows.pop(heapq.heappop(self._expiring)[1], None)
            op = self._graph.trace[index]
            if traits.role(op) == "read":
                self._note_number(op)
            elif traits.role(op) != "allocation":
                self._run(op)
            yield op

    def values(self, indices: Iterable[int], wanted: Sequence[Value]) -> list[Tensor]:
        for _ in self.play(indices, wanted):
            pass
        return [self.read(value) for value in wanted]

    def blur(self, value: Value) -> float:
        """The relative error that recorded numbers, which the twin had to trust, brought in."""
        if value.writer is None:
            return unit(value.dtype) if value.version in self._start.loose else EXACT
        return max(float(self._blur[value.writer]), EXACT)

    def _run(self, op: Op) -> None:
        if op.name in DRAWING:  # its formula applies the mask that it drew
            op = dataclasses.replace(op, rng=None)
        errors = self._errors_of_scalars(op)
        parts = parts_of(self._with_arguments(op, errors))
        inputs = (value for part in parts for value in part.dependencies)
        self._blur[op.index] = max((*map(self.blur, inputs), *errors.values()), default=0.0)
        for part in parts:
            self.step(part)
        last = int(self._graph.last_reads[op.index])
        for version in {value.version for value in op.output_values} - self._kept:
            heapq.heappush(self._expiring, (last, version))

    def _note_number(self, op: Op) -> None:
        if isinstance(op.returned, float) and op.returned and op.input_values:
            (value, *_) = op.input_values
            if value.numel == 1 and self.has_computed(value):
                exact = float(self.read(value))
                if not is_round(op.returned):  # or a later scalar may equal it by chance
                    self._numbers[op.returned] = exact
                if (error := abs(exact / op.returned - 1)) < RELATED:
                    when = op.step, op.phase
                    self._read_errors[when] = max(self._read_errors.get(when, 0.0), error)

    def _errors_of_scalars(self, op: Op) -> dict[str, float]:
        """Python's arithmetic is not seen, so what it makes is as far off as what it had read."""
        if not self._start.derived or op.index in self._start.arguments:
            return {}
        error = self._read_errors.get((op.step, op.phase), 0.0)
        return {
            name: self._scalar_errors.setdefault(x, error)
            for name, x in op.arguments.items()
            if type(x) is float and x in self._start.derived and x not in self._numbers
        }

    def _with_arguments(self, op: Op, errors: Mapping[str, float]) -> Op:
        arguments = self._start.arguments.get(op.index, op.arguments)
        for name, error in errors.items() if self._shake else ():
            sign = 1 if hash((arguments[name], self._shake)) >> 8 & 1 else -1
            arguments = {**arguments, name: arguments[name] * (1 + sign * error)}
        if self._is_paired and "grad_scale" in arguments:  # a fused optimizer unscales for itself
            arguments = {**arguments, "grad_scale": None}
        if self._numbers and op.index not in self._start.arguments:
            own = {n: self._numbers.get(x, x) for n, x in arguments.items() if type(x) is float}
            arguments = {**arguments, **own} if own else arguments
        return op if arguments is op.arguments else dataclasses.replace(op, arguments=arguments)

    def _compute(self, part: Part, *, has_garbage: bool = False) -> dict[int, Tensor]:
        op = part.op
        is_scaling = traits.is_loss_scaling(op) or traits.is_unscaling(op)
        if self._is_paired and is_scaling and part.inputs:
            return {position: self.read(part.inputs[0]) for position in part.outputs}
        is_bookkeeping = traits.is_grad_scalers(op) and not any(v.shape for v in op.output_values)
        if is_bookkeeping and not traits.is_loss_scaling(op):
            return {}
        if any(value.version in self._start.borrowed for value in part.output_values):
            self._blur[op.index] = 0.0
            return {}
        has_codes = self._codes and any(value.version in self._codes for value in part.inputs)
        if (has_codes or op.index in self._start.quantisers) and not obstacle(op):
            for value, tensor in unrounded(part, self.read).items():
                self._write(value, tensor, None)
                self._codes.update([value.version] * keeps_codes(part))
            return {}
        outputs = super()._compute(part, has_garbage=self._is_paired)
        chooses = any(is_inexact(value.dtype) for value in part.inputs)
        for at, tensor in outputs.items():
            value = op.output_values[at]
            if is_inexact(value.dtype):
                outputs[at] = self._adjust(part, value, tensor) if self._adjust else tensor
            elif chooses and not torch.equal(tensor.to(value.dtype), value.peek()):
                outputs[at] = self._chosen(op, value, tensor)
        return outputs

    def _chosen(self, op: Op, value: Value, tensor: Tensor) -> Tensor:
        # A pool's index flips all the time, while the maximum that it picks hardly moves.
        self.flipped = self.flipped or (None if op.name in POOLS else op)
        is_index = value.dtype != torch.bool
        self.has_chosen |= is_index
        return value.peek() if self._keeps_choices and is_index else tensor

    def _replay(self, part: Part) -> dict[int, Tensor]:
        op = part.op
        if adjust := self._operands:
            return replay(part, lambda value: adjust(part, value, self.read(value)))
        is_plain = self._is_paired and not (self._shake or self._adjust or self._keeps_choices)
        if is_plain and large_weight(op):
            return self._product(part)
        if self._is_paired or op.name not in tables.KINKS:
            return super()._replay(part)
        kinks = [value for name in tables.KINKS[op.name] for value in op.values_of(name)]
        return replay(part, lambda value: value.peek() if value in kinks else self.read(value))

    def _product(self, part: Part) -> dict[int, Tensor]:
        start, size = self._start, part.output_values[0].numel
        if (found := start.products.get(part.op.index)) is None:
            found = super()._replay(part)
            if size <= start.room:
                start.products[part.op.index], start.room = found, start.room - size
        return dict(found)

    def _instead(self, part: Part, reason: CannotReplay) -> dict[int, Tensor]:
        op = part.op
        if str(reason) == OTHER_SHAPE:
            self.flipped, self.has_chosen = self.flipped or op, True
        inputs = [v for v in part.inputs if is_inexact(v.dtype) and v.numel and not v.skipped]
        recorded = zip(part.outputs, part.output_values, strict=True)
        outputs = {at: value.peek() for at, value in recorded if not value.skipped}
        if op.rng is not None and not inputs:  # a draw from nothing is a leaf like any other
            return outputs
        self.as_recorded[op.index] = reason
        if op.rng is not None and not any(is_inexact(v.dtype) for v in part.output_values):
            self._blur[op.index] = 0.0  # a token that was drawn is exact
            return outputs
        moved = (gap(value.peek(), self.read(value)) for value in inputs)
        units = (working_unit(value.dtype) for value in part.output_values)
        blur = self._blur[op.index] = min(max(self._blur[op.index], 0, *moved, *units), RELATED)
        if not self._shake:
            return outputs
        return {at: self._with_noise(op.output_values[at], blur) for at in outputs}

    def _with_noise(self, value: Value, amount: float) -> Tensor:
        """Inside an unknown op, terms of the output's typical size may cancel."""
        tensor = value.peek()
        seed = 4 * value.serial + 2 * SIDES.index(self._graph.side) + 7919 * self._shake
        if not (is_inexact(value.dtype) and value.numel):
            return tensor
        typical = torch.full(value.shape, mean_size(tensor, value.dtype), dtype=torch.float64)
        noise = shaken(typical, amount, seed, torch.float64) - typical
        return shaken(tensor, amount, seed + 1, value.dtype) + noise

    def _entering(self, value: Value) -> Tensor:
        if dtype := self._start.rounded.get(value.version):
            if value.dtype.is_complex:
                return value.window(self._memory(value))
            return value.peek().to(dtype) if is_inexact(value.dtype) else value.peek()
        if self._shake and value.version in self._start.loose:
            return self._with_noise(value, working_unit(value.dtype))
        if value.version in self._start.borrowed and value.numel:
            return value.window(self._memory(value))
        return value.window(self._garbage(value)) if self._is_garbage(value) else value.peek()

    def _overwritten(self, value: Value, earlier: Value | None) -> Tensor:
        if earlier and self._is_garbage(earlier):
            return self._garbage(value)
        is_readable = earlier and not (earlier.skipped or is_raw(earlier.dtype))
        if not (earlier and is_readable) or earlier.storage_bytes != value.storage_bytes:
            return super()._overwritten(value, None)
        if (memory := self._shadow(earlier)) is None:
            memory = self._memory(earlier) if earlier.numel else value.read_memory()
        is_spare = self._graph.last_reads[earlier.version[1]] <= value.version[1]
        is_own = is_spare and self.has_computed(earlier) and earlier.version not in self._kept
        return memory.to(wide_dtype(value.dtype), copy=not is_own or torch.is_grad_enabled())

    def _memory(self, value: Value) -> Tensor:
        """All of a storage that the twin has not written."""
        memory = value.read_memory()
        if dtype := self._start.rounded.get(value.version):
            if memory.is_complex() and not dtype.is_complex:
                return torch.view_as_real(memory).to(dtype).double().view(torch.complex128)[:, 0]
            return memory.to(dtype)
        mine, theirs = self._start.borrowed.get(value.version, (value, value))
        if value.dtype.is_complex and mine.dtype == value.dtype.to_real():  # `view_as_complex`
            return self._memory(mine).to(torch.float64, copy=True).view(torch.complex128)
        if mine.dtype != value.dtype or is_raw(mine.dtype) or is_raw(theirs.dtype):
            return memory
        if (mine.strides, mine.offset) == (theirs.strides, theirs.offset) and (
            len(borrowed := theirs.read_memory()) == len(memory)
        ):
            return borrowed
        memory = memory.to(wide_dtype(value.dtype), copy=True)
        once = tuple(slice(None if stride else 1) for stride in mine.strides)
        memory.as_strided(mine.shape, mine.strides, mine.offset)[once].copy_(theirs.peek()[once])
        return memory

    def _is_garbage(self, value: Value) -> bool:
        return self._is_paired and value.skipped == UNINITIALISED

    def _garbage(self, value: Value) -> Tensor:
        """Other numbers on each side, so the twins differ wherever garbage has any effect."""
        reach = value.offset + span(value.shape, value.strides)
        count = max(reach, value.storage_bytes // value.dtype.itemsize)
        side = SIDES.index(self._graph.side)
        filler = 1 / math.pi - 2 * side if is_inexact(value.dtype) else side
        return torch.full((count,), filler, dtype=wide_dtype(value.dtype))
