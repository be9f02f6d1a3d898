"""Writes what msProbe would have dumped of a recorded run: the dump's calls, with its tensors."""

import itertools
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from opdiff._evidence.statistics import statistics_of
from opdiff._import.counterparts import Counterparts, Held, stem
from opdiff._import.writing import stored, value_of
from opdiff._trace import Op, Trace, Value
from opdiff._trace.arguments import encode
from opdiff._trace.model import Statistics
from opdiff._trace.rewriting import Copier
from opdiff._trace.schema import NONE, STATISTICS
from opdiff._trace.writer import TraceWriter

_UNKNOWN = Statistics(None, None, None, None)


class Imitated(NamedTuple):
    """A tensor of the new trace, and the recorded one that it holds, if any was found."""

    serial: int
    held: Held | None
    statistics: Statistics


def imitate(dump: Trace, recorded: Trace, path: Path) -> list[int]:
    """Returns, for each of the dump's ops, the recorded op that made its result, or NONE."""
    writer = TraceWriter(path, overwrite=False)
    try:
        origins = list(map(_Imitator(dump, recorded, writer).write, dump))
        writer.note("environment", recorded.environment | dump.environment)
        writer.finish(None)
    finally:
        writer.abandon()
    return origins


class _Imitator:
    def __init__(self, dump: Trace, recorded: Trace, writer: TraceWriter) -> None:
        self._dump, self._writer, self._storages = dump, writer, itertools.count()
        self._counterparts = Counterparts(dump, recorded)
        self._copier = Copier(
            dump, writer, "full", {n: n for n in range(len(dump))}, self._storages
        )
        self._by_serial: dict[int, Imitated] = {}
        self._by_content: dict[Hashable, Held | None] = {}

    def write(self, op: Op) -> int:
        inputs = [self._input(op, value) for value in op.input_values]
        outputs = []
        for value, held in zip(op.output_values, self._counterparts.outputs(op), strict=True):
            if op.name.startswith("Module.") or not held:  # a call inside it, or before, made it
                held = self._by_content.get(_content(op, value)) or held
            self._by_content[_content(op, value)] = held
            outputs.append(self._value(value, held, op.index))
        made = next((each.held for each in outputs if each.held), None)
        writer, row = self._writer, self._dump._row("ops", op.index)
        arguments = self._dump._parsed(dict, row["arguments"]) | _own_arguments(op, made)
        if STATISTICS in arguments or not all(each.held for each in inputs + outputs):
            arguments[STATISTICS] = encode([each.statistics for each in inputs + outputs], [])
        writer.op(
            (writer.string(op.name), writer.string(op.overload), row["kind"]),
            self._copier.place(op),
            writer.json(arguments),
            writer.string(self._dump._string(row["outcome"])),
            [each.serial for each in inputs],
            [each.serial for each in outputs],
            row["flags"],
        )
        if made is None:
            return NONE
        return made.op.index if made.value.writer is None else made.value.writer

    def _input(self, op: Op, value: Value) -> Imitated:
        known = self._by_serial.get(value.serial)
        if known and (known.held or value.writer is not None):
            return known
        return self._value(value, self._counterparts.input(op, value), NONE)

    def _value(self, dumped: Value, held: Held | None, made_by: int) -> Imitated:
        """It has elements only where the dump has, so that statistics need no room."""
        buffer, statistics, dtype = NONE, _UNKNOWN, held.value.dtype if held else dumped.dtype
        if held and dumped.numel and dumped.skipped:
            statistics = statistics_of(held.value)
        elif held and dumped.numel:
            buffer = stored(self._writer, held.value.peek().contiguous())
        where = buffer, next(self._storages), made_by
        serial = value_of(self._writer, dtype, dumped.shape, *where, dumped.label)
        self._by_serial[dumped.serial] = Imitated(serial, held, statistics)
        return self._by_serial[dumped.serial]


def _content(op: Op, value: Value) -> Hashable:
    return op.step, value.shape, value.content_hash or repr(value.statistics)


def _own_arguments(dumped: Op, made: Held | None) -> dict[str, Any]:
    """Such as `eps`. Integers are left alone, since aten counts dimensions in its own way."""
    if made is None or stem(made.op.name) != stem(dumped.name):
        return {}
    return {
        name: encode(own, [])
        for name, own in made.op.arguments.items()
        if isinstance(own, float | str) and type(dumped.arguments.get(name)) is type(own)
    }
