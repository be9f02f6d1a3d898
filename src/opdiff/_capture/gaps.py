"""Elements of `empty` memory that code other than torch's own ops has left as they were.

It may have written the very bytes that were there, as it does after a warm-up. Or it wrote only a
part, and they are someone else's data. So they are unproven, and count as unwritten until the
program reads them. The values that were recorded meanwhile are then amended.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opdiff._capture.backlog import Backlog
from opdiff._capture.memory import Memory, Row, byte_range
from opdiff._capture.scatters import reads_what_it_writes
from opdiff._capture.signatures import Signature
from opdiff._ops.traits import functional_name, unread_arguments
from opdiff._trace.schema import INITIALISED, NONE
from opdiff._trace.sketches import unobserved
from opdiff._trace.writer import TraceWriter


class Gaps:
    def __init__(self, writer: TraceWriter, backlog: Backlog) -> None:
        self.has_unproven = False
        self._writer, self._backlog = writer, backlog
        # While an eager twin runs: sizes by memory, and by whether its gaps were sure.
        self._sizes: dict[tuple[Memory, bool], set[int]] | None = None

    def note_value(self, tensor: torch.Tensor, memory: Memory, serial: int, is_own: bool) -> None:
        """A new value in unfinished memory. `is_own` if the op that wrote that has returned it."""
        self.has_unproven |= memory.unproven is not None
        if self._sizes is not None:
            key = memory, memory.unproven is None
            self._sizes.setdefault(key, set()).update(_gapped_sizes(tensor, memory))
        if memory.unproven and memory.state_of(tensor) != INITIALISED:
            placing = tensor.shape, tensor.stride(), tensor.storage_offset()
            wants_sketch = is_own and not (tensor.is_conj() or tensor.is_neg())
            row = Row(byte_range(tensor), tensor.dtype, placing, wants_sketch)
            memory.unproven.rows[serial] = row

    def fill(self, tensor: torch.Tensor, memory: Memory, keeper: TraceWriter | None) -> None:
        """Store the tensor's unproven elements, as a part of the write that left them."""
        if memory.unproven is None or not (before := memory.before_partial_write([tensor], keeper)):
            return
        rows, stored = memory.unproven.rows, (before[0], memory.as_stored(*before))
        memory.mark_written(tensor)
        memory.store_change(tensor, stored, keeper)
        self._backlog.settle()
        start, end = byte_range(tensor)
        for serial, row in list(rows.items()):
            if row.extent[0] < end and start < row.extent[1]:
                state = memory.state_of(view := _view_at(row, tensor))
                self._writer.amend(serial, memory.buffer, state)
                if state == INITIALISED:
                    del rows[serial]
                    if memory.buffer == NONE and row.wants_sketch:
                        memory.sketch(view, serial, self._writer, True)

    def watch(self) -> None:
        self._sizes = {}

    def sizes(self, unfinished: Iterable[tuple[torch.Tensor, Memory]]) -> set[int]:
        """In elements, of what is partly written: among these, or since `watch`."""
        seen, self._sizes = self._sizes or {}, None
        real = (own for (memory, is_sure), own in seen.items() if is_sure or memory.unproven)
        return set[int]().union(*real, *(_gapped_sizes(*each) for each in unfinished))


def _gapped_sizes(tensor: torch.Tensor, memory: Memory) -> set[int]:
    if memory.is_untouched:
        return set()
    whole = memory.size // tensor.element_size()
    return {whole} if memory.state_of(tensor) == INITIALISED else {whole, tensor.numel()}


def _view_at(row: Row, tensor: torch.Tensor) -> torch.Tensor:
    with unobserved():
        handle = tensor.detach().as_strided((0,), (1,), 0)  # a device need not have `set_`
        torch._C._set_conj(handle, False)
        torch._C._set_neg(handle, False)
        handle = handle if handle.dtype == row.dtype else handle.view(row.dtype)
        return handle.as_strided(*row.placing)


def uses(signature: Signature, arguments: dict[str, Any]) -> Iterator[tuple[torch.Tensor, bool]]:
    """The tensors whose elements an op may read, each with whether it surely reads them all."""
    name = signature.name
    unread = set(unread_arguments(name))
    is_known = name.startswith(("aten.", "prims.")) or signature.kind == "collective"
    if signature.kind == "collective" or (is_known and not name.endswith("_")):
        unread |= set(signature.writes)
    is_patched = signature.scatters and not reads_what_it_writes(functional_name(name), arguments)
    for key, argument in arguments.items():
        for leaf in () if key in unread else tree_leaves(argument):
            if isinstance(leaf, torch.Tensor):
                yield leaf, is_known and not (is_patched and key == "self")
