"""Reads buffers from a trace file, checking each against its hash."""

import io
import os
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import xxhash

from opdiff._errors import TraceError
from opdiff._trace.cores import across_cores
from opdiff._trace.files import damaged
from opdiff._trace.log import read_at
from opdiff._trace.mapping import MappedFile
from opdiff._trace.patches import apply_patch
from opdiff._trace.schema import NONE, Bytes, Table

_CACHE_BYTES = 256 << 20
_CACHE_ENTRIES = range(4, 4096)  # at least an op's worth, however large they are
_CHUNK = 1 << 22
_CUT = "it was truncated while it was open"


class Heap:
    def __init__(self, path: Path, file: io.FileIO, start: int, buffers: Table) -> None:
        self._path, self._file, self._start, self._buffers = path, file, start, buffers
        if np.any(buffers["start"] + buffers["stored"] > os.fstat(file.fileno()).st_size - start):
            raise damaged(path, "a tensor lies past the end of the file")
        self._rows = np.full(buffers["id"].max(initial=NONE) + 1, NONE)
        self._rows[buffers["id"]] = np.arange(len(buffers))
        self._verified = np.zeros(len(buffers), bool)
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
        return (high, low) if base == NONE else None

    def read(self, buffer: int) -> Bytes:
        """The buffer's bytes. They are shared between callers, who must not change them."""
        with self._lock:
            if buffer not in self._cache:
                self._remember(buffer, self._assemble(buffer))
            self._cache.move_to_end(buffer)
            return self._cache[buffer]

    def verify(self) -> None:
        """Check the bytes that no one has read yet."""
        with self._lock:
            rows = np.flatnonzero(~self._verified & (self._buffers["stored"] > 0))
            rows = rows[self._buffers["start"][rows].argsort(kind="stable")]
            cuts = np.flatnonzero(np.diff(self._buffers["start"][rows] // _CHUNK)) + 1
            across_cores(self._verify_neighbours, np.split(rows, cuts) if len(rows) else [])
            self._require_whole()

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

    def _assemble(self, buffer: int) -> Bytes:
        chain = []
        while buffer != NONE and buffer not in self._cache:
            if not self.holds(buffer):
                raise damaged(self._path, f"buffer {buffer} is missing")
            chain.append(self._row(buffer))
            buffer = int(self._buffers["base"][chain[-1]])
        data = self._read_stored(chain.pop()) if buffer == NONE else self._cache[buffer]
        data = data.copy() if chain else data  # a mapping is shared with other readers
        for row in reversed(chain):
            try:
                apply_patch(data, self._read_stored(row))
            except ValueError as error:
                raise damaged(self._path, error) from None
        return data

    def _read_stored(self, row: int) -> Bytes:
        _, _, _, start, stored, _, _ = self._buffers[row].item()
        data = self._read_range(start, stored)
        if not self._verified[row]:
            self._check(row, xxhash.xxh3_128_intdigest(data.data))
        return data

    def _read_range(self, start: int, size: int) -> Bytes:
        if self._file.closed:
            raise TraceError(f"{self._path} is closed: read its tensors inside the `with` block.")
        try:
            if (data := self._mapped.view(self._start + start, size)) is None:
                data = read_at(self._file, self._start + start, size)
        except OSError as error:
            raise TraceError(f"{self._path} cannot be read: {error.strerror}.") from None
        if len(data) < size or self._mapped.was_cut():
            raise damaged(self._path, _CUT)
        return data

    def _check(self, row: int, digest: int) -> None:
        buffer, _, _, _, _, high, low = self._buffers[row].item()
        if digest != high << 64 | low:
            raise damaged(self._path, f"the tensor bytes of buffer {buffer} fail their checksum")
        self._verified[row] = True

    def _remember(self, buffer: int, data: Bytes) -> None:
        self._cache[buffer] = data
        self._cached_bytes += len(data)
        while len(self._cache) > _CACHE_ENTRIES.start and (
            self._cached_bytes > _CACHE_BYTES or len(self._cache) > _CACHE_ENTRIES.stop
        ):
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])
