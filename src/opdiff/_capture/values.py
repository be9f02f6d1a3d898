"""Gives each tensor that an op reads or writes a row in the values table."""

import functools
import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from opdiff._capture.memory import Memory, Seen, Span, byte_range
from opdiff._capture.sketching import SketchedMemory
from opdiff._devices.backend import describe_device, is_being_captured
from opdiff._trace import Layout, schema
from opdiff._trace.schema import NONE
from opdiff._trace.sketches import LARGEST_WHOLE
from opdiff._trace.writer import Place, TraceWriter

OPAQUE_WRITE = "opdiff.opaque_write"
# A view reads no elements, so it is not worth hashing more than this to check its input.
_LARGEST_CHECKED_FOR_A_VIEW = 1 << 20


def skip_reason(tensor: torch.Tensor) -> str | None:
    """Why the tensor's elements cannot be stored, or None if they can."""
    if tensor.is_nested:
        return "nested tensor"
    if tensor.layout != torch.strided:
        return "mkldnn tensor" if tensor.is_mkldnn else "sparse tensor"
    if tensor.is_quantized:
        return "quantized tensor"
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return f"tensor subclass {type(tensor).__name__}"
    if torch._is_functional_tensor(tensor):
        return "tensor without data"
    if tensor.is_meta or tensor._is_zerotensor() or not torch._C._has_storage(tensor):
        return "tensor without data"
    if tensor.numel() and byte_range(tensor)[1] > tensor.untyped_storage().nbytes():
        return "tensor without data"  # FSDP frees the storage under a live parameter
    return "graph capture" if is_being_captured(tensor) else None


@dataclass(slots=True)
class _Entry:
    """What is known of a live storage."""

    reference: Any
    memory: Memory | None = None
    label: str = ""


@dataclass(slots=True)
class PendingWrite:
    """The tensors of one storage that an op is about to write."""

    tensors: list[torch.Tensor]
    memory: Memory | None
    before: Span | None

    def stayed_in_range(self) -> bool:
        """An `out=` argument may grow within its storage."""
        start, old = self.before or (0, ())
        ranges = (byte_range(tensor) for tensor in self.tensors if tensor.numel())
        return all(start <= low and high <= start + len(old) for low, high in ranges)


class Values:
    def __init__(self, writer: TraceWriter, level: str) -> None:
        self._writer = writer
        self._level = level
        self._entries: dict[int, _Entry] = {}
        self._serials = itertools.count()
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._devices: set[torch.device] = set()

    def label(self, tensor: torch.Tensor, name: str) -> None:
        if not skip_reason(tensor):
            entry = self._entry(tensor)
            entry.label = entry.label or name

    def label_of(self, tensor: torch.Tensor) -> str:
        return "" if skip_reason(tensor) else self._entry(tensor).label

    def read(self, tensor: torch.Tensor, place: Place, *, for_view: bool = False) -> int:
        """The value that the tensor has now."""
        if reason := skip_reason(tensor):
            return self._skipped(tensor, reason, NONE)
        memory, is_used = self._entry(tensor).memory, not for_view
        if memory is None or memory.size != tensor.untyped_storage().nbytes():
            memory, is_used = self._adopt(tensor, None), True
            memory.store(tensor, self._writer)
        elif for_view and memory.size > _LARGEST_CHECKED_FOR_A_VIEW:
            pass
        elif memory.has_changed(tensor):
            memory, is_used = self._changed_from_outside(tensor, memory, place), True
        return self._sketched(tensor, memory, NONE, is_used)

    def shows_outside_write(self, inputs: list[torch.Tensor], views: list[torch.Tensor]) -> bool:
        """Checks just the viewed part of a large storage, where an outside write is likely."""
        for view in views:
            if skip_reason(view) or any(view is tensor for tensor in inputs):
                continue
            memory, storage = self._entry(view).memory, view.untyped_storage()
            if memory is None or not _LARGEST_CHECKED_FOR_A_VIEW < memory.size == storage.nbytes():
                continue
            # Memory shared with numpy cannot be resized; extensions fill what `empty` gave them.
            if (memory.is_untouched or not storage.resizable()) and memory.has_changed(view):
                return True
        return False

    def prepare(self, written: list[torch.Tensor], scatters: bool) -> list[PendingWrite]:
        by_storage = defaultdict(list)
        for tensor in written:
            if not skip_reason(tensor):
                by_storage[tensor.untyped_storage()._cdata].append(tensor)
        pending = []
        for tensors in by_storage.values():
            memory = self._entry(tensors[0]).memory
            parts = [tensor for tensor in tensors if tensor.numel()]
            before = None
            if memory and parts and (scatters or not any(map(memory.covered_by, parts))):
                before = memory.before_partial_write(parts, self._writer)
            if memory:
                memory.writes_under_way += 1
            pending.append(PendingWrite(tensors, memory, before))
        return pending

    def commit(self, write: PendingWrite, place: Place, scatters: bool) -> None:
        """Store what the op now being recorded did to one of its arguments' storages."""
        tensor = write.tensors[0]
        if write.memory:
            write.memory.writes_under_way -= 1
        if skip_reason(tensor):
            return
        memory = self._entry(tensor).memory
        before = write.before if memory is write.memory and write.stayed_in_range() else None
        if memory is None or memory.size != tensor.untyped_storage().nbytes():  # a resized out=
            memory, before = self._adopt(tensor, place), None
        memory.writer, memory.values = self._writer.op_count, {}
        if before is None:
            memory.store(tensor, self._writer)
        else:
            memory.store_change(tensor, before, self._writer)
        if scatters and before is not None:
            memory.mark_changed(tensor, before)
        else:
            for written in write.tensors:
                memory.mark_written(written)

    def output(self, tensor: torch.Tensor, place: Place, *, allocates: bool, views: bool) -> int:
        """The value of an output of the op now being recorded."""
        index = self._writer.op_count
        if reason := skip_reason(tensor):
            return self._skipped(tensor, reason, index, wrote=not views)
        memory = previous = self._entry(tensor).memory
        if memory is None or memory.size != tensor.untyped_storage().nbytes():
            # A view of unknown memory, as `set_` makes of a DataLoader's batch, is outside data.
            outside = views and not allocates
            memory = self._adopt(tensor, None if outside else place)
            memory.writer = NONE if outside else index
            if allocates and not (previous and previous.has_content):
                memory.allocate(tensor)
            else:
                memory.store(tensor, self._writer)
                if allocates and previous:
                    memory.mark_grown(previous)
        return self._sketched(tensor, memory, index, is_used=not (views or allocates))

    def stand_in(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        """Let a copy of a whole storage, which has just been read, count as that storage."""
        known, entry = self._entry(original), self._entry(copy)
        entry.memory, entry.label = known.memory and known.memory.duplicate(), known.label

    def observe(self, tensor: torch.Tensor, place: Place, *, is_new: bool) -> int:
        """An output of the op now being recorded, which stands for code that is not dispatched."""
        index = self._writer.op_count
        if reason := skip_reason(tensor):
            return self._skipped(tensor, reason, index, wrote=True)
        memory = self._entry(tensor).memory
        is_resized = memory is not None and memory.size != tensor.untyped_storage().nbytes()
        if memory is None or is_resized or (is_new and memory.writer != index):
            memory = self._adopt(tensor, place)
            memory.writer = index
            memory.store(tensor, self._writer)
        return self._sketched(tensor, memory, index, is_used=True)

    def filled_from_outside(
        self, inputs: list[torch.Tensor], made: list[torch.Tensor]
    ) -> tuple[list[int], list[torch.Tensor]]:
        """The positions of the inputs that changed unseen, and the other tensors that did."""

        def has_changed(tensor: torch.Tensor) -> bool:
            memory = None if skip_reason(tensor) else self._entry(tensor).memory
            return memory is not None and memory.has_changed(tensor)

        found = {id(self._entry(tensor)) for tensor in inputs if not skip_reason(tensor)}
        fresh = []
        for tensor in (tensor for tensor in made if not skip_reason(tensor)):
            entry = self._entry(tensor)
            is_adopted = (
                entry.memory is not None and entry.memory.writer == NONE and not entry.label
            )
            if id(entry) not in found and (is_adopted or has_changed(tensor)):
                found.add(id(entry))
                fresh.append(tensor)
        return [at for at, tensor in enumerate(inputs) if has_changed(tensor)], fresh

    def _changed_from_outside(self, tensor: torch.Tensor, memory: Memory, place: Place) -> Memory:
        """Numpy, Triton or an extension wrote here. Unless it is new input, that is an op."""
        if memory.origin is None and memory.writer == NONE:
            memory = self._adopt(tensor, None)
            memory.store(tensor, self._writer)
            return memory
        whole = tensor
        if not memory.covered_by(tensor):
            whole = tensor.detach().as_strided((memory.size // tensor.element_size(),), (1,), 0)
        writer = self._writer
        before = self._value(whole, memory, NONE)
        memory.writer, memory.values = writer.op_count, {}
        memory.store(tensor, writer)
        memory.mark_written(None)
        writer.op(
            (writer.string(OPAQUE_WRITE), writer.string("default"), schema.KINDS.index("opaque")),
            (memory.origin or place)._replace(thread=place.thread, step=place.step),
            writer.json({"self": {"tensor": 0}}),
            writer.json({"returned": {"tensor": 0}, "written": [[0, 0]]}),
            [before],
            [self._sketched(whole, memory, writer.op_count, is_used=True)],
        )
        return memory

    def _entry(self, tensor: torch.Tensor) -> _Entry:
        storage = tensor.untyped_storage()
        key = storage._cdata
        if (entry := self._entries.get(key)) is None:
            # torch keeps this Python object alive for exactly as long as the storage itself.
            forget = functools.partial(self._entries.pop, key)
            entry = self._entries[key] = _Entry(weakref.ref(storage, forget))
        return entry

    def _adopt(self, tensor: torch.Tensor, origin: Place | None) -> Memory:
        size = tensor.untyped_storage().nbytes()
        kind = SketchedMemory if self._level == "sketch" and size > LARGEST_WHOLE else Memory
        memory = self._entry(tensor).memory = kind(next(self._serials), size, origin)
        return memory

    def _sketched(self, tensor: torch.Tensor, memory: Memory, producer: int, is_used: bool) -> int:
        """The value of a tensor whose memory is as it was last seen."""
        value = self._value(tensor, memory, producer)
        memory.sketch(tensor, value, self._writer, is_used)
        return value

    def _value(self, tensor: torch.Tensor, memory: Memory, producer: int) -> int:
        geometry = self._layout(tensor), int(tensor.storage_offset())
        seen, name = memory.values.get(geometry), self._entry(tensor).label
        if seen is None or seen.label != name:  # a weight is named when its module runs
            producer = seen.producer if seen else producer
            where = memory.buffer, memory.serial, memory.writer, producer
            label = self._writer.string(name)
            serial = self._writer.value(*geometry, *where, label, memory.state_of(tensor))
            seen = memory.values[geometry] = Seen(serial, producer, name)
        return seen.serial

    def _layout(self, tensor: torch.Tensor) -> int:
        dtype, shape, strides, device = tensor.dtype, tensor.size(), tensor.stride(), tensor.device
        flags = tensor.is_conj(), tensor.is_neg()
        if (number := self._layouts.get(key := (dtype, shape, strides, device, flags))) is None:
            layout = Layout(dtype, tuple(shape), strides, str(device), *flags)
            number = self._layouts[key] = self._writer.layout(layout)
            if device not in self._devices:
                self._devices.add(device)
                self._writer.note("environment", {f"device {device}": describe_device(device)})
        return number

    def _skipped(
        self, tensor: torch.Tensor, reason: str, producer: int, wrote: bool = False
    ) -> int:
        is_plain = not tensor.is_nested and all(type(size) is int for size in tensor.size())
        shape = tuple(tensor.size()) if is_plain else ()
        layout = self._writer.layout(
            Layout(tensor.dtype, shape, (), str(tensor.device), skipped=reason)
        )
        writer = producer if wrote else NONE
        storage = next(self._serials)
        return self._writer.value(layout, 0, NONE, storage, writer, producer, 0, schema.INITIALISED)
