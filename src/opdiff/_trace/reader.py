"""Reads a trace as a sequence of ops."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from typing_extensions import Self

from opdiff._errors import TraceError
from opdiff._trace import limits, schema
from opdiff._trace.arguments import CONSTANTS, decode
from opdiff._trace.columns import Columns, narrowed
from opdiff._trace.files import damaged, load_tables, open_file
from opdiff._trace.heap import Heap
from opdiff._trace.model import Frame, Layout, Op, Result, Statistics, Value, span
from opdiff._trace.projection import LENGTH
from opdiff._trace.schema import NONE
from opdiff._trace.sketches import LARGEST_WHOLE, SKETCHED, Sketch, Specials

_Parsed = TypeVar("_Parsed")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class Trace:
    """An open trace: a sequence of ops. Get one from `opdiff.open`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        file = open_file(self.path)
        try:
            self._tables, heap_start = load_tables(self.path, file)
            self._heap = Heap(self.path, file, heap_start, self._tables["buffers"])
        except BaseException:
            file.close()
            raise
        for name in ("ops", "values", "operands"):
            self._tables[name] = narrowed(self._tables[name])
        self._largest_expansion = {
            each: limits.largest_expansion(self._tables, is_written=each) for each in (False, True)
        }
        self._indices = range(len(self))
        self.columns = Columns(self.path, self._tables)
        self._string = functools.lru_cache(1 << 15)(self._read_string)
        self._frame = functools.cache(self._read_frame)
        self._parsed = functools.lru_cache(1 << 14)(self._parse)
        self._stack = functools.lru_cache(1 << 14)(self._read_stack)
        self._value = functools.lru_cache(1 << 15)(self._read_value)
        self._op = functools.lru_cache(1 << 14)(self._read_op)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._tables["ops"])

    def __getitem__(self, index: int) -> Op:
        return self._op(self._indices[index])

    def __iter__(self) -> Iterator[Op]:
        return map(self._op, range(len(self)))

    def select(self, column: str, *wanted: int) -> Iterator[Op]:
        """The ops that have one of these numbers in that column of their table."""
        found = np.flatnonzero(np.isin(self._tables["ops"][column], wanted))
        return map(self._op, map(int, found))

    def named(self, *names: str) -> Iterator[Op]:
        used = np.unique(self._tables["ops"]["name"]).tolist()
        return self.select("name", *(number for number in used if self._string(number) in names))

    def step_before(self, index: int) -> int:
        """The step of the last op before that one, or of the first."""
        return int(self._tables["ops"]["step"][max(index - 1, 0)])

    def value(self, serial: int) -> Value:
        return self._value(serial)

    def rejoin(self, copies: Mapping[int, Value]) -> None:
        """Read the outside data in these storages as the recorded values that it is a copy of."""
        values = self._tables["values"]
        is_copy = np.isin(values["storage"], list(copies)) & (values["writer"] == NONE)
        for serial in np.flatnonzero(is_copy).tolist():
            original = copies[int(values["storage"][serial])]
            values["storage"][serial], values["writer"][serial] = original.version
        self._value.cache_clear()
        self._op.cache_clear()

    def close(self) -> None:
        self._heap.close()

    def require_ops(self) -> None:
        if not len(self):
            why = self.ended_early or "no torch op ran while it was being recorded"
            raise TraceError(f"{self.path} holds no ops: {why.rstrip('.')}.")

    def verify(self) -> None:
        """Raise `TraceError` if any stored tensor is damaged."""
        self._heap.verify()

    @property
    def level(self) -> str:
        """ "full" or "sketch"."""
        return "sketch" if "sketches" in self._tables else "full"

    @property
    def golden(self) -> dict[str, Any] | None:
        """The options that a golden was made with. None for any other trace."""
        return next(iter(self.notes("golden")), None)

    @property
    def is_imported(self) -> bool:
        """Such a trace lacks some of the ops that ran, so its dataflow has gaps."""
        return schema.IMPORTED_FROM in self.environment

    @property
    def environment(self) -> dict[str, Any]:
        """Versions, devices and the settings that change numbers."""
        return {key: item for note in self.notes("environment") for key, item in note.items()}

    @property
    def ended_early(self) -> str | None:
        """Why the recording did not reach its end, or None if it did."""
        for note in self.notes("end"):
            return str(note["error"]) if note.get("error") else None
        return "it was killed, ran out of disk, or is still being recorded"

    @property
    def unrecorded_threads(self) -> list[str]:
        """The threads that were already running when the recording began."""
        return [str(note.get("name")) for note in self.notes("unrecorded thread")]

    @property
    def remarks(self) -> list[str]:
        """What the recorder wants anyone who compares this trace to know."""
        return [str(note.get("text")) for note in self.notes("remark")]

    @property
    def doubts(self) -> list[str]:
        """Why the recorder thinks that a comparison without findings would show too little."""
        return [str(note.get("text")) for note in self.notes("doubt")]

    @property
    def has_compiled_code(self) -> bool:
        return bool((self._tables["ops"]["kind"] == schema.KINDS.index("compiled")).any())

    def kernel_source(self, key: object) -> str | None:
        """The generated code that wrote a compiled graph's buffer."""
        found = (note for note in self.notes("kernel") if note.get("key") == key)
        return next((str(note.get("source")) for note in found), None)

    @property
    def steps(self) -> int:
        return int(self._tables["ops"]["step"].max(initial=NONE)) + 1

    @property
    def results(self) -> list[Result]:
        text, leaves = self._string, dict(self._notes(schema.LEAF, _leaf))
        return [
            Result(text(name), text(root), self._value(value), after, thread, leaves.get(name))
            for name, root, value, after, thread in self._tables["results"].tolist()
        ]

    def _row(self, table: str, number: int) -> dict[str, Any]:
        rows = self._tables[table]
        return dict(zip(rows.dtype.names or (), rows[number].item(), strict=True))

    @property
    def holds_large_tensors(self) -> bool:
        """A trace of sketches does where it was zoomed in, or began at the level `full`."""
        return bool(self._tables["buffers"]["stored"].max(initial=0) > LARGEST_WHOLE)

    def notes(self, topic: str) -> list[dict[str, Any]]:
        """The contents of the notes on one topic. `docs/format.md` lists the topics."""
        return self._notes(topic, dict)

    def _notes(self, topic: str, build: Callable[..., _Parsed]) -> list[_Parsed]:
        rows = self._tables["notes"].tolist()
        return [self._parsed(build, note) for about, note in rows if self._string(about) == topic]

    def _read_string(self, number: int) -> str:
        ends = self._tables["strings"]
        text = self._tables["text"][ends[number - 1] if number else 0 : ends[number]]
        return text.tobytes().decode(errors="replace")

    def _parse(self, build: Callable[..., _Parsed], number: int, *context: int) -> _Parsed:
        try:
            return build(limits.parse_json(self._string(number)), *context)
        except limits.PastLimit as error:
            raise damaged(self.path, error) from None
        except _MALFORMED as error:
            raise damaged(self.path, f"string {number} is malformed ({error})") from None

    def _read_frame(self, number: int) -> Frame:
        file, function, code, line, role = self._tables["frames"][number].item()
        text = self._string
        return Frame(text(file), line, text(function), text(code), schema.ROLES[role])

    def _read_stack(self, number: int) -> tuple[tuple[Frame, ...], Frame | None]:
        frames: list[Frame] = []
        while number != NONE and len(frames) < limits.DEEPEST_STACK:
            number, frame = self._tables["stacks"][number].item()
            frames.append(self._frame(frame))
        return tuple(reversed(frames)), next((f for f in frames if f.role != "library"), None)

    def _read_value(self, serial: int) -> Value:
        row = self._tables["values"][serial].item()
        described, offset, buffer, storage, writer, producer, label, state = row
        layout: Layout = self._parsed(_layout, described)
        skipped = layout.skipped
        if not (skipped or 0 in layout.shape or self._heap.holds(buffer)):
            missing = SKETCHED if self.level == "sketch" else "not stored"
            skipped = "uninitialised" if state == schema.UNINITIALISED else missing
        is_written = NONE != writer == producer
        largest = self._largest_expansion[is_written]
        if not skipped and limits.is_overexpanded(layout, largest, is_written=is_written):
            skipped = "too large"
        return Value(
            serial=serial,
            layout=layout,
            offset=offset,
            storage=storage,
            writer=None if writer == NONE else writer,
            producer=None if producer == NONE else producer,
            label=self._string(label),
            state=schema.STATES[state],
            skipped=skipped,
            storage_bytes=self._heap.size(buffer),
            content_hash=self._heap.content_hash(buffer),
            read_memory=functools.partial(self._read_memory, buffer, layout, offset),
            stored_sketch=self._read_sketch(serial) if skipped == SKETCHED else None,
            views=functools.partial(self._views, storage, writer),
        )

    def _views(self, storage: int, writer: int) -> list[Value]:
        order, writers = self._by_writer
        serials = order[slice(*writers.searchsorted([writer, writer + 1]))]
        serials = serials[self._tables["values"]["storage"][serials] == storage]
        return list(map(self.value, serials.tolist()))

    @functools.cached_property
    def _by_writer(self) -> tuple[schema.Table, schema.Table]:
        writers = self._tables["values"]["writer"]
        order = writers.argsort(kind="stable")
        return order, writers[order].astype(np.int64)

    @functools.cached_property
    def _sketch_rows(self) -> schema.Table:
        rows = np.full(len(self._tables["values"]), NONE)
        if (sketches := self._tables.get("sketches")) is not None:
            rows[sketches["value"]] = np.arange(len(sketches))
        return rows

    def _read_sketch(self, serial: int) -> Sketch | None:
        if (row := self._sketch_rows[serial]) == NONE:
            return None
        _, start, words, hashed_by, digest, *specials = self._tables["sketches"][row].item()
        stored = self._tables["projections"][start : start + words]
        projection = stored.view("<f4" if words == LENGTH else "<f8")
        if not np.isfinite(projection).all():
            raise damaged(self.path, f"the sketch of value {serial} is not finite")
        return Sketch(projection, digest, hashed_by, Specials(*specials))

    def _read_memory(self, buffer: int, layout: Layout, offset: int) -> torch.Tensor:
        if 0 in layout.shape:
            return torch.empty(0, dtype=layout.dtype, device="cpu")
        data = self._heap.read(buffer)
        count = len(data) // layout.dtype.itemsize
        if offset + span(layout.shape, layout.strides) > count:
            raise damaged(self.path, f"a tensor reaches outside buffer {buffer}")
        return torch.frombuffer(data, dtype=layout.dtype, count=count)

    def _read_op(self, index: int) -> Op:
        row = self._row("ops", index)
        start, inputs, outputs = row["operands"], row["inputs"], row["outputs"]
        serials = self._tables["operands"][start : start + inputs + outputs].tolist()
        values = tuple(map(self._value, serials))
        if any(max(v.version[1], v.producer or NONE) >= index for v in values[:inputs]):
            raise damaged(self.path, f"op {index} reads what a later op wrote")
        site, source = self._stack(row["site"])
        returned, written = self._parsed(_outcome, row["outcome"], inputs, outputs)
        arguments = self._parsed(_arguments, row["arguments"], inputs)
        if isinstance(dumped := arguments.get(schema.STATISTICS), list):
            values = (*map(_with_statistics, values, dumped), *values[len(dumped) :])
        return Op(
            index=index,
            name=self._string(row["name"]),
            overload=self._string(row["overload"]),
            kind=schema.KINDS[row["kind"]],
            thread=row["thread"],
            step=row["step"],
            phase=schema.PHASES[row["phase"]],
            root=self._string(row["root"]),
            module=self._string(row["module"]),
            source=source,
            site=site,
            stack=self._stack(row["stack"])[0],
            forward=None if row["forward"] == NONE else row["forward"],
            arguments=arguments,
            returned=returned,
            written=written,
            input_values=values[:inputs],
            output_values=values[inputs:],
            raised=bool(row["flags"] & schema.RAISED),
            rng=row["rng"] if row["flags"] & schema.DREW_RANDOM else None,
            parent=None if row["parent"] == NONE else row["parent"],
        )


def heap_of(trace: Trace) -> Heap:
    """For reading in bulk. It is no part of what `opdiff.open` offers."""
    return trace._heap


def _layout(data: dict[str, Any]) -> Layout:
    shape, strides = tuple(data["shape"]), tuple(data["strides"])
    skipped = str(data["skipped"]) if data.get("skipped") else None
    dtype = CONSTANTS.get(data["dtype"])
    if not isinstance(dtype, torch.dtype):
        dtype, skipped = torch.uint8, f"dtype {data['dtype']} is unknown to this torch"
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        skipped = skipped or "quantized tensor"
    if not all(type(number) is int and 0 <= number < 1 << 62 for number in shape + strides):
        raise ValueError("sizes must be whole numbers")
    if not skipped and (len(shape) != len(strides) or len(shape) > limits.MOST_DIMENSIONS):
        raise ValueError("the shape and the strides do not fit")
    if len(shape) > limits.MOST_DIMENSIONS_UNSTORED:
        raise limits.PastLimit(f"a tensor has {len(shape):,} dimensions")
    count = functools.reduce(int.__mul__, (max(size, 1) for size in shape[:64]), 1)
    if count > limits.MOST_ELEMENTS:
        skipped = skipped or "too large"
    conj, neg = bool(data.get("conj")), bool(data.get("neg"))
    packed = str(data["packed"]) if data.get("packed") else None
    return Layout(dtype, shape, strides, str(data["device"]), conj, neg, skipped, packed)


def _leaf(data: dict[str, Any]) -> tuple[int, int]:
    return int(data["name"]), int(data["storage"])


def _with_statistics(value: Value, row: object) -> Value:
    if not (value.skipped and isinstance(row, list) and len(row) == len(Statistics._fields)):
        return value
    numbers = (x if isinstance(x, float) else None for x in row)
    return dataclasses.replace(value, statistics=Statistics(*numbers))


def _arguments(data: dict[str, Any], inputs: int) -> dict[str, Any]:
    return {name: decode(item, inputs) for name, item in data.items()}


def _outcome(data: dict[str, Any], inputs: int, outputs: int) -> tuple[Any, dict[int, int]]:
    written = {int(source): int(target) for source, target in data["written"]}
    if not all(
        0 <= source < inputs and 0 <= target < outputs for source, target in written.items()
    ):
        raise ValueError("an op writes a tensor that it does not have")
    return decode(data["returned"], outputs), written


def open(path: str | os.PathLike[str]) -> Trace:
    """Open a trace for reading. A killed or still running one opens too, and is never changed.

    Example:
        with opdiff.open("run.h5") as trace:
            for op in trace:
                print(op.name, op.module, op.source, op.outputs)
    """
    return Trace(path)
