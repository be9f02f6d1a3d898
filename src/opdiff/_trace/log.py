"""The append-only log that a trace is while it is being recorded.

A block is a header, tensor bytes, then new rows for every table. Rows only refer to what is in
their own block or an earlier one, so any whole number of blocks is a valid trace.
"""

import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from opdiff._trace.schema import HEAP_START, Bytes, Table, Tables, tables_of

LOG_HEADER = struct.Struct("<16sI")
LOG_MAGIC = b"opdiff-trace-log"
_BLOCK_HEADER = struct.Struct("<8sQQQ32x")  # magic, tensor bytes, row bytes, hash of the rows
_BLOCK_MAGIC = b"opdiffBK"
_ALIGNMENT = 64
_BUFFER_SIZE = 1 << 20


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def write_at(file: io.FileIO, position: int, data: Any) -> None:
    remaining = memoryview(data).cast("B")
    file.seek(position)
    while remaining:
        remaining = remaining[file.write(remaining) :]


def read_at(file: io.FileIO, position: int, size: int) -> Bytes:
    """Fewer than `size` bytes come back only where the file ends."""
    data = np.empty(size, np.uint8)
    filled = 0
    while filled < size and (count := _read_into(file, position + filled, data[filled:].data)):
        filled += count
    return data[:filled]


def _read_into(file: io.FileIO, position: int, target: memoryview) -> int:
    if hasattr(os, "preadv"):  # forked readers share the file's position, so it cannot be used
        return os.preadv(file.fileno(), [target[: 1 << 30]], position)
    file.seek(position)
    return file.readinto(target)


class Log:
    """Writes blocks to a new file."""

    def __init__(self, path: Path, version: int) -> None:
        # Unbuffered, so that a forked child holds nothing that it could flush on exit.
        self.file = io.FileIO(path, "x+")
        self.version = version
        self._types = tables_of(version)
        self.rows: dict[str, list[Any]] = {name: [] for name in self._types}
        self.end = HEAP_START
        self._pending = bytearray()
        self._payload_size = 0
        try:
            write_at(self.file, 0, LOG_HEADER.pack(LOG_MAGIC, version))
        except OSError:
            self.file.close()
            path.unlink()
            raise

    @property
    def is_due(self) -> bool:
        return self._payload_size >= _BUFFER_SIZE or len(self.rows["ops"]) >= 4096

    def add_bytes(self, data: Bytes) -> int:
        """Append tensor bytes to the open block, and return their position in the heap."""
        position = self.end + _BLOCK_HEADER.size + self._payload_size
        if len(self._pending) + len(data) > _BUFFER_SIZE:
            self._write_pending()
            write_at(self.file, position, data)
        else:
            self._pending += data.data
            self._pending += bytes(-len(data) % _ALIGNMENT)
        self._payload_size += _aligned(len(data))
        return position - HEAP_START

    def flush(self) -> None:
        """Close the open block. Its header goes last, so a torn block is never seen."""
        if not any(self.rows.values()):
            return
        self._write_pending()
        tables = [_table(self.rows[name], dtype) for name, dtype in self._types.items()]
        counts = np.array([len(table) for table in tables], "<u8")
        rows = b"".join(table.tobytes() for table in (counts, *tables))
        rows_start = self.end + _BLOCK_HEADER.size + self._payload_size
        write_at(self.file, rows_start, rows)
        digest = xxhash.xxh3_64_intdigest(rows)
        header = _BLOCK_HEADER.pack(_BLOCK_MAGIC, self._payload_size, len(rows), digest)
        write_at(self.file, self.end, header)
        self.end = _aligned(rows_start + len(rows))
        self._payload_size = 0
        for table in self.rows.values():
            table.clear()

    def _write_pending(self) -> None:
        if self._pending:
            payload_end = self.end + _BLOCK_HEADER.size + self._payload_size
            write_at(self.file, payload_end - len(self._pending), self._pending)
            self._pending = bytearray()


def _table(rows: list[Any], dtype: np.dtype[Any]) -> Table:
    """Rows come one by one, or many at a time as arrays."""
    in_bulk = rows and isinstance(rows[0], np.ndarray)
    return np.concatenate(rows) if in_bulk else np.array(rows, dtype)


def read_log(file: io.FileIO, version: int) -> Tables:
    """The rows of every whole block, up to the first torn one."""
    types = tables_of(version)
    counts = struct.Struct(f"<{len(types)}Q")
    parts: dict[str, list[Table]] = {name: [np.empty(0, dtype)] for name, dtype in types.items()}
    for rows in _row_sections(file, counts.size):
        position = counts.size
        for (name, dtype), count in zip(types.items(), counts.unpack_from(rows), strict=True):
            parts[name].append(np.frombuffer(rows, dtype, count, position))
            position += count * dtype.itemsize
    return {name: np.concatenate(chunks) for name, chunks in parts.items()}


def _row_sections(file: io.FileIO, least: int) -> Iterator[bytes]:
    file_size = os.fstat(file.fileno()).st_size
    position = HEAP_START
    is_torn = False
    while position + _BLOCK_HEADER.size <= file_size:
        header = read_at(file, position, _BLOCK_HEADER.size).tobytes()
        magic, payload_size, rows_size, digest = _BLOCK_HEADER.unpack(header)
        rows_start = position + _BLOCK_HEADER.size + payload_size
        if magic != _BLOCK_MAGIC or not least <= rows_size <= file_size - rows_start:
            return
        if is_torn:  # only the last block can have been cut short by a crash
            raise ValueError("a block of its log fails its checksum")
        rows = read_at(file, rows_start, rows_size).tobytes()
        is_torn = xxhash.xxh3_64_intdigest(rows) != digest
        if not is_torn:
            yield rows
        position = _aligned(rows_start + rows_size)
