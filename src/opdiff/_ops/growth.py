"""Whether a recorded call is safe to run: someone else's numbers must not decide how much memory
a kernel takes, or where it reads and writes."""

import functools
import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from opdiff._ops import replayable, traits
from opdiff._ops.factorisations import IDENTITIES
from opdiff._ops.numbers import is_inexact, is_raw
from opdiff._ops.tables import names
from opdiff._trace import Op, Value
from opdiff._trace.arguments import Device, Slot, leaves, map_leaves

_HARMLESS = 1 << 22  # elements
_HIGHEST_DEGREE = 10_000
_UNFIT = "sizes that do not fit its output"

# No output is larger than the inputs together, whatever the arguments.
_NEVER_GROW = names("""
    cat stack concat gather take topk sort argsort max min cumsum cumprod _to_copy clone copy
    scatter scatter_add select_scatter slice_scatter index_add index_copy index_put tril triu fill
    zero zeros_like ones_like full_like roll flip softmax log_softmax _softmax _log_softmax
    _safe_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm
    native_layer_norm_backward native_batch_norm native_batch_norm_backward native_group_norm
    native_group_norm_backward nll_loss_forward nll_loss_backward _fused_rms_norm
""")
# The largest element, or the sum, of this argument is the length of the result.
_SIZED_BY_ELEMENTS = {
    "aten.bincount": ("self", torch.max),
    "aten.one_hot": ("self", torch.max),
    "aten.repeat_interleave": ("repeats", torch.sum),
}
# Their kernels trust that these arguments have as many elements as another says.
_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")


@functools.lru_cache(512)
def hazard(op: Op) -> str | None:
    """Why the op must not be run. Its outputs, and the inputs that it reads, are stored."""
    values = (*op.input_values, *op.output_values)
    room = max([_HARMLESS, *(value.numel for value in values if not value.skipped)])
    if any(value.numel > room for value in values):  # one that is not read is made of zeros
        return "too large"
    if any(is_raw(value.dtype) for value in values):
        return "a dtype that torch cannot compute with"
    name = traits.functional_name(op.name)
    kernel = traits.allowed_kernel(op.name, op.overload)  # None for a formula: see `uncovered`
    try:
        if kernel and _demand(op, name, kernel, room) > room:
            return _UNFIT
        if kernel and name in IDENTITIES and not _has_its_factors(op, kernel):
            return _UNFIT
        return "arguments that do not fit each other" if _strays(op, name) else None
    except (IndexError, KeyError, TypeError, ValueError, OverflowError, RuntimeError):
        return "malformed arguments"


def _demand(op: Op, name: str, kernel: Any, room: int) -> float:
    """About how many elements the largest result would have. Meta kernels are slow to load, so
    they are asked only where the ops of ordinary models have no answer here."""
    shapes = [value.shape for value in op.input_values]
    if name in _NEVER_GROW or any(tag.name == "reduction" for tag in kernel.tags):
        return 0
    if name.startswith(replayable.FOREACH_PREFIX):
        lists = ([v.shape for v in op.values_of(argument)] for argument in op.arguments)
        return max(map(_broadcast, zip_longest(*lists, fillvalue=())), default=0)
    if torch.Tag.pointwise in kernel.tags:
        return _broadcast([value.shape for value in traits.read_inputs(op).values()])
    if name in ("aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm") and "out" not in op.overload:
        return math.prod(shapes[-2][:-1]) * shapes[-1][-1]
    if name == "aten.embedding":
        return math.prod(shapes[0][1:]) * math.prod(shapes[1])
    if name == "aten.embedding_dense_backward":
        return int(op.arguments["num_weights"]) * shapes[0][-1]
    if name in _SIZED_BY_ELEMENTS and (counted := _counted(op, *_SIZED_BY_ELEMENTS[name])):
        return counted
    if _loose_bound(op) <= room:
        return 0
    return max((tensor.numel() for tensor in _on_meta(op, kernel)), default=0)


def _broadcast(shapes: Any) -> int:
    return math.prod(map(max, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))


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


def _strays(op: Op, name: str) -> bool:
    """The kernels that do not check their indices, or the lengths of their arguments."""
    if "max_pool" in name and name.endswith("_backward"):
        (source,), (indices,) = op.values_of("self"), op.values_of("indices")
        (gradient,), plane = op.values_of("grad_output"), source.shape[-3 if "3d" in name else -2 :]
        return gradient.shape != indices.shape or _is_outside(indices, -1, math.prod(plane))
    if name.startswith("aten._scaled_dot_product"):
        query, key, value = (op.values_of(name)[0].shape for name in ("query", "key", "value"))
        results = (v.shape for name in ("out", "grad_out") for v in op.values_of(name))
        is_paired = len(query) == len(key) == len(value) and key[-2] == value[-2]
        return (
            0 in query + key + value or not is_paired or any(r[:-1] != query[:-1] for r in results)
        )
    if name == "aten._ctc_loss":
        return _is_outside(op.values_of("targets")[0], 0, op.values_of("log_probs")[0].shape[-1])
    if "polynomial" in name or "polygamma" in name or "mvlgamma" in name:  # a loop to the degree
        degree = op.arguments.get("n", op.arguments.get("p"))
        if isinstance(degree, Slot):
            return _is_outside(op.input_values[degree.position], -math.inf, _HIGHEST_DEGREE)
        return bool(degree >= _HIGHEST_DEGREE)
    return "_norm" in name and any(
        value.numel != count
        for argument, count in _lengths(op, name).items()
        for value in op.values_of(argument)
        if value.numel
    )


def _is_outside(value: Value, low: float, high: float) -> bool:
    numbers = value.peek()
    return bool(numbers.numel()) and not low <= numbers.min().item() <= numbers.max().item() < high


def _lengths(op: Op, name: str) -> dict[str, int]:
    """How many elements each argument of a normalisation must have."""
    if not (inputs := op.values_of("input")):
        return {}
    shape, arguments = inputs[0].shape, op.arguments
    lengths = {"grad_out": math.prod(shape)}
    if "batch_norm" in name:
        return lengths | dict.fromkeys(_PER_CHANNEL, shape[1])
    if name == "aten.native_layer_norm_backward":
        rows = math.prod(shape[: len(shape) - len(arguments["normalized_shape"])])
        return lengths | dict.fromkeys(("mean", "rstd"), rows)
    return lengths
