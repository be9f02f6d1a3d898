"""Copies a trace, or some of its ops, into a new one: a full trace becomes a small golden here."""

import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from opdiff._trace.files import load_tables
from opdiff._trace.hdf5 import packed
from opdiff._trace.log import read_at
from opdiff._trace.model import GRAPH_CALL, Frame, Op, Result, Value, Version, span
from opdiff._trace.reader import Trace
from opdiff._trace.schema import LEAF, NONE, PHASES
from opdiff._trace.sketches import LARGEST_WHOLE
from opdiff._trace.writer import Place, TraceWriter

# Begins the label of a tensor whose op was left out, and which is outside data in the copy.
LEFT_OUT = "the output of "
Restack = Callable[[Sequence[Frame]], Sequence[Frame]]


class Copier:
    """Only what the copied ops refer to is written, so no other string reaches the new file.

    `indices` has each copied op's place in that file. All who copy into it share `numbers`.
    """

    def __init__(
        self,
        trace: Trace,
        writer: TraceWriter,
        level: str,
        indices: Mapping[int, int],
        numbers: Iterator[int],
    ) -> None:
        self._trace, self._writer, self._level, self._indices = trace, writer, level, indices
        self._serials: dict[int, int] = {}
        self._sketched: set[int] = set()
        self._covered: set[Version] = set()
        self._storages: defaultdict[Version, int] = defaultdict(numbers.__next__)
        self._latest_storages: dict[int | None, int] = {}

    def op(self, op: Op, restack: Restack = tuple) -> None:
        writer, row = self._writer, self._trace._row("ops", op.index)
        text = self._string
        computes = not op.output_values or any(v.writer == op.index for v in op.output_values)
        computes |= op.kind == "compiled"
        inputs = [self.value(v, computes or not self.has(v)) for v in op.input_values]
        outputs = [
            self.value(v, v.writer == op.index or op.kind == "compiled") for v in op.output_values
        ]
        place = self.place(op, restack)
        identity = text(row["name"]), text(row["overload"]), row["kind"]
        call = self._arguments(op, row["arguments"]), text(row["outcome"]), inputs, outputs
        writer.op(identity, place, *call, row["flags"], row["rng"])

    def place(self, op: Op, restack: Restack = tuple) -> Place:
        writer = self._writer
        return Place(
            op.thread,
            op.step,
            PHASES.index(op.phase),
            writer.string(op.root),
            writer.string(op.module),
            writer.stack(restack(op.site)),
            writer.stack(restack(op.stack)),
            self._index(op.forward),
            self._index(op.parent),
        )

    def result(self, result: Result, serial: int | None = None) -> None:
        """`serial` is a value of the new file, to stand in for the result's own."""
        value = self.value(result.value, is_used=True) if serial is None else serial
        root = self._writer.string(result.root)
        leaf = self._latest_storages.get(result.leaf_storage)
        self._writer.result(result.name, root, value, result.thread, leaf)

    def _arguments(self, op: Op, number: int) -> int:
        """A compiled backward pass names its forward pass by index."""
        if op.name != GRAPH_CALL or not isinstance(forward := op.arguments.get("forward"), int):
            return self._string(number)
        renumbered = {"forward": self._indices.get(forward)}
        return self._writer.json(self._trace._parsed(dict, number) | renumbered)

    def has(self, value: Value) -> bool:
        return value.writer in self._indices or value.producer in self._indices

    def value(self, value: Value, is_used: bool) -> int:
        if (serial := self._serials.get(value.serial)) is None:
            row, label = self._trace._row("values", value.serial), value.label
            if value.writer is not None and value.writer not in self._indices and not label:
                maker = self._trace[value.writer]
                label = LEFT_OUT + maker.name + f" in {maker.module}" * bool(maker.module)
            serial = self._serials[value.serial] = self._writer.value(
                self._string(row["layout"]),
                value.offset,
                self._buffer(value),
                self._storage(value),
                self._index(value.writer),
                self._index(value.producer),
                self._writer.string(label),
                row["state"],
            )
        if is_used and self._level == "sketch" and not self._is_whole(value):
            self._sketch(value, serial)
        return serial

    def _storage(self, value: Value) -> int:
        """Versions of one storage stay apart although their writers are left out."""
        is_left_out = value.writer is not None and value.writer not in self._indices
        key = value.version if is_left_out else (value.storage, NONE)
        number = self._storages[key]
        self._latest_storages[value.storage] = number
        return number

    def _is_whole(self, value: Value) -> bool:
        is_small = value.storage_bytes <= LARGEST_WHOLE and value.state == "initialised"
        return not value.skipped and bool(value.numel) and (is_small or self._level == "full")

    def _buffer(self, value: Value) -> int:
        if not self._is_whole(value):
            return NONE
        data = self._trace._heap.read(self._trace._row("values", value.serial)["buffer"])
        return self._writer.buffer(data, xxhash.xxh3_128_intdigest(data.data))

    def _sketch(self, value: Value, serial: int) -> None:
        """By the recorder's rule: a transpose or expansion of sketched memory needs none."""
        if serial in self._sketched or value.state != "initialised":
            return
        if not value.skipped:
            extent = span(value.shape, value.strides)
            spans_all = extent * value.dtype.itemsize == value.storage_bytes and value.fills_storage
            is_view = value.numel > extent or (spans_all and not value.layout.is_row_major)
            if is_view and value.version in self._covered:
                return
            if spans_all:
                self._covered.add(value.version)
        if sketch := value.sketch():
            self._sketched.add(serial)
            self._writer.sketch(serial, sketch)

    def _string(self, number: int) -> int:
        return self._writer.string(self._trace._string(number))

    def _index(self, index: int | None) -> int:
        return NONE if index is None else self._indices.get(index, NONE)


def rewrite(
    trace: Trace,
    path: Path,
    level: str,
    ops: Sequence[Op],
    notes: Iterable[tuple[str, Mapping[str, Any]]],
    restack: Restack = tuple,
) -> None:
    """Write `ops`, which are some of the trace's in their order, to a new file."""
    writer = TraceWriter(path, overwrite=False, level=level)
    try:
        indices = {op.index: index for index, op in enumerate(ops)}
        copier = Copier(trace, writer, level, indices, itertools.count())
        results = trace.results[::-1]
        for op, following in zip(ops, (*(op.index for op in ops[1:]), len(trace)), strict=False):
            copier.op(op, restack)
            while results and results[-1].after <= following:
                if copier.has((result := results.pop()).value):
                    copier.result(result)
        for topic, content in notes:
            writer.note(topic, dict(content))
        writer.finish(trace.ended_early)
    finally:
        writer.abandon()


def notes_of(trace: Trace) -> list[tuple[str, dict[str, Any]]]:
    """All but those that `rewrite` adds itself."""
    rows = ((trace._string(topic), content) for topic, content in trace._tables["notes"].tolist())
    return [
        (topic, trace._parsed(dict, note)) for topic, note in rows if topic not in ("end", LEAF)
    ]


def pack(path: Path) -> bytes:
    """A sketch trace without its log, and with its tables compressed."""
    with io.FileIO(path, "r") as file:
        tables, heap_start = load_tables(path, file)
        buffers = tables["buffers"]
        extents = zip(buffers["start"].tolist(), buffers["stored"].tolist(), strict=True)
        parts = [read_at(file, heap_start + start, size) for start, size in extents]
    buffers["start"] = np.cumsum(buffers["stored"]) - buffers["stored"]
    return packed(np.concatenate([np.empty(0, np.uint8), *parts]), tables)
