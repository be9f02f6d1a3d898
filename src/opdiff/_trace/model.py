"""What a trace is made of: ops, the values that flow between them, and stack frames."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import torch

from opdiff._trace.arguments import positions
from opdiff._trace.sketches import SKETCHED, Sketch, sketch_of

Version = tuple[int, int]
# A gradient among the results is named by these: the prefix, then its tensor's label.
NAMED = "opdiff.result"  # the root of a result that the user has named
GRADIENT_OF, UNNAMED_LEAF = "gradient of ", "a leaf tensor"
# The records of one call of a compiled graph. The last stands for a call that has no eager twin.
GRAPH_CALL, GRAPH_BUFFER, GRAPH_OUTPUTS = "opdiff.graph", "opdiff.buffer", "opdiff.graph_outputs"
UNSEEN_GRAPH = "opdiff.unseen_graph"
_TINY = 1 << 14  # bytes


@dataclass(frozen=True, slots=True)
class Frame:
    """One line of a stack. `role` is "user", "package" (installed) or "library" (torch, Python)."""

    file: str
    line: int
    function: str
    code: str
    role: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True)
class Layout:
    """How a tensor lies in its buffer, or in `skipped`, why its elements were not stored.

    `packed` names the kind of tensor, such as "sparse tensor", for which this one is a plain
    stand-in. Ops cannot be replayed on it.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    conj: bool = False
    neg: bool = False
    skipped: str | None = None
    packed: str | None = None

    def is_like(self, other: "Layout") -> bool:
        """Whether equal bytes mean equal elements."""
        mine = self.dtype, self.shape, self.strides, self.conj, self.neg
        return mine == (other.dtype, other.shape, other.strides, other.conj, other.neg)

    @property
    def is_row_major(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=False):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Statistics(NamedTuple):
    """msProbe has no mean or norm of integers, and nothing at all of some formats."""

    max: float | None
    min: float | None
    mean: float | None
    norm: float | None


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor at one moment of the run.

    `producer` is the index of the op that returned it and `writer` that of the op that last wrote
    its memory. Weights and data from outside the recording have no writer.
    """

    serial: int
    layout: Layout
    offset: int
    storage: int
    writer: int | None
    producer: int | None
    label: str
    state: str
    skipped: str | None
    storage_bytes: int = field(repr=False)
    content_hash: tuple[int, int] | None = field(repr=False)
    read_memory: Callable[[], torch.Tensor] = field(repr=False)
    stored_sketch: Sketch | None = field(default=None, repr=False)
    statistics: Statistics | None = field(default=None, repr=False)
    # The recorded values of its storage between the same two writes.
    views: Callable[[], list["Value"]] = field(default=list, repr=False)
    _computed: list[Sketch] = field(default_factory=list, init=False, repr=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides

    @property
    def device(self) -> str:
        return self.layout.device

    @property
    def numel(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def version(self) -> Version:
        """Shared by all views of one storage between two writes."""
        return self.storage, -1 if self.writer is None else self.writer

    @property
    def fills_storage(self) -> bool:
        return self.numel * self.dtype.itemsize >= self.storage_bytes

    @property
    def is_sketched(self) -> bool:
        """Whether its elements are missing only because the trace's level is "sketch"."""
        return self.skipped == SKETCHED

    def sketch(self) -> Sketch | None:
        """The recorded one, or that of the stored elements. Most views have none recorded."""
        if self.skipped or not self.numel:
            return self.stored_sketch
        if not self._computed:
            self._computed.append(sketch_of(self.peek()))
        return self._computed[0]

    def tensor(self) -> torch.Tensor | None:
        """A CPU copy with the recorded strides, or None where `skipped` says why not."""
        if self.skipped:
            return None
        end = self.offset + span(self.shape, self.strides)
        # Copied as bytes, since torch has no copy kernel for some dtypes.
        copy = self.read_memory()[self.offset : end].view(torch.uint8).clone()
        return self.window(copy.view(self.dtype), offset=0)

    def peek(self) -> torch.Tensor:
        """The elements without a copy. They are shared with other readers: do not write to them."""
        if self.storage_bytes <= _TINY:
            return _peek_tiny(self)
        return self.window(self.read_memory())

    def window(self, memory: torch.Tensor, offset: int | None = None) -> torch.Tensor:
        """This value's elements within a flat version of its storage."""
        start = self.offset if offset is None else offset
        layout = self.layout
        view = memory.as_strided(layout.shape, layout.strides, 0 if 0 in layout.shape else start)
        if layout.conj:
            view = view.conj_physical()
        return view.neg() if layout.neg else view

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@functools.lru_cache(64)
def _peek_tiny(value: Value) -> torch.Tensor:
    """Judging an op looks at each tensor several times, and making a view costs the most."""
    return value.window(value.read_memory())


class Tensors(Sequence[torch.Tensor | None]):
    """An op's inputs or outputs. Each is read from the file only when it is asked for."""

    def __init__(self, values: tuple[Value, ...]) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    @overload
    def __getitem__(self, index: int) -> torch.Tensor | None: ...
    @overload
    def __getitem__(self, index: slice) -> "Tensors": ...
    def __getitem__(self, index: int | slice) -> "torch.Tensor | Tensors | None":
        if isinstance(index, slice):
            return Tensors(self._values[index])
        return self._values[index].tensor()

    def __repr__(self) -> str:
        return f"[{', '.join(map(str, self._values))}]"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Op:
    """One recorded op.

    The outputs are the returned tensors, then any other arguments that the op wrote; `written`
    maps the position of each written input to its position among the outputs. `site` is the stack
    that `source` comes from: in backward, that of the `forward` op. `parent` is the call of a
    compiled graph that the op belongs to.
    """

    index: int
    name: str
    overload: str
    kind: str
    thread: int
    step: int
    phase: str
    root: str
    module: str
    source: Frame | None
    site: tuple[Frame, ...]
    stack: tuple[Frame, ...]
    forward: int | None
    arguments: Mapping[str, Any]
    returned: Any
    written: Mapping[int, int]
    input_values: tuple[Value, ...]
    output_values: tuple[Value, ...]
    raised: bool
    rng: int | None
    parent: int | None = None

    @property
    def inputs(self) -> Tensors:
        """The tensor arguments, as they were before the op ran."""
        return Tensors(self.input_values)

    @property
    def outputs(self) -> Tensors:
        """The results and the written arguments, as they were after the op ran."""
        return Tensors(self.output_values)

    @property
    def user_source(self) -> Frame | None:
        """The innermost frame of the user's own code, where `source` is in an installed package."""
        own = next((frame for frame in reversed(self.site) if frame.role == "user"), None)
        return None if own is self.source else own

    def values_of(self, argument: str) -> list[Value]:
        return [self.input_values[at] for at in positions(self.arguments.get(argument))]

    def __repr__(self) -> str:
        return f"<op {self.index}: {self.name}{self.inputs} -> {self.outputs} at {self.source}>"


@dataclass(frozen=True, slots=True)
class Result:
    """A value that the program was run for: an outermost module's output, a gradient, or `NAMED`.

    For the gradient of a leaf without a label, `leaf_storage` is that leaf's `Value.storage`.
    """

    name: str
    root: str
    value: Value
    after: int
    thread: int
    leaf_storage: int | None = None

    @property
    def parameter(self) -> str | None:
        """What this is the gradient of, if it is one."""
        is_gradient = self.name.startswith(GRADIENT_OF) and self.root != NAMED
        return self.name.removeprefix(GRADIENT_OF) if is_gradient else None
