"""Reads buffers from a trace file, checking each against its hash."""

import contextlib
import io
import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from opdiff._errors import TraceError
from opdiff._trace import recipes
from opdiff._trace.cores import across_cores
from opdiff._trace.files import damaged
from opdiff._trace.log import read_at, read_each
from opdiff._trace.mapping import MappedFile
from opdiff._trace.patches import apply_patch
from opdiff._trace.schema import NONE, RECIPE, Bytes, Table

_CACHE_BYTES = 256 << 20
_CACHE_ENTRIES = range(4, 4096)  # at least an op's worth, however large they are
_CHUNK = 1 << 22
_DENSE = 4  # buffers that are this share of a range are read with all that lies between them
_CUT = "it was truncated while it was open"


class Heap:
    def __init__(self, path: Path, file: io.FileIO, start: int, buffers: Table) -> None:
        self._path, self._file, self._start, self._buffers = path, file, start, buffers
        if np.any(buffers["start"] + buffers["stored"] > os.fstat(file.fileno()).st_size - start):
            raise damaged(path, "a tensor lies past the end of the file")
        self._rows = np.full(buffers["id"].max(initial=NONE) + 1, NONE)
        self._rows[buffers["id"]] = np.arange(len(buffers))
        # In shared memory, so that forked workers do not hash what another has.
        self._verified = np.frombuffer(mmap.mmap(-1, len(buffers) + 1), bool, len(buffers))
        self._cache: OrderedDict[int, Bytes] = OrderedDict()
        self._cached_bytes = 0
        self._mapped = MappedFile(file)
        self._lock = threading.Lock()

    def holds(self, buffer: int) -> bool:
        return self._row(buffer) != NONE and bool(self._buffers["stored"][self._row(buffer)])

    def size(self, buffer: int) -> int:
        return 0 if self._row(buffer) == NONE else int(self._buffers["size"][self._row(buffer)])

    def content_hash(self, buffer: int) -> tuple[int, int] | None:
        """Equal hashes mean equal bytes. A patched buffer has none."""
        if self._row(buffer) == NONE:
            return None
        _, _, base, _, _, high, low = self._buffers[self._row(buffer)].item()
        return (high, low) if base in (NONE, RECIPE) else None

    def read(self, buffer: int) -> Bytes:
        """The buffer's bytes. They are shared between callers, who must not change them."""
        with self._lock:
            return self._read(buffer, 0)

    def _read(self, buffer: int, depth: int) -> Bytes:
        if buffer not in self._cache:
            self._remember(buffer, self._assemble(buffer, depth))
        self._cache.move_to_end(buffer)
        return self._cache[buffer]

    def gather(self, buffers: Table) -> Bytes | None:
        """Small buffers of one size, as the rows of an array. None if any is patched or absent."""
        if buffers.min() < 0 or buffers.max() >= len(self._rows):
            return None
        found = self._buffers.take(rows := self._rows[buffers])
        size, starts = int(found["stored"][0]), found["start"]
        if rows.min() == NONE or (found["base"] != NONE).any() or (found["stored"] != size).any():
            return None
        first, length = int(starts.min()), int(np.ptp(starts)) + size
        data: Bytes
        if length <= _DENSE * size * len(rows):
            near = self._read_range(first, length, may_map=False)
            data = np.ndarray((length - size + 1, size), np.uint8, near, 0, (1, 1))[starts - first]
        else:
            data = self._read_each(starts, size)
        fresh, flat = np.flatnonzero(~self._verified[rows]), data.reshape(-1).data
        digests = [xxhash.xxh3_128_digest(flat[at : at + size]) for at in (fresh * size).tolist()]
        high, low = np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2).T
        is_bad = (high != found["hash_high"][fresh]) | (low != found["hash_low"][fresh])
        if is_bad.any():
            raise self._failed(int(found["id"][fresh][is_bad][0]))
        self._verified[rows] = True
        return data

    def shares(self, size: int) -> list[Table]:
        """The stored buffers' rows, in the file's order, in pieces of about that many bytes."""
        return self._split(np.flatnonzero(self._buffers["stored"] > 0), size)

    def verify(self, share: Table | None = None) -> None:
        """Check the bytes that no one has read yet."""
        with self._lock:
            rows = np.flatnonzero(self._buffers["stored"] > 0) if share is None else share
            rows = rows[~self._verified[rows]]
            is_made = self._buffers["base"][rows] == RECIPE
            for start, stored in self._buffers[rows[is_made]][["start", "stored"]].tolist():
                with self._refusing():
                    recipes.recipe_in(self._read_range(start, stored))
            across_cores(self._verify_neighbours, self._split(rows[~is_made], _CHUNK))
            self._require_whole()

    def trust(self, share: Table) -> None:
        """Another process has checked these. A recipe is checked only once it is followed."""
        self._verified[share[self._buffers["base"][share] != RECIPE]] = True

    def _split(self, rows: Table, size: int) -> list[Table]:
        rows = rows[self._buffers["start"][rows].argsort(kind="stable")]
        cuts = np.flatnonzero(np.diff(self._buffers["start"][rows] // size)) + 1
        return np.split(rows, cuts) if len(rows) else []

    def _verify_neighbours(self, rows: Table) -> None:
        """They start within one chunk. What lies beyond the next is read a chunk at a time."""
        buffers = self._buffers[rows]
        first, ends = int(buffers["start"][0]), buffers["start"] + buffers["stored"]
        last = min(int(ends.max()), first + 2 * _CHUNK)
        near = self._read_range(first, last - first).data
        for row, start, end in zip(
            *(c.tolist() for c in (rows, buffers["start"], ends)), strict=True
        ):
            digest = xxhash.xxh3_128(near[start - first : end - first])
            for done in range(last, end, _CHUNK):
                digest.update(self._read_range(done, min(_CHUNK, end - done)).data)
            self._check(row, digest.intdigest())

    def close(self) -> None:
        """Raises if anything that was read may have turned to zeros."""
        self._cache.clear()
        if not self._file.closed:
            with self._file:
                self._require_whole()

    def _require_whole(self) -> None:
        if not self._file.closed and self._mapped.was_cut():
            raise damaged(self._path, _CUT)

    def _row(self, buffer: int) -> int:
        return int(self._rows[buffer]) if 0 <= buffer < len(self._rows) else NONE

    def _assemble(self, buffer: int, depth: int) -> Bytes:
        chain = []
        while buffer > NONE and buffer not in self._cache:
            if not self.holds(buffer):
                raise damaged(self._path, f"buffer {buffer} is missing")
            chain.append(self._row(buffer))
            buffer = int(self._buffers["base"][chain[-1]])
        if buffer == RECIPE:
            data = self._make(chain.pop(), depth)
        else:
            data = self._read_stored(chain.pop()) if buffer == NONE else self._cache[buffer]
        data = data.copy() if chain else data  # a mapping is shared with other readers
        for row in reversed(chain):
            with self._refusing():
                apply_patch(data, self._read_stored(row))
        return data

    def _make(self, row: int, depth: int) -> Bytes:
        own, size, _, start, stored, _, _ = self._buffers[row].item()

        def operand(buffer: int) -> Bytes:
            if not (0 <= buffer < own and depth < recipes.DEEPEST):
                raise ValueError("a recipe needs a later buffer, or too many other recipes")
            return self._read(buffer, depth + 1)

        with self._refusing():
            data = recipes.follow(self._read_range(start, stored), size, operand)
        if not self._verified[row]:
            self._check(row, xxhash.xxh3_128_intdigest(data.data))
        return data

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise damaged(self._path, error) from None

    def _read_stored(self, row: int) -> Bytes:
        _, _, _, start, stored, _, _ = self._buffers[row].item()
        data = self._read_range(start, stored)
        if not self._verified[row]:
            self._check(row, xxhash.xxh3_128_intdigest(data.data))
        return data

    def _read_range(self, start: int, size: int, *, may_map: bool = True) -> Bytes:
        with self._reading():
            data = self._mapped.view(self._start + start, size) if may_map else None
            if data is None:
                data = read_at(self._file, self._start + start, size)
        if len(data) < size or self._mapped.was_cut():
            raise damaged(self._path, _CUT)
        return data

    def _read_each(self, starts: Table, size: int) -> Bytes:
        with self._reading():
            data = read_each(self._file, (starts + self._start).tolist(), size)
        if len(data) < len(starts) * size:
            raise damaged(self._path, _CUT)
        return data.reshape(len(starts), size)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        if self._file.closed:
            raise TraceError(f"{self._path} is closed: read its tensors inside the `with` block.")
        try:
            yield
        except OSError as error:
            raise TraceError(f"{self._path} cannot be read: {error.strerror}.") from None

    def _check(self, row: int, digest: int) -> None:
        buffer, _, _, _, _, high, low = self._buffers[row].item()
        if digest != high << 64 | low:
            raise self._failed(buffer)
        self._verified[row] = True

    def _failed(self, buffer: int) -> TraceError:
        return damaged(self._path, f"the tensor bytes of buffer {buffer} fail their checksum")

    def _remember(self, buffer: int, data: Bytes) -> None:
        self._cache[buffer] = data
        self._cached_bytes += len(data)
        while len(self._cache) > _CACHE_ENTRIES.start and (
            self._cached_bytes > _CACHE_BYTES or len(self._cache) > _CACHE_ENTRIES.stop
        ):
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])
