"""A trace in memory, to edit and write back with right checksums. It follows docs/format.md."""

import json
import struct
from pathlib import Path

import h5py
import numpy as np
import xxhash

from opdiff._trace.hdf5 import packed
from opdiff._trace.schema import HEAP_START, tables_of

FORMS = ("sealed", "log", "packed")


class Editable:
    def __init__(self, path):
        with h5py.File(path) as file:
            self.version = int(file.attrs["version"])
            self.tables = {name: file[name][:] for name in tables_of(self.version)}
            self.heap = bytearray(file["heap"][:].tobytes())

    def __getitem__(self, name):
        return self.tables[name]

    def string(self, number):
        ends = self["strings"]
        return self["text"][ends[number - 1] if number else 0 : ends[number]].tobytes()

    def json(self, number):
        return json.loads(self.string(number))

    def add_string(self, data):
        """Bytes stand for themselves, and anything else for its JSON."""
        text = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.append("text", np.frombuffer(text, "u1"))
        return self.append("strings", [len(self["text"])])

    def append(self, name, rows):
        """Returns the number of the last row."""
        self.tables[name] = np.concatenate([self[name], np.asarray(rows, self[name].dtype)])
        return len(self[name]) - 1

    def find(self, name):
        """The first op of that name."""
        return next(op for op in self["ops"] if self.string(op["name"]) == name.encode())

    def operands(self, op):
        """The rows of its inputs, then of its outputs."""
        serials = self["operands"][op["operands"] :][: op["inputs"] + op["outputs"]]
        return [self["values"][serial] for serial in serials]

    def update(self, row, column, **changes):
        """Change some keys of the JSON that a row refers to."""
        row[column] = self.add_string(self.json(row[column]) | changes)

    def stored(self, buffer):
        row = self["buffers"][buffer]
        return bytearray(self.heap[row["start"] : row["start"] + row["stored"]])

    def store(self, buffer, data):
        row, digest = self["buffers"][buffer], xxhash.xxh3_128_intdigest(bytes(data))
        self.heap += bytes(-len(self.heap) % 64)
        row["start"], row["stored"] = len(self.heap), len(data)
        row["hash_high"], row["hash_low"] = divmod(digest, 1 << 64)
        self.heap += data

    def write(self, path, form="sealed"):
        if form == "log":
            Path(path).write_bytes(self._log())
        elif form == "packed" and self.version == 2:
            Path(path).write_bytes(packed(np.frombuffer(self.heap, "u1"), self.tables))
        else:
            with h5py.File(path, "w", libver=("v108", "v108")) as file:
                file.attrs["format"], file.attrs["version"] = (
                    np.bytes_("opdiff-trace"),
                    self.version,
                )
                file["heap"] = np.frombuffer(self.heap, "u1")
                for name, table in self.tables.items():
                    file[name] = table
                    digest = xxhash.xxh3_64_intdigest(table.tobytes())
                    file[name].attrs["xxh3_64"] = np.uint64(digest)
        return path

    def _log(self):
        """One block. A sealed heap begins with a block's header, which this one replaces."""
        payload = self.heap[64:] + bytes(-len(self.heap) % 64)
        counts = np.array([len(table) for table in self.tables.values()], "<u8")
        rows = b"".join(table.tobytes() for table in (counts, *self.tables.values()))
        sizes = len(payload), len(rows), xxhash.xxh3_64_intdigest(rows)
        head = struct.pack("<16sI", b"opdiff-trace-log", self.version).ljust(HEAP_START, b"\0")
        return head + struct.pack("<8sQQQ32x", b"opdiffBK", *sizes) + payload + rows
