"""Follows each live storage, and writes the rows of the tensors that lie in it."""

import abc
import itertools
import weakref
from typing import Any, Protocol

import torch

from opdiff._capture.accelerated import DeviceMemory
from opdiff._capture.backlog import Backlog
from opdiff._capture.gaps import Gaps
from opdiff._capture.memory import Geometry, Memory
from opdiff._capture.skipping import skip_reason, without_elements
from opdiff._capture.storing import Storing
from opdiff._devices.backend import byte_array, describe_device
from opdiff._trace import Layout, schema
from opdiff._trace.model import span
from opdiff._trace.schema import FROM_FILTERED_OPS, NONE
from opdiff._trace.writer import Place, TraceWriter

_PLAIN = torch.Tensor, torch.nn.Parameter


class Held(Protocol):
    """What is known of a tensor's memory."""

    label: str
    memory: Memory | None


class Entry(weakref.ref[torch.UntypedStorage]):
    """What is known of a live storage, whose Python object lives exactly as long as it does."""

    __slots__ = "_address", "_bytes", "device", "inside", "key", "label", "memory"
    device: str  # the one that this is a host copy from, if any
    inside: Memory | None  # as a custom op allocated it, until the program has it
    key: int
    label: str
    memory: Memory | None
    _address: tuple[int, int] | None
    _bytes: Any

    def bytes_at(self, address: int, size: int) -> Any:
        """Making the window takes longer than hashing a small tensor through it."""
        if self._address != (address, size):
            if not address:
                raise RuntimeError("the storage has no memory")
            self._address, self._bytes = (address, size), byte_array(size).from_address(address)
        return self._bytes


Sight = tuple[Entry, int, Geometry]  # a tensor's storage, that one's size, and its place there


class Storages(abc.ABC):
    def __init__(self, writer: TraceWriter, storing: Storing) -> None:
        self.has_complex = False
        self._writer = writer
        self._storing = storing
        entries = self._entries = dict[int, Entry]()
        self._forget = lambda entry: entries.pop(entry.key, None)
        self._serials = itertools.count()
        self._layouts: dict[tuple[Any, ...], int] = {}
        # A layout's number, its span, and whether it is contiguous.
        self._host_layouts: dict[tuple[Any, ...], tuple[int, int, bool]] = {}
        self._backlog = Backlog(writer)
        self.gaps = Gaps(writer, self._backlog)
        self._devices: set[torch.device] = set()

    def label(self, tensor: torch.Tensor, name: str) -> None:
        if held := self._held(tensor):
            held.label = held.label or name

    def take_as_copy(self, tensor: torch.Tensor, device: str) -> None:
        self._entry(tensor).device = device

    def label_of(self, tensor: torch.Tensor) -> str:
        return held.label if (held := self._held(tensor)) else ""

    def storage_of(self, tensor: torch.Tensor) -> int | None:
        """The number that its values have, if a recorded op has seen it. No element is read."""
        return held.memory.serial if (held := self._held(tensor)) and held.memory else None

    @abc.abstractmethod
    def _held(self, tensor: torch.Tensor) -> Held | None:
        """None for a tensor that is skipped."""

    def _sight(self, tensor: torch.Tensor) -> Sight | str:
        """Or why the tensor is skipped. An ordinary one on the CPU needs few questions."""
        if type(tensor) in _PLAIN and tensor.is_cpu:
            try:
                storage, offset = tensor.untyped_storage(), tensor.storage_offset()
                dtype, size = tensor.dtype, storage.nbytes()
                key = dtype, tensor.shape, tensor.stride(), tensor.is_neg()
                layout, reach, _ = self._host_layouts[key]
                if storage.data_ptr() and (offset + reach) * dtype.itemsize <= size:
                    entry = self._entries.get(id(storage)) or self._new_entry(storage)
                    if not entry.device:
                        return entry, size, (layout, offset)  # type: ignore[return-value]
            except (KeyError, RuntimeError):
                pass
        if reason := skip_reason(tensor):
            return reason
        return self._entry(tensor), tensor.untyped_storage().nbytes(), self._geometry(tensor)

    def _is_skipped(self, tensor: torch.Tensor) -> bool:
        """As `skip_reason`, but quicker. It may note the tensor's layout in the trace."""
        return isinstance(self._sight(tensor), str)

    def _entry(self, tensor: torch.Tensor) -> Entry:
        storage = tensor.untyped_storage()
        return self._entries.get(id(storage)) or self._new_entry(storage)

    def _new_entry(self, storage: torch.UntypedStorage) -> Entry:
        entry = self._entries[id(storage)] = Entry(storage, self._forget)
        entry.key, entry.label, entry.memory, entry.device = id(storage), "", None, ""
        entry._address = entry.inside = None
        return entry

    def _keeper(self, memory: Memory) -> TraceWriter | None:
        return self._writer if self._storing.keeps(memory.size) else None

    def _adopt(
        self, tensor: torch.Tensor, origin: Place | None, like: Memory | None = None
    ) -> Memory:
        known = next(self._serials), tensor.untyped_storage().nbytes(), origin
        memory = (Memory if tensor.is_cpu else DeviceMemory)(*known, self._backlog)
        if like:
            memory.mark_as(like)
        entry = self._entry(tensor)
        entry.memory, entry.inside = memory, None
        return memory

    def _current(self, tensor: torch.Tensor, producer: int, *, is_used: bool) -> int:
        return self._value(tensor, self._entry(tensor), self._geometry(tensor), producer, is_used)

    def _value(
        self, tensor: torch.Tensor, entry: Held, geometry: Geometry, producer: int, is_used: bool
    ) -> int:
        """The value of a tensor whose memory is as it was last seen."""
        memory, name, writer = entry.memory, entry.label, self._writer
        assert memory is not None
        seen = memory.values.get(geometry)
        if seen is None or seen[2] != name:  # a weight is named when its module runs
            producer, shown = seen[1] if seen else producer, name
            if memory.follows_filtered_ops and memory.writer == NONE:
                shown = f"{name or 'a tensor'}{FROM_FILTERED_OPS}"
            label = writer.string(shown) if shown else 0
            where = memory.buffer, memory.serial, memory.writer, producer
            serial = writer.value(*geometry, *where, label, memory.state_of(tensor))
            if not memory.is_initialised:
                self.gaps.note_value(tensor, memory, serial, producer == memory.writer)
            seen = memory.values[geometry] = serial, producer, name
        if memory.buffer == NONE and memory.has_content:
            memory.sketch(tensor, seen[0], writer, is_used)
        return seen[0]

    def _geometry(self, tensor: torch.Tensor) -> Geometry:
        return self._layout(tensor, self._entry(tensor).device), int(tensor.storage_offset())

    def _layout(self, tensor: torch.Tensor, origin: str) -> int:
        dtype, shape, strides = tensor.dtype, tensor.size(), tensor.stride()
        device = origin or tensor.device
        flags = tensor.is_conj(), tensor.is_neg()
        if (number := self._layouts.get(key := (dtype, shape, strides, device, flags))) is None:
            layout = Layout(dtype, tuple(shape), strides, str(device), *flags)
            number = self._layouts[key] = self._writer.layout(layout)
            self.has_complex |= dtype.is_complex
            if tensor.is_cpu and not (origin or dtype.is_complex):
                facts = number, span(shape, strides), tensor.is_contiguous() and not flags[1]
                self._host_layouts[dtype, shape, strides, flags[1]] = facts
            if not isinstance(device, str) and device not in self._devices:
                self._devices.add(device)
                self._writer.note("environment", {f"device {device}": describe_device(device)})
        return number

    def _skip(self, tensor: torch.Tensor, reason: str, producer: int, wrote: bool = False) -> int:
        return self._missing(without_elements(tensor, reason), producer, wrote)

    def _missing(self, layout: Layout, producer: int, wrote: bool = False) -> int:
        where = next(self._serials), producer if wrote else NONE, producer
        return self._writer.value(
            self._writer.layout(layout), 0, NONE, *where, 0, schema.INITIALISED
        )
