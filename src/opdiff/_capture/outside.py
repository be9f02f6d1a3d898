"""The values that code outside the dispatcher writes: kernels, extensions and compiled graphs."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from opdiff._capture.memory import Memory, Unproven, byte_range
from opdiff._capture.skipping import skip_reason
from opdiff._capture.values import LARGEST_CHECKED_FOR_A_VIEW, PendingWrite, Values
from opdiff._trace.schema import NONE
from opdiff._trace.writer import Place


def _placing(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage().nbytes(), byte_range(tensor), tensor.shape, tensor.stride()


class OutsideValues(Values):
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

    def shows_outside_write(self, inputs: list[torch.Tensor], views: list[torch.Tensor]) -> bool:
        """Checks just the viewed part of a large storage, where an outside write is likely."""
        for view in views:
            if (
                isinstance(sight := self._sight(view), str)
                or sight[1] <= LARGEST_CHECKED_FOR_A_VIEW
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
