"""Runs a recorded op again, on the CPU."""

import contextlib
import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from opdiff._check.accelerating import accelerator_for
from opdiff._graph.graph import UNINITIALISED
from opdiff._graph.parts import Part
from opdiff._ops import replayable, traits
from opdiff._ops.growth import hazard
from opdiff._ops.numbers import is_inexact, wide_dtype
from opdiff._ops.references import FORMULAS
from opdiff._ops.uncovered import uncovered
from opdiff._quiet import no_warnings
from opdiff._trace import Op, Value
from opdiff._trace.arguments import Device, Slot, Unrecorded, leaves, map_leaves, positions
from opdiff._trace.model import GRAPH_OUTPUTS

Reader = Callable[[Value], Tensor]
_MOST_ELEMENTS = 1 << 29  # 4 GiB in float64, and replay needs several copies
TOO_LARGE = "too large"
# A weight is widened a slab at a time, in cache. For a few tokens, that is most of the work.
_WEIGHTS = {
    "aten.mm": "mat2",
    "aten.addmm": "mat2",
    "aten.matmul": "other",
    "aten.linear": "weight",
}
_SLAB, _MOST_ROWS = 1 << 17, 256


class CannotReplay(Exception):
    """Holds the reason."""


class ReplayFailed(CannotReplay):
    """A replay that should have worked raised an error. That is never a reason for a match."""


def is_formula(op: Op) -> bool:
    return traits.registration(op).reference is not None or op.name in FORMULAS


def obstacle(op: Op, *, in_slabs: bool = False, has_garbage: bool = False) -> str | None:
    """Why the op cannot be replayed, where that is known without trying.

    `has_garbage` is for a caller that has its own stand-in for uninitialised memory.
    """
    if op.rng is not None:
        return "random"
    is_identity = op.name == GRAPH_OUTPUTS  # in exact arithmetic, they are their eager twins
    is_bracketed = op.kind == "opaque" and is_formula(op)
    if op.raised or not (op.kind == "op" or is_identity or is_bracketed):
        return "raised" if op.raised else op.kind
    if not (is_identity or is_formula(op)) and traits.allowed_kernel(op.name, op.overload) is None:
        return "no float64 reference"
    if op.name in FORMULAS and traits.registration(op).reference is None and (why := uncovered(op)):
        return why
    for value in (*traits.read_inputs(op).values(), *op.output_values):
        if value.layout.packed:
            return value.layout.packed
        if has_garbage and value.skipped == UNINITIALISED:
            continue
        if value.skipped or value.numel > max(_MOST_ELEMENTS, in_slabs * value.storage_bytes):
            return value.skipped or TOO_LARGE
    return hazard(op)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Shield replay from whatever the caller has switched on."""
    if torch.__version__ < "2.10":  # `vmap` imports it, which fails with torch functions off
        importlib.import_module("torch._dynamo")
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        no_warnings(),
    ):
        yield


def replay(part: Part, read: Reader = Value.peek, *, wide: bool = True) -> dict[int, Tensor]:
    """The part's outputs by position: in float64 from contiguous inputs, or else as recorded."""
    if wide and traits.functional_name(part.op.name) in replayable.LOOKUPS:
        # Widening a whole table for a few of its rows is slow.
        inputs = part.op.input_values
        bound = map_leaves(
            lambda x: read(inputs[x.position]) if isinstance(x, Slot) else x, part.arguments
        )
        return {at: x.to(wide_dtype(x.dtype)) for at, x in run(part, bound, wide=True).items()}
    return run(part, bind(part, read, wide=wide), wide=wide)


def bind(
    part: Part, read: Reader, *, wide: bool, floats: torch.dtype = torch.float64
) -> dict[str, Any]:
    """`floats` is what real numbers are widened to."""
    op = part.op
    is_read = {value.serial for value in part.inputs}
    written = {op.input_values[position].serial for position in op.written}
    makes_floats = any(is_inexact(value.dtype) for value in part.output_values)
    # Integers alone, as in `arange(8) / 2`, would give the default float dtype.
    promotes = wide and makes_floats and traits.is_pointwise(op)
    promotes = promotes and not any(is_inexact(value.dtype) for value in op.input_values)

    weight = large_weight(op) if wide and floats == torch.float64 else None

    def materialise(item: Any, widen: bool) -> Any:
        if isinstance(item, Slot):
            value = op.input_values[item.position]
            dtype = wide_dtype(value.dtype) if widen else value.dtype
            dtype = floats if widen and dtype == torch.float64 else dtype
            if value.serial not in is_read:
                return torch.zeros(value.shape, dtype=dtype)
            tensor, copy = read(value), value.serial in written
            if promotes and dtype != torch.bool:
                dtype = torch.float64
            if value is weight:
                return tensor
            if not wide:
                return tensor.to(dtype, copy=copy)
            return tensor.to(dtype, copy=copy, memory_format=torch.contiguous_format).contiguous()
        if isinstance(item, Device):
            return torch.device("cpu")
        if isinstance(item, Unrecorded):
            raise CannotReplay(f"an argument that is a {item.type_name}")
        return wide_dtype(item) if widen and isinstance(item, torch.dtype) else item

    bound = {
        name: map_leaves(
            lambda item, name=name: materialise(
                item, wide and name not in replayable.NEVER_WIDENED
            ),  # type: ignore[misc]
            argument,
        )
        for name, argument in part.arguments.items()
    }
    if "dtype" in bound and bound["dtype"] is None and makes_floats and not op.input_values:
        dtype = part.output_values[0].dtype
        bound["dtype"] = wide_dtype(dtype) if wide else dtype
    overrides = {"pin_memory": None, "half_to_float": False} if wide else {"pin_memory": None}
    if forged := [name for name in overrides if positions(part.arguments.get(name))]:
        raise CannotReplay(f"a tensor given as `{forged[0]}`")
    return bound | {name: item for name, item in overrides.items() if name in bound}


def _default_cutoff(op: Op, name: str) -> dict[str, Any]:
    """The recorded dtype's. With float64's, rounding noise would be inverted."""
    matrices = [value for value in op.values_of("self") if is_inexact(value.dtype)]
    if not matrices or any(op.arguments.get(each) is not None for each in (name, "atol")):
        return {}
    cutoff = torch.finfo(matrices[0].dtype).eps * max(matrices[0].shape[-2:], default=1)
    return {name: torch.tensor(cutoff, dtype=torch.float64) if "tensor" in op.overload else cutoff}


def run(part: Part, bound: dict[str, Any], *, wide: bool) -> dict[int, Tensor]:
    op = part.op
    try:
        returned = (wide and _accelerated(op, bound)) or list(leaves(_call(op, bound, wide)))
    except Exception as error:  # kernels raise every kind, and a user's reference may too
        is_lacking = isinstance(error, NotImplementedError) and not is_formula(op)
        kind = CannotReplay if is_lacking else ReplayFailed
        raise kind(f"replay raised {type(error).__name__}: {error}") from error
    found = {
        op.written[position]: tensor
        for name, argument in part.arguments.items()
        for position, tensor in zip(
            positions(argument),
            (leaf for leaf in leaves(bound[name]) if isinstance(leaf, Tensor)),
            strict=True,
        )
        if position in op.written
    }
    slots = list(leaves(op.returned))[part.member or 0 :]
    found |= {
        slot.position: tensor
        for slot, tensor in zip(slots, returned, strict=False)
        if isinstance(slot, Slot) and isinstance(tensor, Tensor)
    }
    return {position: found[position] for position in part.outputs if position in found}


def _accelerated(op: Op, bound: dict[str, Any]) -> list[Any]:
    """Nothing where the op is for the CPU, or the device lacks the kernel or the memory."""
    if (device := accelerator_for(op)) is None or op.written or torch.is_grad_enabled():
        return []

    def sent(item: Any) -> Any:
        return item.to(device).to(wide_dtype(item.dtype)) if isinstance(item, Tensor) else item

    try:
        returned = leaves(_call(op, map_leaves(sent, bound), wide=True))
        return [item.cpu() if isinstance(item, Tensor) else item for item in returned]
    except RuntimeError:
        return []


def _call(op: Op, bound: dict[str, Any], wide: bool) -> Any:
    if op.name == GRAPH_OUTPUTS:
        return bound["src"]
    if (reference := traits.registration(op).reference) is not None:
        return _call_reference(reference, bound)
    if op.name in FORMULAS:
        return FORMULAS[op.name](**bound, recorded=op)
    kernel = traits.allowed_kernel(op.name, op.overload)
    if wide and kernel._overloadname.endswith("dtype") and "out_dtype" in bound:
        del bound["out_dtype"]  # float64 has no wider type to accumulate into
        kernel = kernel.overloadpacket.default
    if wide and (name := replayable.CUTOFFS.get(op.name)):
        bound = bound | _default_cutoff(op, name)
    is_sliced = wide and large_weight(op) and len({t.dtype for t in _tensors(bound)}) > 1
    return _in_slabs(op, kernel, bound) if is_sliced else kernel(**bound)


def _tensors(bound: dict[str, Any]) -> list[Tensor]:
    return [item for item in bound.values() if isinstance(item, Tensor)]


def large_weight(op: Op) -> Value | None:
    if op.name not in _WEIGHTS or op.overload != "default" or is_formula(op):
        return None
    weights, outputs = op.values_of(_WEIGHTS[op.name]), op.output_values
    if len(weights) != 1 or len(outputs) != 1 or op.input_values.count(weights[0]) > 1:
        return None
    is_large = len(weights[0].shape) == 2 and weights[0].numel > 2 * _SLAB
    is_thin = math.prod(outputs[0].shape[:-1]) <= _MOST_ROWS
    return weights[0] if is_large and is_thin and weights[0].dtype.is_floating_point else None


def _in_slabs(op: Op, kernel: Callable[..., Tensor], bound: dict[str, Any]) -> Tensor:
    name, dim = _WEIGHTS[op.name], int(op.name != "aten.linear")
    weight, bias = bound[name], "self" if op.name == "aten.addmm" else "bias"
    width = max(_SLAB // weight.shape[1 - dim], 64)
    pieces = []
    for at, slab in enumerate(weight.split(width, dim)):
        own = {name: slab.double()}
        if (added := bound.get(bias)) is not None and added.shape[-1:] > (1,):
            own[bias] = added[..., at * width : (at + 1) * width]
        pieces.append(kernel(**bound | own))
    return torch.cat(pieces, -1)


def _call_reference(reference: Callable[..., Any], bound: dict[str, Any]) -> Any:
    """By name if the function uses the op's own argument names, else in the schema's order."""
    try:
        by_name = inspect.signature(reference).bind(**bound)
    except (TypeError, ValueError):
        return reference(*bound.values())
    return reference(*by_name.args, **by_name.kwargs)
