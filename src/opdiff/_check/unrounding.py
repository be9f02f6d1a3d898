"""Replays quantised arithmetic as if codes could be fractions, which leaves the float program."""

import dataclasses

import torch
from torch import Tensor

from opdiff._check.replay import Reader, replay
from opdiff._graph.parts import Part
from opdiff._ops import fake_quantising, traits
from opdiff._ops.numbers import is_inexact
from opdiff._trace import Value

ROUNDS = ("aten.round", "aten.round_")
FUSED = ("npu.npu_dynamic_quant",)  # whose formulas do not round where codes are floats
FAKED = tuple(fake_quantising.FORMULAS)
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
    is_step = traits.functional_name(part.op.name) in (*ROUNDS, *FUSED, *CLAMPS, *SHIFTS)
    are_whole = not any(is_inexact(value.dtype) for value in part.output_values)
    return is_step or are_whole or traits.is_exact(part.op) or traits.role(part.op) == "move"


def in_floats(part: Part, read: Reader) -> dict[Value, Tensor]:
    """By each output, as a float: what the op gives if its narrow integers are floats too."""
    op = part.op
    inputs, outputs = (tuple(map(_as_float, own)) for own in (op.input_values, op.output_values))
    arguments = {**op.arguments, "rounds": False} if op.name in FAKED else dict(op.arguments)
    if arguments.get("dtype") is not None and is_inexact(outputs[0].dtype):
        arguments["dtype"] = torch.float64
    op = dataclasses.replace(op, input_values=inputs, output_values=outputs, arguments=arguments)
    found = replay(Part(op, part.member, part.outputs), read)
    return {outputs[at]: tensor for at, tensor in found.items()}


def unrounded(part: Part, read: Reader) -> dict[Value, Tensor]:
    """Clipping by more than a step is kept, and so is a byte's wrapping around."""
    name, found = traits.functional_name(part.op.name), in_floats(part, read)
    for (value, tensor), recorded in zip(found.items(), part.output_values, strict=False):
        if name in (*ROUNDS, *CLAMPS):
            given = read(_as_float(part.inputs[0])).double()
            tensor = given.where((tensor - given).abs() <= 1, tensor)
        if recorded.dtype in (torch.int8, torch.uint8):
            tensor = tensor - 256 * ((tensor - recorded.peek()) / 256).round()
        found[value] = tensor
    return found
