"""Whether a recorded call is safe to run: someone else's numbers must not decide how much memory
a kernel takes, or where it reads and writes."""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from opdiff._ops import replayable, traits
from opdiff._ops.contracts import keeps_its_contract
from opdiff._ops.factorisations import IDENTITIES
from opdiff._ops.memo import per_op
from opdiff._ops.numbers import is_inexact, is_raw
from opdiff._ops.replayable import is_tagged
from opdiff._ops.tables import names
from opdiff._trace import Op
from opdiff._trace.arguments import Device, Slot, leaves, map_leaves

HARMLESS = 1 << 22  # elements
UNFIT = "sizes that do not fit its output"
MISFIT = "arguments that do not fit each other"

# No output is larger than the inputs together, or than its contract allows, whatever the arguments.
_NEVER_GROW = names("""
    cat stack concat gather take topk sort argsort max min cumsum cumprod _to_copy clone copy
    scatter scatter_add select_scatter slice_scatter index_add index_copy index_put tril triu fill
    zero zeros_like ones_like full_like roll flip softmax log_softmax _softmax _log_softmax
    _safe_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm
    native_layer_norm_backward native_batch_norm native_batch_norm_backward native_group_norm
    native_group_norm_backward nll_loss_forward nll_loss_backward _fused_rms_norm _trilinear
""")
# The largest element, or the sum, of this argument is the length of the result.
_SIZED_BY_ELEMENTS = {
    "aten.bincount": ("self", torch.max),
    "aten.one_hot": ("self", torch.max),
    "aten._pack_padded_sequence": ("lengths", torch.max),
    "aten.repeat_interleave": ("repeats", torch.sum),
}


@per_op()
def hazard(op: Op) -> str | None:
    """Why the op must not be run. Its outputs, and the inputs that it reads, are stored."""
    values = (*op.input_values, *op.output_values)
    room = max([HARMLESS, *(value.numel for value in values if not value.skipped)])
    if any(value.numel > room for value in values):  # one that is not read is made of zeros
        return "too large"
    if any(is_raw(value.dtype) for value in values):
        return "a dtype that torch cannot compute with"
    name = traits.functional_name(op.name)
    kernel = traits.allowed_kernel(op.name, op.overload)  # None for a formula: see `uncovered`
    try:
        if not keeps_its_contract(op):
            return MISFIT
        if kernel and _demand(op, name, kernel, room) > room:
            return UNFIT
        if kernel and name in IDENTITIES and not _has_its_factors(op, kernel):
            return UNFIT
        return None
    except (IndexError, KeyError, TypeError, ValueError, ArithmeticError, RuntimeError):
        return "malformed arguments"


def _demand(op: Op, name: str, kernel: Any, room: int) -> float:
    """About how many elements the largest result would have. Meta kernels are slow to load, so
    they are asked only where the ops of ordinary models have no answer here."""
    shapes = [value.shape for value in op.input_values]
    if name in _NEVER_GROW or is_tagged(kernel, "reduction"):
        return 0
    if name.startswith(replayable.FOREACH_PREFIX):
        lists = ([v.shape for v in op.values_of(argument)] for argument in op.arguments)
        return max(map(_broadcast, zip_longest(*lists, fillvalue=())), default=0)
    if is_tagged(kernel, "pointwise"):
        return _broadcast([value.shape for value in traits.read_inputs(op).values()])
    if name in ("aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm") and "out" not in op.overload:
        return math.prod(shapes[-2][:-1]) * shapes[-1][-1]
    if name == "aten.embedding":
        return math.prod(shapes[0][1:]) * math.prod(shapes[1])
    if name == "aten.embedding_dense_backward":
        return int(op.arguments["num_weights"]) * shapes[0][-1]
    if name in _SIZED_BY_ELEMENTS and (counted := _counted(op, *_SIZED_BY_ELEMENTS[name])):
        return counted
    if _loose_bound(op) <= room or (name == "aten.convolution" and _convolved(op) <= room):
        return 0
    return max((tensor.numel() for tensor in _on_meta(op, kernel)), default=0)


def _broadcast(shapes: Any) -> int:
    return math.prod(map(max, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))


def _convolved(op: Op) -> float:
    """The elements of a plain convolution's result."""
    (images,), (filters,) = op.values_of("input"), op.values_of("weight")
    if op.arguments["transposed"] or (rank := len(filters.shape) - 2) != len(images.shape) - 2:
        return math.inf
    given = ((op.arguments[name] * rank)[:rank] for name in ("dilation", "padding", "stride"))
    axes = zip(images.shape[2:], filters.shape[2:], *given, strict=True)
    sizes = (abs((n + 2 * pad - gap * (k - 1) - 1) // step + 1) for n, k, gap, pad, step in axes)
    return float(images.shape[0] * filters.shape[0] * math.prod(sizes))


def _counted(op: Op, argument: str, reduce: Any) -> float:
    counts = [value.peek().double() for value in op.values_of(argument) if value.numel]
    if not counts:
        return 0
    asked = (op.arguments.get(key) or 0 for key in ("minlength", "num_classes", "output_size"))
    length = max(float(reduce(counts[0].abs())), *asked, 1)
    return length * (counts[0].numel() if op.name == "aten.one_hot" else 1)


def _loose_bound(op: Op) -> float:
    """Each number may multiply the size, or divide it as a step does."""
    bound = math.prod(float(max(n, 1)) for value in op.input_values for n in value.shape)
    for item in leaves(dict(op.arguments)):
        if type(item) in (int, float) and item:
            bound *= 1 + 2 * max(abs(item), 1 / abs(item))
    return bound


def _on_meta(op: Op, kernel: Any) -> list[Tensor]:
    """Nothing where there is no meta kernel, or where it refuses the call."""

    def hollow(item: Any) -> Any:
        if isinstance(item, Slot):
            value = op.input_values[item.position]
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(item, Device) else item

    arguments = map_leaves(hollow, dict(op.arguments))
    if any(parameter.name == "device" for parameter in kernel._schema.arguments):
        arguments["device"] = torch.device("meta")
    elif not op.input_values:  # nothing would send it to the meta device
        return []
    try:
        returned = kernel(**arguments)
    except Exception:  # they raise every kind
        return []
    return [item for item in leaves(returned) if isinstance(item, Tensor)]


def _has_its_factors(op: Op, kernel: Any) -> bool:
    """They are judged by multiplying them, not by a replay that would show their shapes."""
    expected, recorded = (
        [(tuple(t.shape), t.dtype.is_complex) if 0 not in t.shape else None for t in tensors]
        for tensors in (_on_meta(op, kernel), op.output_values)
    )
    return expected == recorded and all(is_inexact(value.dtype) for value in op.output_values)
