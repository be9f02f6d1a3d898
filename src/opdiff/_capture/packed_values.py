"""Gives packed tensors their rows and dataflow. `packing.py` says what is stored for each.

A packed tensor is known by the memory of its parts: torch makes aliases of it without an op, and
`swap_tensors` refuses a tensor that has a weak reference. Its stand-in is made anew at each use.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opdiff._capture.calls import Call
from opdiff._capture.memory import Geometry, Memory
from opdiff._capture.outside import OutsideValues
from opdiff._capture.packing import CannotUnpack, Packing, packing_of
from opdiff._capture.skipping import skip_reason
from opdiff._capture.storages import Held
from opdiff._capture.storing import Storing
from opdiff._trace import Layout
from opdiff._trace.schema import ALIAS, INITIALISED, NONE
from opdiff._trace.sketches import unobserved
from opdiff._trace.writer import Place, TraceWriter

_MOST_IN_A_STORAGE = 4096  # a weight may be the values of a new sparse tensor in every step


@dataclass(slots=True)
class _Known:
    """A packed tensor as it was last seen. `memory` is that of its stand-in."""

    label: str = ""
    memory: Memory | None = None
    geometry: Geometry = NONE, 0
    value: int = NONE


class _Write(NamedTuple):
    op: int  # NONE for data from outside
    value: int
    is_garbage: bool


@dataclass(slots=True)
class _Use:
    """Of one storage. While no plain tensor has been seen there, `write` is what filled it."""

    tensors: dict[Hashable, _Known] = field(default_factory=dict)  # whose first part it holds
    write: _Write | None = None


class _Unpacked(NamedTuple):
    known: _Known
    parts: list[Tensor]
    stand_in: Tensor
    geometry: Geometry


class _Input(int):
    """A packed tensor's value, which leads back to the tensor even if the op replaces its parts."""

    known: _Known


class PackedValues(OutsideValues):
    """Takes over where `Values` would skip a tensor, so plain ones pay nothing for it."""

    def __init__(self, writer: TraceWriter, storing: Storing) -> None:
        super().__init__(writer, storing)
        self.has_packed = False
        self._uses = weakref.WeakKeyDictionary[torch.UntypedStorage, _Use]()
        self._without_storage = _Use()

    def outputs_beside_packed(self, call: Call, tensors: list[Tensor]) -> list[int] | None:
        """As `output` for each, or None if the op read no packed tensor."""
        packed = [serial.known for serial in call.inputs if isinstance(serial, _Input)]
        if not packed:
            return None
        signature, place = call.signature, call.where.place
        plain = {t.untyped_storage() for t in call.tensors if not skip_reason(t)}
        written = {id(call.tensors[at]): call.inputs[at] for at in call.form.written}

        def output(tensor: Tensor) -> int:
            index = self._writer.op_count
            if not (reason := skip_reason(tensor)):
                storage = tensor.untyped_storage()
                if storage not in plain and (signature.views or storage in self._uses):
                    self._take_out(tensor, place)
                return self.output(tensor, place, signature.allocates, signature.views)
            if isinstance(found := self._unpack(tensor, reason), str):
                return self._skip(tensor, found, index, wrote=not signature.views)
            if isinstance(before := written.get(id(tensor)), _Input):
                return self._written_in_place(found, before.known)
            if any(found.known is known for known in packed) and self._is_unchanged(found):
                return self._row(found, index, is_used=False)  # an input again, as from `detach`
            return self._made(found, signature.allocates, signature.views)

        # Written arguments come first, since a subclass may return a new wrapper of their parts.
        values = {id(t): output(t) for t in sorted(tensors, key=lambda t: id(t) not in written)}
        return [values[id(tensor)] for tensor in tensors]

    def is_recorded(self, tensor: Tensor) -> bool:
        if not (reason := skip_reason(tensor)):
            return super().is_recorded(tensor)
        found = self._unpack(tensor, reason)
        if isinstance(found, str) or (memory := found.known.memory) is None:
            return False
        return memory.writer != NONE and self._is_unchanged(found)

    def _held(self, tensor: Tensor) -> Held | None:
        if not (reason := skip_reason(tensor)):
            return self._entry(tensor)
        try:
            with unobserved(), torch.no_grad():
                return self._known(packing_of(tensor, reason))
        except Exception:  # as in `_unpack`
            return None

    def _read_other(self, tensor: Tensor, reason: str, place: Place, is_used: bool) -> int:
        if isinstance(found := self._unpack(tensor, reason), str):
            return self._skip(tensor, found, NONE)
        memory = found.known.memory
        if memory is None or not self._is_unchanged(found):
            self._catch_up(found, place)
            is_used = True
        elif memory.buffer == NONE and is_used and memory.has_content and self._keeper(memory):
            memory.store_after_all(found.stand_in, self._writer)
        serial = _Input(self._row(found, NONE, is_used))
        serial.known = found.known
        return serial

    def _output_other(
        self, tensor: Tensor, reason: str, allocates: bool, views: bool, is_new: bool = True
    ) -> int:
        if isinstance(found := self._unpack(tensor, reason), str):
            return self._skip(tensor, found, self._writer.op_count, wrote=not views)
        if not is_new and self._is_unchanged(found):
            return self._row(found, self._writer.op_count, is_used=True)
        return self._made(found, allocates, views)

    def _first_seen(self, tensor: Tensor, place: Place) -> Memory:
        """A plain tensor may be a part of a packed one, which an op wrote."""
        write = self._packed_write(tensor) if self.has_packed else None
        if write is None or write.op == NONE or write.op < self.filtered_at:
            return self._adopt_outside_data(tensor, place)
        memory = self._adopt_part(tensor, place, write)
        whole = self._current(self._whole(tensor, memory), memory.writer, is_used=True)
        self._alias(place, [write.value], whole)
        return memory

    def _unpack(self, tensor: Tensor, reason: str) -> _Unpacked | str:
        """Or why the tensor stays skipped."""
        try:
            with unobserved(), torch.no_grad():
                packing = packing_of(tensor, reason)
                stand_in, known = packing.stand_in(), self._known(packing)
        except CannotUnpack as error:
            return str(error) or reason
        except Exception:  # torch lacks a kernel or memory, or a subclass's own code failed
            return reason
        self.has_packed = True
        self.has_complex |= stand_in.is_complex()
        device = str(packing.parts[0].device if packing.parts else stand_in.device)
        shape, strides = tuple(stand_in.shape), stand_in.stride()
        layout = Layout(stand_in.dtype, shape, strides, device, packed=packing.kind)
        return _Unpacked(known, packing.parts, stand_in, (self._writer.layout(layout), 0))

    def _known(self, packing: Packing) -> _Known:
        parts = packing.parts
        places = tuple(
            (id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride(), t.dtype)
            for t in parts
        )
        tensors = (self._use(parts[0]) if parts else self._without_storage).tensors
        key = packing.kind, packing.form, places
        known = tensors[key] = tensors.pop(key, _Known())  # so the least recent is first
        if len(tensors) > _MOST_IN_A_STORAGE:
            del tensors[next(iter(tensors))]
        return known

    def _is_unchanged(self, found: _Unpacked) -> bool:
        memory, is_alike = found.known.memory, found.known.geometry == found.geometry
        return memory is not None and is_alike and not memory.has_changed(found.stand_in)

    def _row(self, found: _Unpacked, producer: int, is_used: bool) -> int:
        known = found.known
        known.value = self._value(found.stand_in, known, found.geometry, producer, is_used)
        return known.value

    def _store(
        self, found: _Unpacked, writer: int, is_garbage: bool, before: Memory | None = None
    ) -> Memory:
        """A new version. It has the storage number of `before`, if it has its size."""
        known, size = found.known, found.stand_in.nbytes
        serial = before.serial if before and before.size == size else next(self._serials)
        memory = known.memory = Memory(serial, size, None, self._backlog)
        memory.writer, known.geometry = writer, found.geometry
        if is_garbage:
            memory.allocate(found.stand_in)
        else:
            memory.store(found.stand_in, self._keeper(memory))
        return memory

    def _made(self, found: _Unpacked, allocates: bool, views: bool) -> int:
        """A new output. Even a view has a stand-in of its own, so the op counts as its writer."""
        index, parts = self._writer.op_count, found.parts
        fresh = [p for p in parts if self._use(p).write is None and not self._entry(p).memory]
        is_garbage = allocates and any(part.numel() for part in fresh)
        if not views:
            found.known.label = ""  # mkldnn gives the address of a dead tensor to a new one
        self._store(found, index, is_garbage or any(map(self._is_garbage, parts)))
        value = self._row(found, index, is_used=not allocates)
        self._claim(fresh, _Write(index, value, allocates))
        return value

    def _written_in_place(self, found: _Unpacked, before: _Known) -> int:
        index = self._writer.op_count
        found.known.label = before.label
        self._store(found, index, False, before.memory)
        value = self._row(found, index, is_used=True)
        for part in found.parts:
            memory = (entry := self._entry(part)).memory
            if memory and (
                memory.size != part.untyped_storage().nbytes()
                or self._is_garbage(part)
                or memory.has_changed(part)
            ):
                entry.memory = None  # its next use as a plain tensor is linked to this op
        self._claim(found.parts, _Write(index, value, False))
        return value

    def _catch_up(self, found: _Unpacked, place: Place) -> None:
        """A tensor that is new or has changed without an op of its own. Its parts may tell why."""
        known = found.known
        before, old = known.memory, [known.value] if known.memory else []
        last = before.writer if before else NONE
        newest = max(map(self._writer_of, found.parts), default=NONE)
        if newest > last and newest >= self.filtered_at:
            sources = [self._source(part, place) for part in found.parts]
            is_garbage = any(map(self._is_garbage, found.parts))
            index = self._store(found, self._writer.op_count, is_garbage, before).writer
            inputs = [*old, *(serial for serial in sources if serial != NONE)]
            self._alias(place, inputs, self._row(found, index, is_used=True))
        elif last != NONE and last >= self.filtered_at:
            index = self._store(found, self._writer.op_count, False, before).writer
            self._opaque_write(place, old[0], self._row(found, index, is_used=True))
        else:
            memory = self._store(found, NONE, False)
            memory.follows_filtered_ops = self._may_be_filtered(known, place)
            self._claim(found.parts, _Write(NONE, self._row(found, NONE, is_used=True), False))

    def _take_out(self, tensor: Tensor, place: Place) -> None:
        """A plain output that is a part of a packed input counts as written by the op."""
        memory, index = self._entry(tensor).memory, self._writer.op_count
        if memory is None or memory.size != tensor.untyped_storage().nbytes():
            self._adopt_part(tensor, place, self._packed_write(tensor))
        elif memory.writer != index:
            if memory.has_changed(tensor):
                memory.mark_written(None)
                memory.store(tensor, self._keeper(memory))
            memory.writer, memory.values = index, {}

    def _adopt_part(self, tensor: Tensor, place: Place, write: _Write | None) -> Memory:
        memory = self._adopt(tensor, place)
        memory.writer = self._writer.op_count
        if write and write.is_garbage:
            memory.allocate(tensor)
        else:
            memory.store(tensor, self._keeper(memory))
        return memory

    def _alias(self, place: Place, inputs: list[int], output: int) -> None:
        """An op that stands for the memory that `output` shares with the `inputs`."""
        inputs = list(dict.fromkeys(inputs))
        arguments = {"sources": [{"tensor": at} for at in range(len(inputs))]}
        self._opaque(ALIAS, place, arguments, [], inputs, output)

    def _use(self, part: Tensor) -> _Use:
        return self._uses.setdefault(part.untyped_storage(), _Use())

    def _claim(self, parts: list[Tensor], write: _Write) -> None:
        for part in parts:
            self._use(part).write = write

    def _packed_write(self, part: Tensor) -> _Write | None:
        use = None if self._entry(part).memory else self._uses.get(part.untyped_storage())
        return use.write if use else None

    def _writer_of(self, part: Tensor) -> int:
        if memory := self._entry(part).memory:
            return memory.writer
        return write.op if (write := self._packed_write(part)) else NONE

    def _source(self, part: Tensor, place: Place) -> int:
        if write := self._packed_write(part):
            return write.value
        return NONE if part.is_quantized else self.read(part, place)

    def _is_garbage(self, part: Tensor) -> bool:
        if memory := self._entry(part).memory:
            return memory.state_of(part) != INITIALISED
        return bool((write := self._packed_write(part)) and write.is_garbage and part.numel())
