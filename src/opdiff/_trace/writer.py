"""Writes a trace, storing each distinct string, stack and buffer once."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from opdiff._errors import OpdiffError
from opdiff._trace.hdf5 import seal
from opdiff._trace.log import Log, read_log
from opdiff._trace.model import Frame, Layout
from opdiff._trace.schema import NONE, ROLES, VERSION_OF_LEVEL, Bytes
from opdiff._trace.sketches import Sketch


class Place(NamedTuple):
    """Where an op ran. The fields are columns of the ops table, in its order."""

    thread: int
    step: int
    phase: int
    root: int
    module: int
    site: int
    stack: int
    forward: int
    parent: int = NONE


def check_destination(path: Path, overwrite: bool) -> None:
    """Fail now, rather than after the model has been built."""
    try:
        if path.is_dir():
            raise OpdiffError(f"{path} is a folder. Name a file, such as {path / 'run.h5'}.")
        if path.exists() and not path.is_file():
            raise OpdiffError(f"{path} is a pipe or device. Name a regular file.")
    except OSError as error:
        raise OpdiffError(f"{path} cannot be written: {error.strerror}.") from None
    if os.path.lexists(path) and not overwrite:
        raise OpdiffError(
            f"{path} already exists. To replace it, pass --overwrite (overwrite=True in Python)."
        )


class TraceWriter:
    """Appends rows and returns their numbers. Raises `OSError` when the disk refuses."""

    def __init__(self, path: Path, overwrite: bool, level: str = "full") -> None:
        check_destination(path, overwrite)
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
            if overwrite:  # not truncated: someone may be reading the old trace
                path.unlink(missing_ok=True)
            self._log = Log(path, VERSION_OF_LEVEL[level])
        except OSError as error:
            raise OpdiffError(f"{path} cannot be written: {error.strerror}.") from None
        self._rows = self._log.rows
        self.op_count = 0
        self._value_count = self._operand_count = self._text_size = 0
        self._strings: dict[str, int] = {}
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[tuple[int, int], int] = {}
        self._buffers: dict[int, int] = {}
        self._projections: dict[int, int] = {}
        self._projection_words = 0
        self.string("")

    def string(self, text: str) -> int:
        if (number := self._strings.get(text)) is None:
            encoded = text.encode(errors="backslashreplace")
            self._text_size += len(encoded)
            self._rows["text"] += encoded
            self._rows["strings"].append(self._text_size)
            number = self._strings[text] = len(self._strings)
        return number

    def json(self, data: Any) -> int:
        return self.string(json.dumps(data, separators=(",", ":"), allow_nan=False))

    def layout(self, layout: Layout) -> int:
        optional = {"conj": layout.conj, "neg": layout.neg, "skipped": layout.skipped}
        return self.json(
            {
                "dtype": str(layout.dtype).removeprefix("torch."),
                "shape": layout.shape,
                "strides": layout.strides,
                "device": layout.device,
            }
            | {name: item for name, item in optional.items() if item}
        )

    def stack(self, frames: Sequence[Frame]) -> int:
        """The number of a stack, given outermost frame first."""
        node = NONE
        for frame in frames:
            if frame not in self._frames:
                self._frames[frame] = len(self._frames)
                texts = map(self.string, (frame.file, frame.function, frame.code))
                self._rows["frames"].append((*texts, frame.line, ROLES.index(frame.role)))
            row = node, self._frames[frame]
            if row not in self._stacks:
                self._stacks[row] = len(self._stacks)
                self._rows["stacks"].append(row)
            node = self._stacks[row]
        return node

    def buffer(self, data: Bytes, digest: int) -> int:
        """The buffer holding `data`, whose XXH3-128 hash is `digest`."""
        return self._store(data, digest, len(data), NONE)

    def patched_buffer(self, base: int, size: int, patch: Bytes) -> int:
        return self._store(patch, xxhash.xxh3_128_intdigest(patch.data), size, base)

    def _store(self, data: Bytes, digest: int, size: int, base: int) -> int:
        key = (base + 1) << 128 | digest
        if (number := self._buffers.get(key)) is None:
            start = self._log.add_bytes(data)
            number = self._buffers[key] = len(self._buffers)
            row = number, size, base, start, len(data), *divmod(digest, 1 << 64)
            self._rows["buffers"].append(row)
        return number

    def value(self, *columns: int) -> int:
        """Append a row of the values table."""
        self._rows["values"].append(columns)
        self._value_count += 1
        return self._value_count - 1

    def sketch(self, value: int, sketch: Sketch) -> None:
        """It may come any time after its value."""
        words = sketch.projection.view("<u4")
        key = xxhash.xxh3_128_intdigest(words.data)
        if (start := self._projections.get(key)) is None:
            start = self._projections[key] = self._projection_words
            self._projection_words += len(words)
            self._rows["projections"].append(words)
        row = value, start, len(words), sketch.hashed_by, sketch.digest, *sketch.specials
        self._rows["sketches"].append(row)

    def op(
        self,
        identity: tuple[int, int, int],
        place: Place,
        arguments: int,
        outcome: int,
        inputs: list[int],
        outputs: list[int],
        flags: int = 0,
        rng: int = 0,
    ) -> None:
        """Append an op. `identity` is its name, overload and kind."""
        operands = self._operand_count, len(inputs), len(outputs)
        self._rows["ops"].append((*identity, flags, *place, arguments, outcome, *operands, rng))
        self._rows["operands"] += inputs + outputs
        self._operand_count += len(inputs) + len(outputs)
        self.op_count += 1
        if self._log.is_due:
            self._log.flush()

    def result(self, name: str, root: int, value: int, thread: int) -> None:
        self._rows["results"].append((self.string(name), root, value, self.op_count, thread))

    def note(self, topic: str, content: dict[str, Any]) -> None:
        self._rows["notes"].append((self.string(topic), self.json(content)))

    def flush(self) -> None:
        """Make everything so far survive the death of this process. Call it between ops."""
        self._log.flush()

    def finish(self, error: str | None) -> None:
        """Seal the trace. `error` says why the run ended early, if it did."""
        with self._log.file as file:
            self.note("end", {"error": error})
            self._log.flush()
            tables = read_log(file, self._log.version)
            tables["buffers"] = tables["buffers"][np.argsort(tables["buffers"]["id"])]
            seal(file, self._log.end, tables, self._log.version)

    def abandon(self) -> None:
        """Leave the file as a log of the blocks written so far."""
        self._log.file.close()
