"""Seals a log into an HDF5 file in place, and reads the tables of a sealed one."""

import io
import os
import zlib
from typing import Any

import h5py
import numpy as np
import xxhash

from opdiff._trace.limits import MOST_INFLATION, check_rows
from opdiff._trace.log import Log, read_at
from opdiff._trace.schema import (
    FORMAT_NAME,
    FORMAT_VERSION,
    HEAP_START,
    Bytes,
    Table,
    Tables,
    tables_of,
)
from opdiff._trace.spool import write_at

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_DEFLATED = [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]
_SMALLEST_DEFLATED = 1 << 12  # below this, a chunk's index takes more than is saved
_LARGEST_CHUNK = 1 << 31


class ForeignFile(Exception):
    """Sound HDF5, but no trace."""


class NewerFormat(Exception):
    """A trace in the format version that this holds."""


class _CapturedWrites(io.RawIOBase):
    """A file that keeps HDF5's writes in memory, so that the library never touches the disk."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = 0
        self._position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        written = bytes(data)
        self.writes.append((self._position, written))
        self._position += len(written)
        self.size = max(self.size, self._position)
        return len(written)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        target[:] = bytes(len(target))
        begin = self._position
        for start, data in self.writes:
            low, high = max(start, begin), min(start + len(data), begin + len(target))
            if low < high:
                target[low - begin : high - begin] = data[low - start : high - start]
        self._position += len(target)
        return len(target)


def seal(log: Log) -> None:
    """Wrap HDF5 metadata around a log. Until the last write, the file is still a valid log."""
    heap_size = max(log.end - HEAP_START, HEAP_START)
    image, positions = _describe(heap_size, log)
    head = bytearray(HEAP_START)

    def write(start: int, data: Any) -> None:
        if start + len(data) <= HEAP_START:
            head[start : start + len(data)] = data
        elif start >= HEAP_START + heap_size:
            write_at(log.file, start, data)
        else:
            raise OSError(f"HDF5 {h5py.version.hdf5_version} wants to write inside the heap")

    for start, data in image.writes:
        write(start, data)
    for name, rows in log.amended_rows():  # a block at a time
        if rows:
            write(positions[name], rows)
            positions[name] += len(rows)
    log.file.truncate(image.size)
    write_at(log.file, 0, head)


def _describe(heap_size: int, log: Log) -> tuple[_CapturedWrites, dict[str, int]]:
    """The metadata, and where each table belongs."""
    image, positions = _CapturedWrites(), {}
    # The 1.8 file format checksums its metadata. Variable-length strings would escape that.
    with h5py.File(
        image,
        "w",
        libver=("v108", "v108"),
        alignment_threshold=HEAP_START,
        alignment_interval=HEAP_START,
    ) as sealed:
        if _reserve(sealed, "heap", heap_size, np.dtype("u1")).id.get_offset() != HEAP_START:
            raise OSError(f"HDF5 {h5py.version.hdf5_version} misplaces the heap")
        _add_format(sealed, log.version)
        for name, summary in log.summaries().items():
            dataset = _reserve(sealed, name, summary.size, tables_of(log.version)[name])
            dataset.attrs["xxh3_64"] = np.uint64(summary.digest)
            positions[name] = dataset.id.get_offset()
    return image, positions


def _reserve(sealed: Any, name: str, size: int, dtype: np.dtype[Any]) -> Any:
    unfilled = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    unfilled.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    unfilled.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    shape = (size // dtype.itemsize,)
    return sealed.create_dataset(name, shape, dtype, dcpl=unfilled, track_times=False)


def packed(heap: Bytes, tables: Tables) -> bytes:
    """A whole file in format 2, with its tables compressed."""
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v108", "v108")) as sealed:
        sealed.create_dataset("heap", data=heap, track_times=False)
        _add_format(sealed, 2)
        _add_deflated(sealed, tables)
    return image.getvalue()


def _add_format(sealed: Any, version: int) -> None:
    sealed.attrs["format"] = np.bytes_(FORMAT_NAME)
    sealed.attrs["version"] = np.uint32(version)


def _add_deflated(sealed: Any, tables: Tables) -> None:
    for name, table in tables.items():
        data = table.view(np.uint8)
        if chunk := _deflated(data, table.itemsize):
            filters = {"chunks": table.shape, "shuffle": True, "compression": "gzip"}
            dataset = sealed.create_dataset(
                name, table.shape, table.dtype, track_times=False, **filters
            )
            dataset.id.write_direct_chunk((0,), chunk)
        else:
            dataset = sealed.create_dataset(name, data=table, track_times=False)
        dataset.attrs["xxh3_64"] = np.uint64(xxhash.xxh3_64_intdigest(data.data))


def _deflated(data: Bytes, row_size: int) -> bytes | None:
    if not _SMALLEST_DEFLATED <= len(data) < _LARGEST_CHUNK:
        return None
    shuffled = data.reshape(-1, row_size).T.tobytes()
    chunk = zlib.compress(shuffled, 9)
    if len(chunk) * MOST_INFLATION < len(data):  # without matches, it shrinks at most eightfold
        coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        chunk = coder.compress(shuffled) + coder.flush()
    return chunk


def read_sealed(file: io.FileIO) -> tuple[Tables, int]:
    """The tables, and the position of the heap. HDF5 only says where data is: it reads none."""
    with h5py.File(file, "r") as sealed:
        if _scalar(sealed, "format", "S") != FORMAT_NAME:
            raise ForeignFile
        version = _scalar(sealed, "version", "iu")
        if version is None or version < 1:
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise NewerFormat(int(version))
        heap_start = _plain_start(file, _dataset(sealed, "heap", np.dtype("u1")))
        tables = {
            name: _read_table(file, _dataset(sealed, name, dtype), may_deflate=version >= 2)
            for name, dtype in tables_of(version).items()
        }
        return tables, heap_start


def _scalar(owner: Any, name: str, kinds: str) -> Any:
    if name not in owner.attrs:
        return None
    attribute = owner.attrs.get_id(name)
    return owner.attrs[name] if attribute.shape == () and attribute.dtype.kind in kinds else None


def _dataset(sealed: Any, name: str, dtype: np.dtype[Any]) -> Any:
    if not isinstance(sealed.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"/{name} is missing, or is a link")
    dataset = sealed[name]
    if not isinstance(dataset, h5py.Dataset):
        raise ValueError(f"/{name} is not a dataset")
    properties = dataset.id.get_create_plist()
    if properties.get_layout() == h5py.h5d.VIRTUAL or properties.get_external_count():
        raise ValueError(f"/{name} is virtual or stored in another file")
    if dataset.dtype != dtype or dataset.ndim != 1:
        raise ValueError(f"/{name} has the wrong columns")
    return dataset


def _plain_start(file: io.FileIO, dataset: Any) -> int:
    if dataset.id.get_create_plist().get_layout() != h5py.h5d.CONTIGUOUS:
        raise ValueError(f"{dataset.name} is filtered or in chunks")
    start: int | None = dataset.id.get_offset()
    end = (start or 0) + dataset.size * dataset.dtype.itemsize
    if (start is None and dataset.size) or end > os.fstat(file.fileno()).st_size:
        raise ValueError(f"{dataset.name} declares more data than the file holds")
    return start or 0


def _read_table(file: io.FileIO, dataset: Any, *, may_deflate: bool) -> Table:
    size = dataset.size * dataset.dtype.itemsize
    start = None if may_deflate and dataset.chunks else _plain_start(file, dataset)
    check_rows(dataset.name[1:], dataset.size)
    data = _inflated(file, dataset, size) if start is None else read_at(file, start, size)
    if xxhash.xxh3_64_intdigest(data.data) != _scalar(dataset, "xxh3_64", "u"):
        raise ValueError(f"the checksum of {dataset.name} is wrong")
    table: Table = data.view(dataset.dtype)
    return table


def _inflated(file: io.FileIO, dataset: Any, size: int) -> Bytes:
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(at)[0] for at in range(properties.get_nfilters())]
    if filters != _DEFLATED or dataset.chunks != dataset.shape:
        raise ValueError(f"{dataset.name} is filtered in a way that the format does not allow")
    chunk = dataset.id.get_chunk_info_by_coord((0,))
    is_inside = (chunk.byte_offset or 0) + chunk.size <= os.fstat(file.fileno()).st_size
    if not (is_inside and 0 < size <= MOST_INFLATION * chunk.size):
        raise ValueError(f"{dataset.name} declares more data than the file holds")
    try:
        stored = read_at(file, chunk.byte_offset, chunk.size)
        shuffled = zlib.decompressobj().decompress(stored.data, size)
    except zlib.error:
        shuffled = b""
    if len(shuffled) != size:
        raise ValueError(f"{dataset.name} does not decompress")
    planes: Bytes = np.frombuffer(shuffled, np.uint8).reshape(dataset.dtype.itemsize, -1)
    return planes.T.flatten()
