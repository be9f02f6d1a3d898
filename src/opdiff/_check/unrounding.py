"""Replays quantised arithmetic as if codes could be fractions, which leaves the float program."""

import dataclasses

import torch
from torch import Tensor

from opdiff._check.replay import Reader, replay
from opdiff._graph.parts import Part
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact
from opdiff._trace import Value

ROUNDS = ("aten.round", "aten.round_")
CLAMPS = ("aten.clamp", "aten.clamp_min", "aten.clamp_max", "aten.clip")
SHIFTS = ("aten.add", "aten.sub")


def _as_float(value: Value) -> Value:
    if is_inexact(value.dtype) or value.dtype in (torch.bool, torch.int64):
        return value
    return dataclasses.replace(
        value,
        layout=dataclasses.replace(value.layout, dtype=torch.float64),
        storage_bytes=value.storage_bytes // value.dtype.itemsize * 8,
        read_memory=lambda: value.read_memory().double(),
    )


def keeps_codes(part: Part) -> bool:
    """Whether its output is still in units of the scale."""
    is_step = traits.functional_name(part.op.name) in (*ROUNDS, *CLAMPS, *SHIFTS)
    are_whole = not any(is_inexact(value.dtype) for value in part.output_values)
    return is_step or are_whole or traits.is_exact(part.op) or traits.role(part.op) == "move"


def unrounded(part: Part, read: Reader) -> dict[Value, Tensor]:
    """By each output, as a float. Clipping by more than a step, and overflow, are kept."""
    op, name = part.op, traits.functional_name(part.op.name)
    inputs, outputs = (tuple(map(_as_float, own)) for own in (op.input_values, op.output_values))
    arguments = dict(op.arguments)
    if arguments.get("dtype") is not None and is_inexact(outputs[0].dtype):
        arguments["dtype"] = torch.float64
    op = dataclasses.replace(op, input_values=inputs, output_values=outputs, arguments=arguments)
    if name in ROUNDS:
        return {outputs[0]: read(inputs[0])}
    found = replay(Part(op, part.member, part.outputs), read)
    if name in CLAMPS:
        given = read(inputs[0]).double()
        found[0] = given.where((found[0] - given).abs() <= 1, found[0])
    for at, value in zip(part.outputs, part.output_values, strict=True):
        if value.dtype in (torch.int8, torch.uint8):
            found[at] = found[at] - 256 * ((found[at] - value.peek()) / 256).round()
    return {outputs[at]: tensor for at, tensor in found.items()}
