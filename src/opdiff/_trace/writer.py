"""Writes a trace, storing each distinct string, stack and buffer once."""

import functools
import json
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from opdiff._errors import OpdiffError
from opdiff._trace import recipes
from opdiff._trace.hdf5 import seal
from opdiff._trace.limits import largest_recipe
from opdiff._trace.log import Log
from opdiff._trace.model import Frame, Layout
from opdiff._trace.schema import (
    LEAF,
    NONE,
    RECIPE,
    ROLES,
    TABLES,
    VERSION_OF_LEVEL,
    VERSION_WITH_RECIPES,
    Bytes,
    packer,
)
from opdiff._trace.sketches import Sketch

_STRING, _FRAME, _STACK, _BUFFER, _VALUE = map(
    packer, ("strings", "frames", "stacks", "buffers", "values")
)
_OP, _RESULT, _NOTE, _SKETCH = map(packer, ("ops", "results", "notes", "sketches"))
_BLOCK_BYTES, _BLOCK_OPS = 1 << 20, 4096
# Beyond this many, what was stored is forgotten and may be stored again, which bounds the memory.
_MOST_REMEMBERED = 1 << 18
_LOW_HALF = (1 << 64) - 1


@functools.cache
def _operands(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}q").pack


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
        # Completes the open block's rows. False if it cannot now, which keeps the block open.
        self.settle: Callable[[], bool] = lambda: True
        self.promised_bytes = 0
        self._block_ops = _BLOCK_OPS
        self._block_start = 0
        self._value_count = self._operand_count = self._text_size = 0
        self._string_count = self._buffer_count = 0
        self._strings: dict[str, int] = {}
        self._texts: dict[int, str] = {}
        self._json: dict[str, int] = {}
        self._leaf_names: dict[tuple[str, int], int] = {}
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[tuple[int, int], int] = {}
        self._buffers: dict[int, int] = {}
        self._depths: dict[int, int] = {}  # of recipes
        self._largest_stored = 0
        self._projections: dict[int, int] = {}
        self._projection_words = 0
        self.string("")

    @property
    def size(self) -> int:
        """About what the finished file would take."""
        return self._log.sealed_size + self.promised_bytes

    @property
    def written(self) -> int:
        return os.fstat(self._log.file.fileno()).st_size

    def limit_blocks(self, ops: int) -> None:
        self._block_ops = min(ops, _BLOCK_OPS)

    def allow_sketches(self) -> None:
        """A full trace has the tables of format 2 from here on."""
        self._log.version = max(self._log.version, VERSION_OF_LEVEL["sketch"])

    def string(self, text: str) -> int:
        if (number := self._strings.get(text)) is None:
            number = self._strings[text] = self._add_string(text)
            self._texts[number] = text
        return number

    def text(self, number: int) -> str:
        """The inverse of `string`."""
        return self._texts[number]

    def json(self, data: Any) -> int:
        text = json.dumps(data, separators=(",", ":"), allow_nan=False)
        if (number := self._json.get(text)) is None:
            number = self._json[text] = self._add_string(text)
        return number

    def _add_string(self, text: str) -> int:
        encoded = text.encode(errors="backslashreplace")
        self._text_size += len(encoded)
        self._rows["text"] += encoded
        self._rows["strings"] += _STRING(self._text_size)
        self._string_count += 1
        return self._string_count - 1

    def layout(self, layout: Layout) -> int:
        optional = {name: getattr(layout, name) for name in ("conj", "neg", "skipped", "packed")}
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
                self._rows["frames"] += _FRAME(*texts, frame.line, ROLES.index(frame.role))
            row = node, self._frames[frame]
            if row not in self._stacks:
                self._stacks[row] = len(self._stacks)
                self._rows["stacks"] += _STACK(*row)
            node = self._stacks[row]
        return node

    def buffer(self, data: Any, digest: int) -> int:
        """The buffer holding the bytes `data`, whose XXH3-128 hash is `digest`."""
        if (number := self._buffers.get(digest)) is None:
            number = self._buffers[digest] = self._store(data, digest, len(data), NONE)
        return number

    def large_buffer(self, data: Bytes, digest: int, guess: recipes.Arithmetic | None) -> int:
        """As `buffer`, but a recipe is stored instead wherever one gives the same bytes."""
        if (number := self._buffers.get(digest)) is not None:
            return number
        found = guess and self._proven(guess, digest)
        if not found and len(data) <= largest_recipe(self._largest_stored):
            found = (packed, 1) if (packed := recipes.without_zeros(data)) else None
        if not found:
            return self.buffer(data, digest)
        self._log.version = VERSION_WITH_RECIPES
        number = self._buffers[digest] = self._store(found[0], digest, len(data), RECIPE)
        self._depths[number] = found[1]
        return number

    def _proven(self, guess: recipes.Arithmetic, digest: int) -> tuple[bytes, int] | None:
        """The recipe, and its depth."""
        if (hashes := guess.operands_if_it_gives(digest)) is None:
            return None
        left, right = map(self._buffers.get, hashes)
        if right is None and len(guess.right) == guess.width:  # a Python number
            right = self.buffer(guess.right, hashes[1])
        if left is None or right is None:
            return None
        depth = 1 + max(self._depths.get(left, 0), self._depths.get(right, 0))
        recipe = recipes.Recipe(guess.operation, guess.width, left, right)
        return (recipe.packed(), depth) if depth <= recipes.DEEPEST else None

    def patched_buffer(self, base: int, size: int, patch: Bytes) -> int:
        digest = xxhash.xxh3_128_intdigest(patch.data)
        if (number := self._buffers.get(key := (base + 1) << 128 | digest)) is None:
            number = self._buffers[key] = self._store(patch, digest, size, base)
        return number

    def _store(self, data: Any, digest: int, size: int, base: int) -> int:
        number, start = self._buffer_count, self._log.add_bytes(data)
        self._buffer_count += 1
        if size > self._largest_stored and base == NONE:
            self._largest_stored = size
        self._rows["buffers"] += _BUFFER(
            number, size, base, start, len(data), digest >> 64, digest & _LOW_HALF
        )
        return number

    def value(self, *columns: int) -> int:
        """Append a row of the values table."""
        self._rows["values"] += _VALUE(*columns)
        self._value_count += 1
        return self._value_count - 1

    def amend(self, value: int, buffer: int, state: int) -> None:
        """A value turns out to hold more that the program wrote."""
        rows = np.frombuffer(self._rows["values"], TABLES["values"])
        if (at := value - (self._value_count - len(rows))) < 0:
            self._log.amendments[value] = buffer, state
        else:
            rows["buffer"][at], rows["state"][at] = buffer, state

    def assign_buffers(self, buffers: dict[int, int]) -> None:
        """Values in the open block were given these keys, since their bytes had yet to arrive."""
        column = np.frombuffer(self._rows["values"], TABLES["values"])["buffer"]
        waiting = column < NONE
        column[waiting] = [buffers[key] for key in column[waiting].tolist()]

    @property
    def operand_count(self) -> int:
        return self._operand_count

    def replace_input(self, first: int, old: int, new: int) -> None:
        """In the open block, from the operand `first` on."""
        operands = np.frombuffer(self._rows["operands"], TABLES["operands"])
        later = operands[max(first - (self._operand_count - len(operands)), 0) :]
        later[later == old] = new

    def sketch(self, value: int, sketch: Sketch) -> None:
        """It may come any time after its value."""
        data = sketch.projection.tobytes()
        key, words = xxhash.xxh3_128_intdigest(data), len(data) // 4
        if (start := self._projections.get(key)) is None:
            start = self._projections[key] = self._projection_words
            self._projection_words += words
            self._rows["projections"] += data
        self._rows["sketches"] += _SKETCH(
            value, start, words, sketch.hashed_by, sketch.digest, *sketch.specials
        )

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
    ) -> bool:
        """Append an op. `identity` is its name, overload and kind. Returns if it ended a block."""
        rows, first, count = self._rows, self._operand_count, len(inputs) + len(outputs)
        rest = arguments, outcome, first, len(inputs), len(outputs), rng
        rows["ops"] += _OP(*(identity + (flags,) + place + rest))  # noqa: RUF005
        rows["operands"] += _operands(count)(*(inputs + outputs))
        self._operand_count += count
        self.op_count += 1
        is_due = (
            self._log.payload_size >= _BLOCK_BYTES
            or self.op_count - self._block_start >= self._block_ops
        )
        if is_due:
            self._end_block()
        return is_due

    def result(
        self, name: str, root: int, value: int, thread: int, leaf_storage: int | None = None
    ) -> None:
        number = self.string(name) if leaf_storage is None else self._leaf_name(name, leaf_storage)
        self._rows["results"] += _RESULT(number, root, value, self.op_count, thread)

    def _leaf_name(self, name: str, storage: int) -> int:
        """Each leaf has its own copy of the string, so that one note serves all its gradients."""
        if (number := self._leaf_names.get((name, storage))) is None:
            number = self._leaf_names[name, storage] = self._add_string(name)
            self.note(LEAF, {"name": number, "storage": storage})
        return number

    def note(self, topic: str, content: dict[str, Any]) -> None:
        self._rows["notes"] += _NOTE(self.string(topic), self.json(content))

    def flush(self) -> None:
        """Make everything so far survive the death of this process. Call it between ops."""
        self._end_block()
        self._log.spool.drain()

    def _end_block(self) -> None:
        if not self.settle():
            return
        self._log.flush()
        self._block_start = self.op_count
        if len(self._buffers) > _MOST_REMEMBERED:
            self._depths.clear()
        for known in (self._buffers, self._projections, self._json, self._leaf_names):
            if len(known) > _MOST_REMEMBERED:
                known.clear()

    def finish(self, error: str | None) -> None:
        """Seal the trace. `error` says why the run ended early, if it did."""
        try:
            self.note("end", {"error": error})
            self.flush()
            seal(self._log)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Leave the file as it is: until it is sealed, a log of the blocks written so far."""
        self._log.spool.close()
        self._log.file.close()
