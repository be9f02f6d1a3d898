"""Gives each tensor that an op reads or writes a row in the values table."""

import abc
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from xxhash import xxh3_128_intdigest

from opdiff._capture.accelerated import DeviceMemory
from opdiff._capture.arithmetic import arithmetic_of
from opdiff._capture.memory import SMALL, Geometry, Mask, Memory, Span, Unproven, byte_range
from opdiff._capture.scatters import chosen_by, reads_what_it_writes
from opdiff._capture.sketching import BATCHED
from opdiff._capture.skipping import skip_reason, without_elements
from opdiff._capture.storages import Held, Sight, Storages
from opdiff._capture.storing import Storing
from opdiff._devices.backend import host_bytes
from opdiff._trace import recipes, schema
from opdiff._trace.schema import CHANGED_OUTSIDE, NONE, OPAQUE_WRITE
from opdiff._trace.writer import Place, TraceWriter

# A view reads no elements, so it is not worth hashing more than this to check its input.
LARGEST_CHECKED_FOR_A_VIEW = 1 << 20


@dataclass(slots=True)
class PendingWrite:
    """The tensors of one storage that an op is about to write: all their elements, or `chosen`."""

    tensors: list[torch.Tensor]
    memory: Memory | None
    before: Span | None
    chosen: Mask | None
    is_sure: bool = True  # that it writes all of those

    def stayed_in_range(self) -> bool:
        """An `out=` argument may grow within its storage."""
        start, old = self.before or (0, ())
        ranges = (byte_range(tensor) for tensor in self.tensors if tensor.numel())
        return all(start <= low and high <= start + len(old) for low, high in ranges)


class Values(Storages):
    """For plain tensors. `PackedValues` adds the others."""

    def __init__(self, writer: TraceWriter, storing: Storing) -> None:
        super().__init__(writer, storing)
        self.filtered_at = NONE  # the number of recorded ops when one was last filtered out
        self._checked_uses: dict[tuple[Any, ...], int] = {}  # and the last step of each
        self._sites_with_changes: set[int] = set()

    def is_recorded(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded op gave the tensor the elements that it has now."""
        memory = None if skip_reason(tensor) else self._entry(tensor).memory
        if memory is None or memory.size != tensor.untyped_storage().nbytes():
            return False
        return memory.writer != NONE and not memory.has_changed(tensor)

    def read(self, tensor: torch.Tensor, place: Place, for_view: bool = False) -> int:
        """The value that the tensor has now."""
        if isinstance(sight := self._sight(tensor), str):
            return self._read_other(tensor, sight, place, is_used=not for_view)
        entry, size, geometry = sight
        memory, is_used = entry.memory, not for_view
        if memory is None or memory.size != size:
            memory, is_used = self._first_seen(tensor, place), True
        elif for_view and size > LARGEST_CHECKED_FOR_A_VIEW:
            pass
        elif isinstance(memory, DeviceMemory) and self._may_check_later(memory, place, geometry):
            return self._read_on_trust(tensor, memory, place, sight, is_used)
        elif memory.has_changed(tensor) or (
            memory.may_be_filled and memory.is_untouched and is_used
        ):
            self._sites_with_changes.add(place.site)
            memory, is_used = self._changed_from_outside(tensor, memory, place), True
        elif memory.buffer == NONE and is_used and memory.has_content and self._storing.keeps(size):
            memory.store_after_all(tensor, self._writer)
        return self._value(tensor, entry, geometry, NONE, is_used)

    def prove(self, tensor: torch.Tensor, place: Place, is_read: bool = True) -> bool:
        """Count its unproven elements as written, if it `is_read` or they are few. After `read`."""
        memory = self.unfinished(tensor) if self.gaps.has_unproven else None
        if not (memory and memory.unproven) or memory.state_of(tensor) == schema.INITIALISED:
            return False
        if not (is_read or memory.is_nearly_written(tensor)):
            return False
        if memory.unproven.writer != memory.writer:  # too late to amend the write that left them
            memory = self._changed_from_outside(tensor, memory, place)
        self.gaps.fill(tensor, memory, self._keeper(memory))
        return True

    def _may_check_later(self, memory: DeviceMemory, place: Place, geometry: Geometry) -> bool:
        """Once a line has been seen to get its inputs unchanged, also after an optimizer's step."""
        use = place.site, place.phase, geometry[0], memory.origin and memory.origin.site
        is_first = self._checked_uses.get(use, NONE) < min(place.step, 1)
        self._checked_uses[use] = place.step
        is_doubtful = place.site in self._sites_with_changes or self.filtered_at > memory.writer
        return memory.can_check_later and not (is_first or is_doubtful or self._storing.zoom)

    def _read_on_trust(
        self, tensor: torch.Tensor, memory: DeviceMemory, place: Place, sight: Sight, is_used: bool
    ) -> int:
        """If it has changed after all, the op's input is withdrawn before its block is written."""

        def withdraw() -> None:
            self._sites_with_changes.add(place.site)
            self._writer.replace_input(first, serial, self._missing(layout, NONE))

        serial = self._value(tensor, sight[0], sight[2], NONE, is_used)
        first = self._writer.operand_count
        layout = without_elements(tensor, CHANGED_OUTSIDE)
        memory.check_later(tensor, withdraw)
        return serial

    def read_familiar(self, tensors: list[torch.Tensor]) -> list[int] | None:
        """As `read`, but quicker, if all are small, and just as they were last seen.

        They must be on the CPU: another device's storage may not even be asked for its address.
        """
        serials, entries, layouts = [], self._entries, self._host_layouts
        try:
            for tensor in tensors:
                storage = tensor.untyped_storage()
                entry = entries[id(storage)]
                memory: Any = entry.memory
                layout = layouts[tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()]
                serial, _, label = memory.values[layout[0], tensor.storage_offset()]
                if not (
                    label == entry.label
                    and memory.unproven is None
                    and memory.size == storage.nbytes() <= SMALL
                    and (
                        memory.buffer != NONE
                        or (memory.has_sketched(serial) and not self._storing.keeps_all)
                    )
                    and xxh3_128_intdigest(entry.bytes_at(storage.data_ptr(), memory.size))
                    == memory.digest
                ):
                    return None
                serials.append(serial)
        except (KeyError, AttributeError, RuntimeError):
            return None
        return serials

    def output_fresh(
        self, tensor: torch.Tensor, place: Place, name: str, args: tuple[Any, ...]
    ) -> int | None:
        """As `output`, but quicker, for new memory on the CPU, from the op `name` with `args`."""
        if not tensor.is_cpu:
            return None
        try:
            storage = tensor.untyped_storage()
            offset: Any = tensor.storage_offset()
            dtype, size, address = tensor.dtype, storage.nbytes(), storage.data_ptr()
            key = dtype, tensor.shape, tensor.stride(), tensor.is_neg()
            if key not in self._host_layouts and not skip_reason(tensor):
                self._layout(tensor, "")
            layout, reach, is_run = self._host_layouts[key]
        except (KeyError, RuntimeError):
            return None
        end = (offset + reach) * dtype.itemsize
        if not (address and id(storage) not in self._entries and 0 < end <= size):
            return None
        is_kept = self._storing.keeps(size)
        if not (is_kept or (is_run and end == size <= SMALL and not offset and dtype in BATCHED)):
            return None
        writer, entry = self._writer, self._new_entry(storage)
        memory = entry.memory = Memory(next(self._serials), size, place, self._backlog)
        memory.digest = digest = xxh3_128_intdigest(data := entry.bytes_at(address, size))
        if size >= recipes.SMALLEST:
            guess = arithmetic_of(name, args, tensor)
            memory.buffer = writer.large_buffer(host_bytes(tensor, 0, size), digest, guess)
        elif is_kept:
            memory.buffer = writer.buffer(data, digest)
        memory.writer = index = writer.op_count
        memory.has_content = True
        serial = writer.value(layout, offset, memory.buffer, memory.serial, index, index, 0, 0)
        memory.values[layout, offset] = serial, index, ""
        if not is_kept:
            memory.sketch_small(data, dtype, serial, writer)
        return serial

    def before_scatter(self, name: str, arguments: dict[str, Any]) -> Mask | None:
        """The elements that it will write, where some are uninitialised. Ask before `read`."""
        tensor = arguments["self"]
        if (memory := self.unfinished(tensor)) is None or not tensor.numel():
            return None
        chosen = chosen_by(name, arguments)
        is_read = chosen is not None and reads_what_it_writes(name, arguments)
        if (
            is_read
            and memory.buffer != NONE
            and memory.unproven is None
            and memory.state_of(tensor, chosen) != schema.INITIALISED
        ):
            memory.mark_written(tensor, chosen)  # replay needs the garbage that it computes with
            memory.store_after_all(tensor, self._writer)
        return chosen

    def unfinished(self, tensor: torch.Tensor) -> Memory | None:
        """Its storage's memory, if any of that is uninitialised."""
        memory = None if skip_reason(tensor) else self._entry(tensor).memory
        is_current = memory is not None and memory.size == tensor.untyped_storage().nbytes()
        return memory if memory and is_current and not memory.is_initialised else None

    def prepare(
        self, written: list[torch.Tensor], scatters: bool, chosen: Mask | None, is_sure: bool
    ) -> list[PendingWrite]:
        by_storage = defaultdict(list)
        for tensor in written:
            if not self._is_skipped(tensor):
                by_storage[tensor.untyped_storage()._cdata].append(tensor)
        pending = []
        for tensors in by_storage.values():
            memory = self._entry(tensors[0]).memory
            parts = [tensor for tensor in tensors if tensor.numel()]
            before = None
            if memory and parts and (scatters or not any(map(memory.covered_by, parts))):
                before = memory.before_partial_write(parts, self._keeper(memory))
            if memory:
                memory.writes_under_way += 1
            pending.append(PendingWrite(tensors, memory, before, chosen, is_sure))
        return pending

    def commit(self, write: PendingWrite, place: Place, raised: bool) -> None:
        """Store what the op now being recorded did to one of its arguments' storages."""
        tensor = write.tensors[0]
        if write.memory:
            write.memory.writes_under_way -= 1
        if self._is_skipped(tensor):
            return
        memory = self._entry(tensor).memory
        before = write.before if memory is write.memory and write.stayed_in_range() else None
        is_resized = memory is None or memory.size != tensor.untyped_storage().nbytes()  # an out=
        if memory is None or is_resized:
            memory, before = self._adopt(tensor, place, like=memory), None
        memory.note_write(self._writer.op_count)
        stored = before and (before[0], memory.as_stored(*before))
        if before and write.chosen is not None:
            memory.mark_changed(tensor, before)
        for written in () if raised else write.tensors:
            if write.is_sure or is_resized:
                memory.mark_written(written, write.chosen)
            else:
                memory.mark_filled(written)
        if stored is None:
            memory.store(tensor, self._keeper(memory))
        else:
            memory.store_change(tensor, stored, self._keeper(memory))

    def output(self, tensor: torch.Tensor, place: Place, allocates: bool, views: bool) -> int:
        """The value of an output of the op now being recorded."""
        index = self._writer.op_count
        if isinstance(sight := self._sight(tensor), str):
            return self._output_other(tensor, sight, allocates, views)
        entry, size, geometry = sight
        previous = entry.memory
        if previous is not None and previous.size == size:
            pass
        elif views and not allocates:  # as `set_` makes of a DataLoader's batch
            self._adopt_outside_data(tensor, place)
        else:
            inside = entry.inside
            memory = self._adopt(tensor, place, like=previous if allocates else None)
            memory.writer = index
            self._continue_unseen(tensor, memory, inside)
            if allocates and not (previous and previous.has_content):
                memory.allocate(tensor)
            elif allocates:
                memory.store_resized(tensor, self._keeper(memory))
            else:
                memory.store(tensor, self._writer if self._storing.keeps(size) else None)
        return self._value(tensor, entry, geometry, index, not (views or allocates))

    def inherit_gaps(self, copy: torch.Tensor, source: torch.Tensor, place: Place) -> None:
        """A new copy of a partly written tensor has the same gaps. Call before `output`."""
        known = self.unfinished(source)
        if not known or known.state_of(source) != schema.PARTLY_UNINITIALISED or skip_reason(copy):
            return
        if self._entry(copy).memory is None:
            memory = self._adopt(copy, place)
            memory.writer = self._writer.op_count
            memory.allocate(copy)
            memory.mark_written(copy, known.written_in(source))
            memory.store(copy, self._keeper(memory))

    def _changed_from_outside(self, tensor: torch.Tensor, memory: Memory, place: Place) -> Memory:
        """Numpy, Triton or an extension wrote here. Unless it is new input, that is an op."""
        if memory.writer < self.filtered_at or (memory.origin is None and memory.writer == NONE):
            return self._adopt_outside_data(tensor, place, memory)
        whole, index = self._whole(tensor, memory), self._writer.op_count
        before = self._current(whole, NONE, is_used=False)
        memory.note_write(index)
        memory.mark_filled(whole)
        memory.unproven = memory.unproven and Unproven(index)
        memory.store(tensor, self._keeper(memory))
        origin = (memory.origin or place)._replace(thread=place.thread, step=place.step)
        self._opaque_write(origin, before, self._current(whole, index, is_used=True))
        return memory

    def _whole(self, tensor: torch.Tensor, memory: Memory) -> torch.Tensor:
        if memory.covered_by(tensor):
            return tensor
        return tensor.detach().as_strided((memory.size // tensor.element_size(),), (1,), 0)

    def _opaque_write(self, place: Place, before: int, after: int) -> None:
        self._opaque(OPAQUE_WRITE, place, {"self": {"tensor": 0}}, [[0, 0]], [before], after)

    def _opaque(
        self, name: str, place: Place, arguments: Any, written: Any, inputs: list[int], output: int
    ) -> None:
        writer = self._writer
        writer.op(
            (writer.string(name), writer.string("default"), schema.KINDS.index("opaque")),
            place,
            writer.json(arguments),
            writer.json({"returned": {"tensor": 0}, "written": written}),
            inputs,
            [output],
        )

    @abc.abstractmethod
    def _read_other(self, tensor: torch.Tensor, reason: str, place: Place, is_used: bool) -> int:
        """As `read`, for a tensor that has this `skip_reason`."""

    @abc.abstractmethod
    def _output_other(
        self, tensor: torch.Tensor, reason: str, allocates: bool, views: bool, is_new: bool = True
    ) -> int:
        """The same for `output` and `observe`."""

    @abc.abstractmethod
    def _first_seen(self, tensor: torch.Tensor, place: Place) -> Memory:
        """For an input whose storage has no memory yet."""

    def _adopt_outside_data(
        self, tensor: torch.Tensor, place: Place, previous: Memory | None = None
    ) -> Memory:
        previous = previous or self._entry(tensor).inside
        self._continue_unseen(tensor, memory := self._adopt(tensor, None), previous)
        memory.store(tensor, self._keeper(memory))
        memory.follows_filtered_ops = self._may_be_filtered(self._entry(tensor), place)
        return memory

    def _continue_unseen(
        self, tensor: torch.Tensor, memory: Memory, earlier: Memory | None
    ) -> None:
        """Code that was not recorded has had the storage since it was `earlier`."""
        if earlier and earlier.size == memory.size and not earlier.is_initialised:
            memory.continue_from(earlier)
            memory.unproven = None
            memory.mark_filled(self._whole(tensor, memory))

    def _may_be_filtered(self, held: Held, place: Place) -> bool:
        return self.filtered_at != NONE and bool(place.step or not held.label)
