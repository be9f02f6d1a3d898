"""Writes the calls of one process as the ops of a trace."""

import itertools
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
import xxhash

from opdiff._import.aten import spell
from opdiff._import.calls import Call, Dumped
from opdiff._import.files import read_tensor
from opdiff._trace import Layout, schema
from opdiff._trace.arguments import Unrecorded, encode, leaves
from opdiff._trace.schema import NONE, ONLY_STATISTICS, STATISTICS
from opdiff._trace.writer import Place, TraceWriter

# What these return may be uninitialised memory, whole or in part.
_UNDEFINED = re.compile(r"\.(new_)?empty|\.resize_|\.__setitem__$")


def _encode(item: Any, tensors: list[Dumped]) -> Any:
    if isinstance(item, Dumped):
        tensors.append(item)
        return {"tensor": len(tensors) - 1}
    if isinstance(item, list):
        return [_encode(member, tensors) for member in item]
    if isinstance(item, dict):
        return {"dict": {name: _encode(member, tensors) for name, member in item.items()}}
    return {"object": item.type_name} if isinstance(item, Unrecorded) else encode(item, [])


class StepWriter:
    """A dump does not say which call made an input, so it is the last that returned its equal."""

    def __init__(self, writer: TraceWriter, with_tensors: bool) -> None:
        self.steps = self.tensors = self.summarised = self.missing = 0
        self._writer, self._with_tensors = writer, with_tensors
        self._storages = itertools.count()
        self._folder = Path()
        self._known: dict[Hashable, int] = {}
        self._without_elements: set[int] = set()

    def write(self, folder: Path, calls: list[Call]) -> None:
        self._folder, self._known, self._without_elements = folder, {}, set()
        written: dict[str | None, tuple[Call | None, int]] = {}
        for call in calls:
            has_result = any(isinstance(leaf, Dumped) for leaf in leaves(call.outputs))
            if has_result and not _UNDEFINED.search(call.api):
                forward = written.get(call.forward, (None, NONE))
                written[call.key] = call, self._writer.op_count
                self._write_call(call, *forward)
        self.steps += bool(written)

    def _write_call(self, call: Call, forward: Call | None, forward_index: int) -> None:
        writer, spelled = self._writer, spell(call, forward)
        inputs: list[Dumped] = []
        outputs: list[Dumped] = []
        arguments = {name: _encode(item, inputs) for name, item in spelled.arguments.items()}
        outcome = {"returned": _encode(call.outputs, outputs), "written": []}
        read = [self._input(tensor, _label(call, tensor)) for tensor in inputs]
        made = [self._output(tensor, call) for tensor in outputs]
        if self._without_elements.intersection(read + made):
            arguments[STATISTICS] = encode([tensor.statistics for tensor in inputs + outputs], [])
        kind = schema.KINDS.index("collective" if "Distributed." in call.api else "op")
        stack, phase = writer.stack(call.stack), schema.PHASES.index(call.phase)
        place = Place(
            0, self.steps, phase, 0, writer.string(call.module), stack, stack, forward_index
        )
        writer.op(
            (writer.string(spelled.name), writer.string(spelled.overload), kind),
            place,
            writer.json(arguments),
            writer.json(outcome),
            read,
            made,
            schema.DREW_RANDOM * spelled.is_random,
        )

    def _input(self, tensor: Dumped, label: str) -> int:
        buffer, identity = self._store(tensor)
        if (identity, label) not in self._known:
            self._known[identity, label] = self._value(tensor, buffer, NONE, label)
        return self._known[identity, label]

    def _output(self, tensor: Dumped, call: Call) -> int:
        buffer, identity = self._store(tensor)
        serial = self._value(tensor, buffer, self._writer.op_count, "")
        if not (call.is_module and (identity, "") in self._known):  # an API inside it made it
            self._known[identity, ""] = serial
        return serial

    def _store(self, tensor: Dumped) -> tuple[int, Hashable]:
        """Its buffer, and what tells it from other tensors."""
        elements = None
        if self._with_tensors and tensor.file and tensor.dtype and 0 not in tensor.shape:
            elements = read_tensor(self._folder, tensor.file, tensor.dtype, tensor.shape)
            self.missing += elements is None
        if elements is None:
            self.summarised += 0 not in tensor.shape
            return NONE, (tensor.dtype, tensor.shape, repr(tensor.statistics))
        self.tensors += 1
        buffer = stored(self._writer, elements)
        return buffer, (tensor.dtype, tensor.shape, buffer)

    def _value(self, tensor: Dumped, buffer: int, made_by: int, label: str) -> int:
        where = buffer, next(self._storages), made_by
        serial = value_of(self._writer, tensor.dtype or torch.uint8, tensor.shape, *where, label)
        if buffer == NONE and 0 not in tensor.shape:
            self._without_elements.add(serial)
        return serial


def stored(writer: TraceWriter, contiguous: torch.Tensor) -> int:
    data = contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy()
    return writer.buffer(data, xxhash.xxh3_128_intdigest(data.data))


def value_of(
    writer: TraceWriter,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    buffer: int,
    storage: int,
    made_by: int,
    label: str,
) -> int:
    skipped = ONLY_STATISTICS if buffer == NONE and 0 not in shape else None
    strides = torch.empty(shape, device="meta").stride()
    layout = writer.layout(Layout(dtype, shape, strides, "unknown", skipped=skipped))
    where = buffer, storage, made_by, made_by
    return writer.value(layout, 0, *where, writer.string(label), schema.INITIALISED)


def _label(call: Call, tensor: Dumped) -> str:
    for name, parameter in call.parameters.items():
        if isinstance(parameter, Dumped) and (parameter.shape, parameter.statistics) == (
            tensor.shape,
            tensor.statistics,
        ):
            return f"{call.module}.{name}".lstrip(".")
    return ""
