"""Gives each tensor that an op reads or writes a row in the values table."""

import abc
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from xxhash import xxh3_128_intdigest

from opdiff._capture.accelerated import DeviceMemory
from opdiff._capture.arithmetic import arithmetic_of
from opdiff._capture.backlog import Backlog
from opdiff._capture.gaps import Gaps
from opdiff._capture.memory import SMALL, Geometry, Mask, Memory, Span, Unproven, byte_range
from opdiff._capture.scatters import chosen_by, reads_what_it_writes
from opdiff._capture.sketching import BATCHED
from opdiff._capture.skipping import skip_reason, without_elements
from opdiff._capture.storing import Storing
from opdiff._devices.backend import byte_array, describe_device, host_bytes
from opdiff._trace import Layout, recipes, schema
from opdiff._trace.model import span
from opdiff._trace.schema import CHANGED_OUTSIDE, FROM_FILTERED_OPS, NONE, OPAQUE_WRITE
from opdiff._trace.writer import Place, TraceWriter

# A view reads no elements, so it is not worth hashing more than this to check its input.
_LARGEST_CHECKED_FOR_A_VIEW = 1 << 20
_PLAIN = torch.Tensor, torch.nn.Parameter


class Held(Protocol):
    """What is known of a tensor's memory."""

    label: str
    memory: Memory | None


class _Entry(weakref.ref[torch.UntypedStorage]):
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


_Sight = tuple[_Entry, int, Geometry]  # a tensor's storage, that one's size, and its place there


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


def _placing(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage().nbytes(), byte_range(tensor), tensor.shape, tensor.stride()


class Values(abc.ABC):
    """For plain tensors. `PackedValues` adds the others."""

    def __init__(self, writer: TraceWriter, storing: Storing) -> None:
        self.filtered_at = NONE  # the number of recorded ops when one was last filtered out
        self.has_complex = False
        self._writer = writer
        self._storing = storing
        entries = self._entries = dict[int, _Entry]()
        self._forget = lambda entry: entries.pop(entry.key, None)
        self._serials = itertools.count()
        self._layouts: dict[tuple[Any, ...], int] = {}
        # A layout's number, its span, and whether it is contiguous.
        self._host_layouts: dict[tuple[Any, ...], tuple[int, int, bool]] = {}
        self._backlog = Backlog(writer)
        self.gaps = Gaps(writer, self._backlog)
        self._checked_uses: dict[tuple[Any, ...], int] = {}  # and the last step of each
        self._sites_with_changes: set[int] = set()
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
        elif for_view and size > _LARGEST_CHECKED_FOR_A_VIEW:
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

    def note_inside(self, tensor: torch.Tensor, allocates: bool) -> None:
        """An op inside a custom op has allocated the tensor, or else overwritten it."""
        if skip_reason(tensor):
            return
        entry = self._entry(tensor)
        if entry.inside and entry.inside.size != tensor.untyped_storage().nbytes():
            entry.inside = None
        if allocates and not (entry.memory or entry.inside):
            memory = self._adopt(tensor, None)
            memory.allocate(tensor)
            entry.inside, entry.memory = memory, None
        elif entry.inside and not allocates:
            entry.inside.mark_written(tensor)

    def _may_check_later(self, memory: DeviceMemory, place: Place, geometry: Geometry) -> bool:
        """Once a line has been seen to get its inputs unchanged, also after an optimizer's step."""
        use = place.site, place.phase, geometry[0], memory.origin and memory.origin.site
        is_first = self._checked_uses.get(use, NONE) < min(place.step, 1)
        self._checked_uses[use] = place.step
        is_doubtful = place.site in self._sites_with_changes or self.filtered_at > memory.writer
        return memory.can_check_later and not (is_first or is_doubtful or self._storing.zoom)

    def _read_on_trust(
        self, tensor: torch.Tensor, memory: DeviceMemory, place: Place, sight: _Sight, is_used: bool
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

    def shows_outside_write(self, inputs: list[torch.Tensor], views: list[torch.Tensor]) -> bool:
        """Checks just the viewed part of a large storage, where an outside write is likely."""
        for view in views:
            if (
                isinstance(sight := self._sight(view), str)
                or sight[1] <= _LARGEST_CHECKED_FOR_A_VIEW
            ):
                continue
            entry, memory = sight[0], sight[0].memory
            if memory is None or memory.size != sight[1] or any(view is t for t in inputs):
                continue
            # Memory shared with numpy cannot be resized, nor can mapped weights, which have labels.
            # Extensions fill what `empty` gave them.
            is_shared = not (view.untyped_storage().resizable() or entry.label)
            if (memory.is_untouched or is_shared) and memory.has_changed(view):
                return True
        return False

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

    def stand_in(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        """Let a copy of a whole storage, which has just been read, count as that storage."""
        known, entry = self._entry(original), self._entry(copy)
        entry.memory, entry.label = known.memory and known.memory.duplicate(), known.label

    def observe(
        self,
        tensors: Sequence[torch.Tensor],
        place: Place,
        *,
        kept: Sequence[torch.Tensor] = (),
        twins: Sequence[torch.Tensor] = (),
        is_sure: bool = True,
    ) -> list[int]:
        """The outputs of the op now being recorded, which stands for code that is not dispatched.

        It wrote all but `kept`, except where their eager `twins` are unwritten. Unless that
        `is_sure`, it wrote what has changed.
        """
        index, old = self._writer.op_count, set(map(id, kept))
        written: dict[Memory, torch.Tensor] = {}
        for tensor, twin in itertools.zip_longest(tensors, twins):
            if skip_reason(tensor):
                continue
            known = self._entry(tensor).memory
            if known and known.size != tensor.untyped_storage().nbytes():
                known = None
            if known in written:
                memory = known
            elif known is None or (id(tensor) not in old and known.writer != index):
                written[memory := self._adopt(tensor, place)] = tensor
                memory.writer = index
                if known:
                    memory.continue_from(known)
                elif twin is not None or not memory.covered_by(tensor):
                    memory.mark_unwritten()  # such as the padding between rows
            else:
                continue
            if known and not is_sure and memory.has_garbage:
                memory.mark_filled(self._whole(tensor, memory))
            else:
                self._mark_like(tensor, memory, twin)
        for memory, tensor in written.items():
            memory.store(tensor, self._keeper(memory))
        return [
            self._output_other(tensor, reason, False, False, id(tensor) not in old)
            if (reason := skip_reason(tensor))
            else self._current(tensor, index, is_used=True)
            for tensor in tensors
        ]

    def _mark_like(self, tensor: torch.Tensor, memory: Memory, twin: torch.Tensor | None) -> None:
        like = None if twin is None or twin.shape != tensor.shape else self.unfinished(twin)
        if like is None or twin is None:
            memory.mark_written(tensor)
            return
        if _placing(twin) == _placing(tensor):
            memory.mark_as(like)
        elif tensor.numel():
            memory.mark_written(tensor, like.written_in(twin))
        if like.unproven and not memory.is_initialised:
            memory.unproven = Unproven(memory.writer)

    def written_by_launch(self, inputs: list[torch.Tensor]) -> tuple[list[int], list[PendingWrite]]:
        """The positions of the inputs that have changed, and those writes."""
        positions, writes = [], dict[int, PendingWrite]()
        for at, tensor in enumerate(inputs):
            if self._is_skipped(tensor) or (memory := self._entry(tensor).memory) is None:
                continue
            if memory.has_changed(tensor):
                positions.append(at)
                write = writes.setdefault(id(memory), PendingWrite([], None, None, None, False))
                write.tensors.append(tensor)
            memory.may_be_filled = memory.is_untouched
        return positions, list(writes.values())

    def offer_again(self, inputs: list[torch.Tensor]) -> None:
        """A kernel's argument is no sign of having been filled: it may be a placeholder."""
        for tensor in inputs:
            if not self._is_skipped(tensor) and (memory := self._entry(tensor).memory):
                memory.may_be_filled = False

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
    def _held(self, tensor: torch.Tensor) -> Held | None:
        """None for a tensor that is skipped."""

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

    def _sight(self, tensor: torch.Tensor) -> _Sight | str:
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

    def _entry(self, tensor: torch.Tensor) -> _Entry:
        storage = tensor.untyped_storage()
        return self._entries.get(id(storage)) or self._new_entry(storage)

    def _new_entry(self, storage: torch.UntypedStorage) -> _Entry:
        entry = self._entries[id(storage)] = _Entry(storage, self._forget)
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
