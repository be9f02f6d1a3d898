"""Runs a recorded op on another target, from its recorded inputs, and judges that result."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from opdiff._check.kernels import Check, check_kernel
from opdiff._check.replay import obstacle
from opdiff._devices.environment import describe_environment
from opdiff._devices.targets import Target
from opdiff._ops import replayable, traits
from opdiff._ops.growth import HARMLESS, UNFIT
from opdiff._ops.memo import forget_ops
from opdiff._ops.numbers import dtype_name
from opdiff._trace import Layout, Op, Value
from opdiff._trace.arguments import Device, Slot, leaves, map_leaves, positions
from opdiff._trace.held import ALIGNMENT, held_in
from opdiff._trace.model import span


class _Refused(Exception):
    """Holds why the device did not run the op."""


def check_on(target: Target, device: torch.device, op: Op) -> Check:
    if reason := obstacle(op):
        return Check("candidate", op, None, reason)
    forget_ops()  # the last one's tensors
    kernel = traits.kernel_with_reference(op)
    try:
        with target.settings():
            rerun = _run(kernel, _retyped(op, target), target, device)
            environment = describe_environment()
    except _Refused as reason:
        return Check("candidate", op, None, str(reason))
    return check_kernel("candidate", rerun, environment)


def _retyped(op: Op, target: Target) -> Op:
    def retype(item: Any) -> Any:
        is_float = isinstance(item, torch.dtype) and item.is_floating_point
        return target.dtype if is_float and target.dtype else item

    return dataclasses.replace(op, arguments=map_leaves(retype, dict(op.arguments)))


def _placed(value: Value, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """On the device with the recorded strides and offset, which many device bugs need."""
    if value.skipped:  # uninitialised, and not read
        return torch.zeros(value.shape, dtype=dtype or value.dtype, device=device)
    offset = value.offset % ALIGNMENT
    start = value.offset - offset
    memory = value.read_memory()[start : value.offset + span(value.shape, value.strides)]
    try:
        placed = memory.to(device, dtype, copy=True)
    except (RuntimeError, TypeError):
        raise _Refused(f"{device.type} has no {dtype_name(dtype or value.dtype)}") from None
    if placed.dtype != (dtype or value.dtype):
        raise _Refused(f"{device.type} has no float64")  # Ascend gives float32 instead
    view = placed.as_strided(value.shape, value.strides, offset if value.numel else 0)
    view = view.conj() if value.layout.conj else view
    return torch._neg_view(view) if value.layout.neg else view


def _observed(value: Value, tensor: Tensor) -> Value:
    host = tensor.detach().cpu().resolve_conj().resolve_neg().clone()
    memory = host.as_strided((span(host.shape, host.stride()),), (1,))
    layout = Layout(host.dtype, tuple(host.shape), host.stride(), str(tensor.device))
    return held_in(memory, value, layout)


def _run(kernel: Any, op: Op, target: Target, device: torch.device) -> Op:
    """The op as it would have been recorded on the target."""
    kept = {at for name in replayable.NEVER_WIDENED for at in positions(op.arguments.get(name))}
    tensors = []
    for position, value in enumerate(op.input_values):
        casts = value.dtype.is_floating_point and position not in kept
        tensor = _placed(value, target.dtype if casts else None, device)
        if target.channels_last and tensor.dim() == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        tensors.append(tensor)
    inputs = tuple(map(_observed, op.input_values, tensors))

    def materialise(item: Any) -> Any:
        if isinstance(item, Slot):
            return tensors[item.position]
        return device if isinstance(item, Device) else item

    arguments = map_leaves(materialise, dict(op.arguments))
    if "device" in arguments and not tensors:
        arguments["device"] = device
    try:
        returned = kernel(**arguments)
    except Exception:  # a device may refuse an op in any way it likes
        raise _Refused(f"does not run on {target}") from None
    if len(list(leaves(op.returned))) != len(list(leaves(returned))):
        raise _Refused(f"gives another number of results on {target}")
    produced = {after: tensors[before] for before, after in op.written.items()}
    for slot, tensor in zip(leaves(op.returned), leaves(returned), strict=True):
        if isinstance(slot, Slot):
            produced[slot.position] = torch.empty(0) if tensor is None else tensor
    room = max([HARMLESS, *(2 * value.numel for value in op.output_values)])
    if any(tensor.numel() > room for tensor in produced.values()):  # its inputs are forged
        raise _Refused(UNFIT)
    outputs = tuple(_observed(value, produced[at]) for at, value in enumerate(op.output_values))
    return dataclasses.replace(op, input_values=inputs, output_values=outputs)
