"""Follows the bytes of one storage: what was stored of it, and what is still uninitialised."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from xxhash import xxh3_128_intdigest as _hash

from opdiff._capture.backlog import Backlog
from opdiff._capture.sketching import BATCHED, OwedSketch, SketchedViews
from opdiff._devices.backend import byte_array, host_bytes
from opdiff._trace import recipes, schema
from opdiff._trace.model import span
from opdiff._trace.patches import make_patch
from opdiff._trace.schema import NONE, Bytes
from opdiff._trace.sketches import Sketch, hash_and_sketch, sketch_of
from opdiff._trace.writer import Place, TraceWriter

SMALL = _PAGE = 1 << 16
_SMALLEST_PATCHED = 1 << 12
# Charged to each patch, so that a chain's length is bounded as well as its bytes.
_PATCH_OVERHEAD = 1 << 10
# Chance leaves a few scattered elements as they were: at most this share, and no run this long.
_MOST_BY_CHANCE, _LONGEST_BY_CHANCE = 1 / 8, 64

Span = tuple[int, Bytes]  # a position in a storage, and the bytes that were there
Mask = npt.NDArray[np.bool_]
Geometry = tuple[int, int]  # a layout's number, and an offset
Seen = tuple[int, int, str | None]  # a value's row, its producer, and its label or None if outdated


class Row(NamedTuple):
    """Where a value lies in its storage. A tensor would keep that alive."""

    extent: tuple[int, int]
    dtype: torch.dtype
    placing: tuple[Any, ...]
    wants_sketch: bool


@dataclass(slots=True)
class Unproven:
    """See `gaps.py`. `writer` is the op that left them, and `rows` are the values that have any."""

    writer: int
    rows: dict[int, Row] = field(default_factory=dict)


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    size = tensor.element_size()
    start = int(tensor.storage_offset()) * size
    if tensor.is_contiguous():
        return start, start + tensor.numel() * size
    return start, start + span(tensor.size(), tensor.stride()) * size


def _under(tensor: torch.Tensor, flags: Mask) -> Mask:
    """By element and byte, given a flag for each byte from the tensor's first on."""
    size = tensor.element_size()
    strides = (*(stride * size for stride in tensor.stride()), 1)
    return np.lib.stride_tricks.as_strided(flags, (*tensor.size(), size), strides)


def _page_hashes(data: Bytes) -> list[int]:
    return [_hash(data[start : start + _PAGE].data) for start in range(0, len(data), _PAGE)]


class Memory:
    """Methods take any tensor that lives in the storage, since holding one would keep it alive.

    Those that take a `writer` store the bytes there. Given None, they only hash them.
    Uninitialised bytes may be someone else's data, and are never stored, so mark a write first.
    """

    # These start as class attributes, since an op's output makes a new instance.
    writer = NONE
    buffer = NONE
    digest = 0
    has_content = False
    follows_filtered_ops = False
    may_be_filled = False  # by a kernel, with the very bytes that `empty` had left there
    unproven: Unproven | None = None
    writes_under_way = 0  # on other threads, whose changes are not from outside
    # False when every byte was written, True when none was, else True for each that was not.
    _unwritten: bool | Mask = False
    _garbage: Any = None  # the bytes as they were while some are unwritten, which shows a write
    _filler: npt.NDArray[Any] | None = None  # eight bytes to repeat in their place, or else zeros
    # Kept once a large storage is used in small parts, which then need not hash all of it.
    _pages: list[int] | None = None
    _patched_bytes = 0
    _sketched: SketchedViews | None = None

    def __init__(self, serial: int, size: int, origin: Place | None, backlog: Backlog) -> None:
        self._backlog = backlog
        self.serial = serial
        self.size = size
        self.origin = origin
        self.values: dict[Geometry, Seen] = {}  # the views with a row since the last write

    def duplicate(self) -> "Memory":
        """For a copy of the storage, whose writes must not show in this one."""
        other = copy.copy(self)
        other.values, other._pages = dict(self.values), copy.copy(self._pages)
        other._unwritten = copy.copy(self._unwritten)
        other._sketched = self._sketched and self._sketched.duplicate()
        return other

    @property
    def is_untouched(self) -> bool:
        return self._unwritten is True

    @property
    def is_initialised(self) -> bool:
        return self._unwritten is False

    @property
    def has_garbage(self) -> bool:
        return self._garbage is not None

    def covered_by(self, tensor: torch.Tensor) -> bool:
        return tensor.nbytes >= self.size and byte_range(tensor) == (0, self.size)

    def allocate(self, tensor: torch.Tensor) -> None:
        """Garbage is not stored, but is hashed, to notice a write from outside the dispatcher."""
        self._unwritten, self._garbage = True, self._copy(tensor)
        self._rehash(tensor, 0, self.size)

    def note_write(self, writer: int) -> None:
        self.writer, self.values = writer, {}
        self.unproven = self.unproven and Unproven(self.unproven.writer)

    def store(self, tensor: torch.Tensor, writer: TraceWriter | None) -> None:
        if self.has_content:
            self._pages, self._patched_bytes, self._sketched = None, 0, None
        self.has_content, self.buffer = self.size > 0, NONE
        if writer is None and self.size > SMALL and self._is_one_run_of_floats(tensor):
            self.digest, sketch = hash_and_sketch(tensor)  # which is about to be asked for
            self._sketched = SketchedViews()
            self._sketched.runs[tensor.dtype, (0, self.size)] = sketch
            self._sketched.is_covered = True
            return
        if self._unwritten is not False and self._garbage is None:
            self._garbage = self._copy(tensor)
        data = self._read(tensor)
        if writer and self.writes_under_way:  # or it could change between hashing and writing
            data = bytes(data)
        self.digest = digest = _hash(data)
        if writer and self.size and self._unwritten is not False:
            digest = _hash(data := self.as_stored(0, np.frombuffer(data, np.uint8)).data)
        if writer and self.size >= recipes.SMALLEST:
            self.buffer = writer.large_buffer(np.frombuffer(data, np.uint8), digest, None)
        elif writer and self.size:
            self.buffer = writer.buffer(data, digest)

    def _is_one_run_of_floats(self, tensor: torch.Tensor) -> bool:
        is_plain = tensor.dtype == torch.float32 and tensor.is_cpu and not tensor.is_neg()
        is_whole = tensor.nbytes == self.size and tensor.is_contiguous()
        return is_plain and is_whole and self._unwritten is False

    def sketch_small(self, data: Any, dtype: torch.dtype, value: int, writer: TraceWriter) -> None:
        """As `sketch`, for a new value whose bytes, `data`, are all of the storage in order."""
        views = self._sketched = SketchedViews()
        owed = views.runs[dtype, (0, self.size)] = self._backlog.batches.add(
            data, dtype, self.digest
        )
        views.is_covered = True
        views.values.add(value)
        self._add_sketch(owed, value, writer)

    def has_sketched(self, value: int) -> bool:
        return self._sketched is not None and value in self._sketched.values

    def as_stored(self, start: int, data: Bytes) -> Bytes:
        if self._unwritten is False:
            return data
        unwritten = self._unwritten_bytes()[start : start + len(data)]
        stored = data * ~unwritten
        if self._filler is not None:
            stored |= (
                np.tile(np.roll(self._filler, -start), len(data) // 8 + 1)[: len(data)] * unwritten
            )
        return stored

    def store_resized(self, tensor: torch.Tensor, writer: TraceWriter | None) -> None:
        """Twins read this as recorded, so the filler must differ when the sides' garbage does."""
        if self._unwritten is not False:
            bits = np.frombuffer(self._hash_whole(tensor).to_bytes(16, "big")[:8], np.uint8)
            self._filler = 0x40 | bits & 7  # a finite number in any dtype
        self.store(tensor, writer)

    def store_after_all(self, tensor: torch.Tensor, writer: TraceWriter) -> None:
        """What was only sketched so far. Its views get new rows, which have the bytes."""
        self.store(tensor, writer)
        self.values = {view: (NONE, seen[1], None) for view, seen in self.values.items()}

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """Whether the bytes under the tensor differ from those last seen."""
        if self.writes_under_way or not tensor.numel():
            return False
        if self.size <= _PAGE:
            return _hash(self._read(tensor)) != self.digest
        start, end = self._whole_pages(*byte_range(tensor))
        if self._pages is not None:
            first = start // _PAGE
            found = _page_hashes(host_bytes(tensor, start, end))
            return found != self._pages[first : first + len(found)]
        data = self._read(tensor)
        if _hash(data) != self.digest:
            return True
        if (end - start) * 2 <= self.size:
            self._pages = _page_hashes(np.frombuffer(data, np.uint8))
        return False

    def before_partial_write(
        self, tensors: list[torch.Tensor], writer: TraceWriter | None
    ) -> Span | None:
        """Keep the bytes that the write may change, if the storage is worth a patch."""
        if self.size < _SMALLEST_PATCHED and self._unwritten is False:
            return None
        starts, ends = zip(*map(byte_range, tensors), strict=True)
        start, end = min(starts), max(ends)
        if writer is None and self._unwritten is False:  # then only their extent matters
            return start, np.broadcast_to(np.uint8(0), end - start)
        if writer and self.buffer == NONE:
            self.store(tensors[0], writer)
        return start, host_bytes(tensors[0], start, end).copy()

    def store_change(self, tensor: torch.Tensor, before: Span, writer: TraceWriter | None) -> None:
        """`before` holds the bytes as they were stored."""
        start, old = before
        end = start + len(old)
        self.has_content, self._sketched = True, None
        if writer is None:
            self.buffer = NONE
        elif self.buffer == NONE or not old.flags.writeable:  # the old bytes were not kept
            return self.store(tensor, writer)
        else:
            patch = make_patch(old, self.as_stored(start, host_bytes(tensor, start, end)), start)
            self._patched_bytes += len(patch) + _PATCH_OVERHEAD
            if self._patched_bytes > self.size:
                return self.store(tensor, writer)
            self.buffer = writer.patched_buffer(self.buffer, self.size, patch)
        return self._rehash(tensor, start, end)

    def _rehash(self, tensor: torch.Tensor, start: int, end: int) -> None:
        if self._pages is None:
            self.digest = self._hash_whole(tensor)
        else:
            start, end = self._whole_pages(start, end)
            found = _page_hashes(host_bytes(tensor, start, end))
            self._pages[start // _PAGE : start // _PAGE + len(found)] = found

    def sketch(self, tensor: torch.Tensor, value: int, writer: TraceWriter, is_used: bool) -> None:
        """For each sight of a value whose bytes are not stored."""
        views = self._sketched = self._sketched or SketchedViews()
        if value in views.values or not tensor.numel():
            return
        extent = byte_range(tensor)
        is_run = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        sketch = views.runs.get((tensor.dtype, extent)) if is_run else None
        if sketch is None:
            spans_all = extent == (0, self.size) and tensor.nbytes >= self.size
            is_known = views.is_covered and (spans_all or tensor.nbytes > self.size)
            if not is_used or is_known or self.state_of(tensor) != schema.INITIALISED:
                return
            sketch = self._sketch_of(tensor, is_whole=is_run and spans_all)
            views.is_covered |= spans_all
            if is_run:
                views.runs[tensor.dtype, extent] = sketch
        views.values.add(value)
        self._add_sketch(sketch, value, writer)

    def _add_sketch(self, sketch: Sketch | OwedSketch, value: int, writer: TraceWriter) -> None:
        if not isinstance(sketch, OwedSketch):
            writer.sketch(value, sketch)
        elif sketch.sketch is None:
            sketch.values.append(value)
        else:
            writer.sketch(value, sketch.sketch)

    def _sketch_of(self, tensor: torch.Tensor, *, is_whole: bool) -> Sketch | OwedSketch:
        if not (is_whole and tensor.is_cpu and self._pages is None):
            return sketch_of(tensor)
        if self.size <= SMALL and tensor.dtype in BATCHED:
            return self._backlog.batches.add(self._read(tensor), tensor.dtype, self.digest)
        return sketch_of(tensor, self.digest)

    def mark_written(self, tensor: torch.Tensor | None, chosen: Mask | None = None) -> None:
        """The tensor's elements, or the chosen ones, are now initialised. None is the storage."""
        if self._unwritten is False:
            return None
        if tensor is None or (chosen is None and self.covered_by(tensor)):
            return self._finish()
        self._unwritten_under(tensor)[... if chosen is None else chosen] = False
        return None if self._unwritten_bytes().any() else self._finish()

    def mark_unwritten(self) -> None:
        self._unwritten = True

    def _finish(self) -> None:
        self._unwritten, self._garbage, self.unproven = False, None, None

    def mark_filled(self, tensor: torch.Tensor) -> None:
        """Code that may write any of the tensor's elements has run. The changed ones it did."""
        if self._unwritten is False or not tensor.numel():
            return None
        if self._filler is not None:  # these gaps are told by their zeros
            self._filler, self.buffer = None, NONE
        start, end = byte_range(tensor)
        word, now = f"u{math.gcd(tensor.element_size(), 8)}", host_bytes(tensor, start, end)
        is_same = self._garbage_on_host()[start:end].view(word) == now.view(word)
        if not is_same.any():
            return self.mark_written(tensor)
        self._unwritten_bytes()[start:end] &= is_same.repeat(len(now) // len(is_same))
        if not self._secrets(tensor).any():  # zeros are stored as zeros, written or not
            return self.mark_written(tensor)
        if self.unproven is None or self.covered_by(tensor):
            self.unproven = Unproven(self.writer)
        return None

    def is_nearly_written(self, tensor: torch.Tensor) -> bool:
        """Whether the gaps look like elements that were written with what they held."""
        gaps = self._unwritten_under(tensor).ravel()
        blocks = gaps[: len(gaps) - len(gaps) % _LONGEST_BY_CHANCE].reshape(-1, _LONGEST_BY_CHANCE)
        secrets = self._secrets(tensor).ravel()
        is_long = blocks.all(1) & secrets[: blocks.size].reshape(blocks.shape).any(1)
        count = np.count_nonzero(secrets.reshape(-1, tensor.element_size()).any(1))
        return bool(count <= _MOST_BY_CHANCE * tensor.numel() and not is_long.any())

    def _secrets(self, tensor: torch.Tensor) -> Mask:
        """For each byte of each element, whether it is unwritten and not zero."""
        start, end = byte_range(tensor)
        is_set = self._garbage_on_host()[start:end] != 0
        return _under(tensor, self._unwritten_bytes()[start:end] & is_set)

    def _copy(self, tensor: torch.Tensor) -> Any:
        data = np.frombuffer(self._read(tensor), np.uint8)
        return data.copy() if data.max(initial=0) else np.zeros(self.size, np.uint8)  # no pages

    def _garbage_on_host(self) -> Bytes:
        return self._garbage  # type: ignore[no-any-return]

    def mark_changed(self, tensor: torch.Tensor, before: Span) -> None:
        """A wrong scatter may write elements that it was not asked to."""
        if self._unwritten is False:
            return
        start, old = before
        size = tensor.element_size()
        changed = (old != host_bytes(tensor, start, start + len(old))).reshape(-1, size).any(axis=1)
        self._unwritten_bytes()[start : start + len(old)] &= ~changed.repeat(size)

    def mark_as(self, previous: "Memory") -> None:
        """Initialised just where that one is, as after a resize, which keeps the old bytes."""
        old = previous._unwritten
        self._unwritten = old is not False or self.size > previous.size
        if self._unwritten and (kept := min(previous.size, self.size)):
            self._unwritten_bytes()[:kept] = old if isinstance(old, bool) else old[:kept]
        self.unproven = previous.unproven and Unproven(previous.unproven.writer)

    def continue_from(self, previous: "Memory") -> None:
        """It is the same memory, so a write since then shows against that one's garbage."""
        self.mark_as(previous)
        self._garbage = previous._garbage

    def state_of(self, tensor: torch.Tensor, chosen: Mask | None = None) -> int:
        if self._unwritten is False or not tensor.numel():
            return schema.INITIALISED
        if self._unwritten is True:
            return schema.UNINITIALISED
        if not (under := self._unwritten_under(tensor)[... if chosen is None else chosen]).any():
            return schema.INITIALISED
        return schema.UNINITIALISED if under.all() else schema.PARTLY_UNINITIALISED

    def written_in(self, tensor: torch.Tensor) -> Mask:
        return np.asarray(~self._unwritten_under(tensor).any(axis=-1))

    def _unwritten_bytes(self) -> Mask:
        if isinstance(self._unwritten, bool):
            self._unwritten = np.full(self.size, self._unwritten)
        return self._unwritten

    def _unwritten_under(self, tensor: torch.Tensor) -> Mask:
        return _under(tensor, self._unwritten_bytes()[byte_range(tensor)[0] :])

    def _whole_pages(self, start: int, end: int) -> tuple[int, int]:
        return start - start % _PAGE, min(end + -end % _PAGE, self.size)

    def _hash_whole(self, tensor: torch.Tensor) -> int:
        return _hash(self._read(tensor))

    def _read(self, tensor: torch.Tensor) -> Any:
        """As a buffer of bytes."""
        if tensor.is_cpu or not self.size:
            return byte_array(self.size).from_address(tensor.untyped_storage().data_ptr())
        return host_bytes(tensor, 0, self.size)
