"""The append-only log that a trace is while it is being recorded.

A block is a header, tensor bytes, then new rows for every table. Rows only refer to what is in
their own block or an earlier one, so any whole number of blocks is a valid trace.
"""

import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from opdiff._trace.schema import HEAP_START, Bytes, Tables, tables_of
from opdiff._trace.spool import Spool, write_at

LOG_HEADER = struct.Struct("<16sI")
LOG_MAGIC = b"opdiff-trace-log"
_BLOCK_HEADER = struct.Struct("<8sQQQ32x")  # magic, tensor bytes, row bytes, hash of the rows
_BLOCK_MAGIC = b"opdiffBK"
_LATER_MAGICS = {2: b"opdiffB2", 3: b"opdiffB3"}  # in a log that began in an earlier format
_ALIGNMENT = 64
_BUFFER_SIZE = 1 << 20


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def read_at(file: io.FileIO, position: int, size: int) -> Bytes:
    """Fewer than `size` bytes come back only where the file ends."""
    data = np.empty(size, np.uint8)
    filled = 0
    while filled < size and (count := _read_into(file, position + filled, data[filled:].data)):
        filled += count
    return data[:filled]


def read_each(file: io.FileIO, positions: list[int], size: int) -> Bytes:
    """Many small ranges, one after another."""
    if not hasattr(os, "pread"):
        return np.concatenate([read_at(file, position, size) for position in positions])
    descriptor = file.fileno()
    pieces = [os.pread(descriptor, size, position) for position in positions]
    return np.frombuffer(bytearray().join(pieces), np.uint8)


def _read_into(file: io.FileIO, position: int, target: memoryview) -> int:
    if hasattr(os, "preadv"):  # forked readers share the file's position, so it cannot be used
        return os.preadv(file.fileno(), [target[: 1 << 30]], position)
    file.seek(position)
    return file.readinto(target)


class Summary(NamedTuple):
    """Of all the rows of one table."""

    size: int
    digest: int


class Log:
    """Writes blocks to a new file. `rows` takes each table's new rows, packed."""

    def __init__(self, path: Path, version: int) -> None:
        # Unbuffered, so that a forked child holds nothing that it could flush on exit.
        self.file = io.FileIO(path, "x+")
        self.spool = Spool(self.file)
        self.version = self.first_version = version
        self.rows = {name: bytearray() for name in tables_of(2)}
        # Buffers and states for values in closed blocks. Only the sealed tables have them.
        self.amendments: dict[int, tuple[int, int]] = {}
        self.end = HEAP_START
        self.payload_size = 0
        self._pending = bytearray()
        self._sizes = dict.fromkeys(self.rows, 0)
        self._digests = {name: xxhash.xxh3_64() for name in self.rows}
        try:
            write_at(self.file, 0, LOG_HEADER.pack(LOG_MAGIC, version))
        except OSError:
            self.file.close()
            path.unlink()
            raise

    @property
    def sealed_size(self) -> int:
        """About what the file would take if it were sealed now, which repeats every row."""
        open_rows = sum(map(len, self.rows.values()))
        return self.end + self.payload_size + 2 * open_rows + sum(self._sizes.values())

    def summaries(self) -> dict[str, Summary]:
        names = tables_of(self.version)
        if self.amendments:
            self._digests["values"].reset()
            for name, rows in self.amended_rows():
                if name == "values":
                    self._digests[name].update(rows)
        return {name: Summary(self._sizes[name], self._digests[name].intdigest()) for name in names}

    def amended_rows(self) -> Iterator[tuple[str, memoryview]]:
        """As `logged_rows`."""
        waiting, first = sorted(self.amendments, reverse=True), 0
        for name, rows in logged_rows(self.file, self.first_version):
            if name == "values" and waiting:
                values = np.frombuffer(rows, tables_of(2)[name])
                while waiting and (at := waiting[-1] - first) < len(values):
                    values["buffer"][at], values["state"][at] = self.amendments[waiting.pop()]
                first += len(values)
            yield name, rows

    def add_bytes(self, data: Any) -> int:
        """Append tensor bytes to the open block, and return their position in the heap."""
        position, size = self.end + _BLOCK_HEADER.size + self.payload_size, len(data)
        padding = -size % _ALIGNMENT
        if len(self._pending) + size > _BUFFER_SIZE:
            self._write_pending()
            self.spool.write(position, data)
        else:
            self._pending += memoryview(data)
            if padding:
                self._pending += bytes(padding)
        self.payload_size += size + padding
        return position - HEAP_START

    def flush(self) -> None:
        """Close the open block. Its header goes last, so a torn block is never seen."""
        if not any(self.rows.values()):
            return
        self._write_pending()
        types = tables_of(self.version)
        counts = (len(self.rows[name]) // dtype.itemsize for name, dtype in types.items())
        rows = b"".join([_counts(self.version).pack(*counts), *map(self.rows.__getitem__, types)])
        rows_start = self.end + _BLOCK_HEADER.size + self.payload_size
        self.spool.write(rows_start, rows)
        magic = _BLOCK_MAGIC if self.version == self.first_version else _LATER_MAGICS[self.version]
        digest = xxhash.xxh3_64_intdigest(rows)
        self.spool.write(self.end, _BLOCK_HEADER.pack(magic, self.payload_size, len(rows), digest))
        self.end = _aligned(rows_start + len(rows))
        self.payload_size = 0
        for name, table in self.rows.items():
            self._sizes[name] += len(table)
            self._digests[name].update(table)
            table.clear()

    def _write_pending(self) -> None:
        if self._pending:
            payload_end = self.end + _BLOCK_HEADER.size + self.payload_size
            self.spool.write(payload_end - len(self._pending), self._pending)
            self._pending = bytearray()


def _counts(version: int) -> struct.Struct:
    return struct.Struct(f"<{len(tables_of(version))}Q")


def read_log(file: io.FileIO, version: int) -> Tables:
    """The rows of every whole block, up to the first torn one."""
    found = {name: bytearray() for name in tables_of(version)}
    for name, rows in logged_rows(file, version):
        found.setdefault(name, bytearray()).extend(rows)
    return {name: np.frombuffer(rows, tables_of(2)[name]) for name, rows in found.items()}


def logged_rows(file: io.FileIO, version: int) -> Iterator[tuple[str, memoryview]]:
    """Block by block, each table's name and its new rows."""
    for block_version, rows in _row_sections(file, version):
        counts = _counts(block_version)
        position = counts.size
        types = tables_of(block_version).items()
        for (name, dtype), count in zip(types, counts.unpack_from(rows), strict=True):
            start, position = position, position + count * dtype.itemsize
            if position > len(rows):
                raise ValueError("a block of its log declares more rows than it holds")
            yield name, rows[start:position]


def _row_sections(file: io.FileIO, version: int) -> Iterator[tuple[int, memoryview]]:
    file_size = os.fstat(file.fileno()).st_size
    versions = {_BLOCK_MAGIC: version} | {magic: later for later, magic in _LATER_MAGICS.items()}
    position = HEAP_START
    is_torn = False
    while position + _BLOCK_HEADER.size <= file_size:
        header = read_at(file, position, _BLOCK_HEADER.size).tobytes()
        magic, payload_size, rows_size, digest = _BLOCK_HEADER.unpack(header)
        rows_start = position + _BLOCK_HEADER.size + payload_size
        if magic not in versions:
            return
        if not _counts(versions[magic]).size <= rows_size <= file_size - rows_start:
            return
        if is_torn:  # only the last block can have been cut short by a crash
            raise ValueError("a block of its log fails its checksum")
        rows = read_at(file, rows_start, rows_size).data
        is_torn = xxhash.xxh3_64_intdigest(rows) != digest
        if not is_torn:
            yield versions[magic], rows
        position = _aligned(rows_start + rows_size)
