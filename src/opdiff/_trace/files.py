"""Opens a trace file in either state, log or sealed, and says exactly why when it cannot."""

import io
import os
import struct
from pathlib import Path

import numpy as np

from opdiff._errors import TraceError
from opdiff._trace.hdf5 import HDF5_MAGIC, ForeignFile, NewerFormat, read_sealed
from opdiff._trace.limits import PastLimit, check_tables
from opdiff._trace.log import LOG_HEADER, LOG_MAGIC, read_at, read_log
from opdiff._trace.projection import LENGTH
from opdiff._trace.schema import (
    FORMAT_VERSION,
    HEAP_START,
    KINDS,
    NONE,
    PHASES,
    RECIPE,
    ROLES,
    STATES,
    TABLES,
    Table,
    Tables,
)

# What h5py, numpy and struct raise on a damaged file.
_DAMAGE = (OSError, ValueError, KeyError, TypeError, RuntimeError, OverflowError, struct.error)


def damaged(path: Path, cause: object) -> TraceError:
    if isinstance(cause, PastLimit):
        return TraceError(f"{path} is past a limit of the trace format: {cause}.")
    return TraceError(f"{path} is damaged: {cause}. Copy or record it again.")


def open_file(path: Path) -> io.FileIO:
    try:
        if not path.exists():
            raise TraceError(f"{path} does not exist.")
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or device"
            raise TraceError(f"{path} is {kind}, not a trace file.")
        return io.FileIO(path, "r")
    except OSError as error:
        raise TraceError(f"{path} cannot be read: {error.strerror}.") from None


def load_tables(path: Path, file: io.FileIO) -> tuple[Tables, int]:
    """The checked tables, and the position of the heap in the file."""
    try:
        tables, heap_start = _read(path, file)
        if RECIPE in tables["buffers"]["base"] and not len(tables.get("sketches", ())):
            tables = {name: tables[name] for name in TABLES}  # a full trace, in format 3
        _check_references(tables)
        check_tables(tables, max(os.fstat(file.fileno()).st_size - heap_start, 0))
    except ForeignFile:
        raise TraceError(f"{path} is an HDF5 file, but not an opdiff trace.") from None
    except NewerFormat as version:
        raise TraceError(
            f"{path} has trace format {version}, which is newer than this opdiff reads "
            f"(up to {FORMAT_VERSION}). Upgrade opdiff."
        ) from None
    except MemoryError:
        raise TraceError(f"{path} has larger tables than this machine's memory holds.") from None
    except _DAMAGE as error:
        if "truncated file" in str(error):
            raise _truncated(path) from None
        raise damaged(path, error) from None
    return tables, heap_start


def _truncated(path: Path) -> TraceError:
    return TraceError(f"{path} is truncated: it ends before its data does. Copy it again.")


def _read(path: Path, file: io.FileIO) -> tuple[Tables, int]:
    head = read_at(file, 0, HEAP_START).tobytes()
    if not head:
        raise TraceError(f"{path} is empty (0 bytes), so it is not a trace.")
    if LOG_MAGIC.startswith(head[: len(LOG_MAGIC)]):
        if len(head) < LOG_HEADER.size:
            raise _truncated(path)
        if (version := LOG_HEADER.unpack_from(head)[1]) > FORMAT_VERSION:
            raise NewerFormat(version)
        return read_log(file, version), HEAP_START
    if HDF5_MAGIC.startswith(head[:8]):
        if len(head) < 96:
            raise _truncated(path)
        return read_sealed(file)
    if head.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise TraceError(f"{path} is a Git LFS pointer, not the trace itself. Run `git lfs pull`.")
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise TraceError(f"{path} is not an opdiff trace: it is an archive, or a torch.save file.")
    raise TraceError(f"{path} is not an opdiff trace: it is not an HDF5 file.")


def _check_references(tables: Tables) -> None:
    """Every number that points at a row must point at one, and chains must end."""

    def within(table: str, columns: str, low: int, high: int | Table) -> None:
        for column in columns.split() or [""]:
            numbers = tables[table][column] if column else tables[table]
            if np.any(numbers < low) or np.any(numbers >= high):
                raise ValueError(f"/{table} has a {column or 'number'} that is out of range")

    count = {name: len(table) for name, table in tables.items()}
    ops, buffers = tables["ops"], tables["buffers"]
    within("strings", "", 0, count["text"] + 1)
    within("frames", "file function code", 0, count["strings"])
    within("frames", "role", 0, len(ROLES))
    within("stacks", "caller", NONE, np.arange(count["stacks"]))
    within("stacks", "frame", 0, count["frames"])
    within("buffers", "id", 0, count["buffers"] + count["values"])
    within("buffers", "base", RECIPE, buffers["id"])
    within("buffers", "size start stored", 0, 1 << 60)
    within("values", "layout label", 0, count["strings"])
    within("values", "offset", 0, 1 << 60)
    within("values", "buffer storage", NONE, 1 << 60)
    within("values", "writer producer", NONE, count["ops"])
    within("values", "state", 0, len(STATES))
    within("operands", "", 0, count["values"])
    within("ops", "name overload root module arguments outcome", 0, count["strings"])
    within("ops", "kind", 0, len(KINDS))
    within("ops", "phase", 0, len(PHASES))
    within("ops", "site stack", NONE, count["stacks"])
    within("ops", "forward parent", NONE, np.arange(count["ops"]))
    within("ops", "step", 0, 1 << 31)
    within("ops", "inputs outputs", 0, count["operands"] + 1)
    within(
        "ops", "operands", 0, count["operands"] + 1 - ops["inputs"].astype("i8") - ops["outputs"]
    )
    within("results", "name root", 0, count["strings"])
    within("results", "value", 0, count["values"])
    within("results", "after", 0, count["ops"] + 1)
    within("notes", "topic content", 0, count["strings"])
    if "sketches" in tables:
        words = tables["sketches"]["words"]
        if not np.isin(words, (LENGTH, 2 * LENGTH)).all():
            raise ValueError("/sketches has a projection of the wrong length")
        within("sketches", "value", 0, count["values"])
        within("sketches", "start", 0, count["projections"] + 1 - words.astype("i8"))
        within("sketches", "nans infinities masks", 0, 1 << 60)
