"""Questions about a recorded op, answered from the tables."""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any, Literal

import torch

from opdiff._ops import replayable, tables
from opdiff._ops.memo import per_op
from opdiff._ops.numbers import is_inexact
from opdiff._ops.references import FORMULAS
from opdiff._ops.registry import REGISTERED, Registration
from opdiff._trace import Op, Trace, Value
from opdiff._trace.arguments import Slot, leaves, positions
from opdiff._trace.model import GRAPH_BUFFER, GRAPH_CALL, GRAPH_OUTPUTS
from opdiff._trace.schema import LAUNCH

Role = Literal["view", "allocation", "move", "read", "compute"]
ROLES: tuple[Role, ...] = ("view", "allocation", "move", "read", "compute")
UNSCALING = "aten._amp_foreach_non_finite_check_and_unscale_"
_UNREGISTERED = Registration()
_SMALL = 1 << 22
_MATMUL_BY_RANKS: dict[tuple[int, ...], str] = {
    (1, 1): "aten.dot",
    (2, 1): "aten.mv",
    (2, 2): "aten.mm",
    (3, 3): "aten.bmm",
}


@functools.cache
def functional_name(name: str) -> str:
    """`aten.add` for `aten.add_`."""
    return name if name.endswith("__") else name.removesuffix("_")


def canonical_name(op: Op) -> str:
    """The same for ops that compute the same thing."""
    name = functional_name(registration(op).equivalent_to or op.name)
    if name == "aten.matmul" and not op.written:
        return _MATMUL_BY_RANKS.get(tuple(len(v.shape) for v in op.input_values), name)
    if name.startswith("npu.") and op.arguments.get("input_layout", "BNSD") != "BNSD":
        return name.removesuffix("_v3")  # its elements lie in another order than torch's
    return tables.EQUIVALENTS.get(name, name)


def registration(op: Op) -> Registration:
    return REGISTERED.get(op.name, _UNREGISTERED)


@per_op()
def role(op: Op) -> Role:
    """A "read" hands a number to Python, as `item()` does, or does nothing with tensors at all."""
    name = functional_name(op.name)
    if name in (GRAPH_CALL, GRAPH_BUFFER):  # they only look at what other records account for
        return "view"
    if name == GRAPH_OUTPUTS:
        return "move"
    if name in tables.ALLOCATIONS:
        return "allocation"
    if not op.output_values:
        return "read"
    if all(value.writer != op.index for value in op.output_values):
        return "view"
    return "move" if name in tables.MOVES and not _truncates(op) else "compute"


def _truncates(op: Op) -> bool:
    """A cast to a smaller set of whole numbers changes values by more than rounding."""
    target = op.output_values[0].dtype
    source = next((value.dtype for value in read_inputs(op).values()), target)
    if source in (target, torch.bool) or is_inexact(target):
        return False
    return is_inexact(source) or target == torch.bool or target.itemsize < min(source.itemsize, 4)


@functools.lru_cache(4096)
def unread_arguments(name: str) -> Collection[str]:
    functional = functional_name(name)
    if functional != name and functional in tables.UNREAD_IN_PLACE:
        return ("self",)
    return tables.UNREAD.get(functional, ())


@per_op()
def read_inputs(op: Op) -> dict[tuple[str, int], Value]:
    """The inputs whose elements matter, by argument name and place within that argument."""
    unread = unread_arguments(op.name)
    if op.arguments.get("beta") == 0 and functional_name(op.name) in replayable.MATMULS:
        unread = ("self",)  # torch promises that not even a NaN in it is passed on
    overwrites = "out" in op.overload or not op.name.startswith("aten.")
    return {
        (name, place): op.input_values[position]
        for name, argument in op.arguments.items()
        if name not in unread
        for place, position in enumerate(positions(argument))
        if not (op.name.startswith(LAUNCH) and op.input_values[position].state == "uninitialised")
        and not (
            position in op.written
            and (name == "out" or (overwrites and op.input_values[position].state != "initialised"))
        )
    }


def origin(trace: Trace, value: Value) -> Value:
    """The value before any casts and copies."""
    while value.writer is not None and role(writer := trace[value.writer]) == "move":
        sources = list(read_inputs(writer).values())
        if len(sources) != 1:
            break
        value = sources[0]
    return value


def sources_of(op: Op, output: Value) -> list[Value]:
    """What a view or move made `output` from. A compiled graph's comes from its eager twin's."""
    if op.name != GRAPH_OUTPUTS:
        return list(read_inputs(op).values())
    pairs = zip(op.input_values, op.output_values, strict=False)
    return [twin for twin, value in pairs if value.serial == output.serial][:1]


@per_op()
def result_outputs(op: Op) -> list[int]:
    """The positions of the outputs that the op wrote and that have one right answer."""
    returned = list(leaves(op.returned))
    scratch = set(tables.SCRATCH.get(functional_name(op.name), ()))
    if (optional := tables.ON_REQUEST.get(op.name)) and not op.arguments.get(optional[0]):
        scratch |= set(optional[1])
    for wanted in map(op.arguments.get, tables.OUTPUT_MASKS):
        if isinstance(wanted, list):
            scratch |= {place for place, is_wanted in enumerate(wanted) if is_wanted is False}
    if op.arguments.get("training") is False and canonical_name(op) == "aten.native_batch_norm":
        scratch |= {1, 2}
    ignored = {returned[place] for place in scratch if place < len(returned)}
    return [
        position
        for position, value in enumerate(op.output_values)
        if value.writer == op.index and Slot(position) not in ignored
    ]


@per_op()
def output_places(op: Op) -> dict[Any, int]:
    """`result_outputs`, keyed so that equivalent ops agree: by return slot or written argument."""
    places: dict[int, Any] = {
        op.written[position]: (name, place)
        for name, argument in op.arguments.items()
        for place, position in enumerate(positions(argument))
        if position in op.written
    }
    places |= {s.position: at for at, s in enumerate(leaves(op.returned)) if isinstance(s, Slot)}
    return {places[position]: position for position in result_outputs(op) if position in places}


def output_position(op: Op, value: Value) -> int:
    """Of an output, or of the one that the value is a part of."""
    places = [at for at, output in enumerate(op.output_values) if output.version == value.version]
    return next((at for at in places if op.output_values[at] is value), places[0])


def scalar_arguments(op: Op) -> dict[str, Any]:
    """The arguments, other than tensors, that decide what the op computes."""
    return {
        name: argument
        for name, argument in op.arguments.items()
        if name not in tables.INCIDENTAL_ARGUMENTS and not positions(argument)
    }


def with_common_names(op: Op) -> Op:
    """With its scalar arguments as an equivalent op of torch's would take them."""
    arguments = {tables.SYNONYMS.get(name, name): item for name, item in op.arguments.items()}
    if isinstance(arguments.get("keep_prob"), float):
        arguments["dropout_p"] = round(1 - arguments.pop("keep_prob"), 14)
    sizes = [query.shape[-1] for query in op.values_of("query") if query.numel and query.shape]
    if sizes and arguments.get("scale", 1) is None:
        arguments["scale"] = sizes[0] ** -0.5
    return dataclasses.replace(op, arguments=arguments)


def is_narrowed(op: Op) -> bool:
    """Whether it was asked for float64 and gave float32, as a cast on Ascend does."""
    is_asked = op.arguments.get("dtype") == torch.float64
    return is_asked and any(value.dtype == torch.float32 for value in op.output_values[:1])


def is_foreign(op: Op) -> bool:
    """A custom op, or code outside the dispatcher. It may read and write any part of a tensor."""
    return op.kind == "opaque" or (op.kind == "op" and not op.name.startswith(("aten.", "prims.")))


def is_exact(op: Op) -> bool:
    return functional_name(op.name) in replayable.EXACT


def is_the_same_in_float64(op: Op) -> bool:
    """Whether an exact op can be replayed by another kernel than the one that may be at fault."""
    values = (*op.input_values, *op.output_values)
    floats = {value.dtype for value in values if is_inexact(value.dtype)}
    scalars = [op.arguments.get(name) for name in replayable.ROUNDED_SCALARS]
    rounds = any(isinstance(leaf, int | float | complex) for leaf in leaves(scalars))
    is_bound = functional_name(op.name) in replayable.DTYPE_BOUND or role(op) == "move"
    is_small = all(value.numel <= _SMALL for value in values)  # widening a whole table is slow
    return len(floats) == 1 and is_small and not (rounds or is_bound)


def is_heavy(op: Op) -> bool:
    """Whether it does much arithmetic for each element: a matmul, a convolution or attention."""
    name = functional_name(op.name)
    return name in replayable.MATMULS or "conv" in name or "attention" in name


def is_pointwise(op: Op) -> bool:
    return _is_pointwise(op.name, op.overload)


@functools.lru_cache(4096)
def _is_pointwise(name: str, overload: str) -> bool:
    kernel = allowed_kernel(name, overload)
    return kernel is not None and replayable.is_tagged(kernel, "pointwise")


def is_grad_scalers(op: Op) -> bool:
    """Whether `GradScaler` ran this op, or the forward op that this is the backward of."""
    return bool(op.site) and op.site[-1].file == "torch/amp/grad_scaler.py"


def is_loss_scaling(op: Op) -> bool:
    return op.name == "aten.mul" and is_grad_scalers(op) and op.site[-1].function == "scale"


def is_unscaling(op: Op) -> bool:
    return op.name == UNSCALING


def terms_summed(op: Op, output: Value) -> int:
    """About how many terms the op may add up for one element of `output`."""
    name = functional_name(op.name)
    if is_pointwise(op) or name in replayable.ELEMENTWISE or not op.input_values:
        return 1
    if name in replayable.MATMULS:
        left = op.input_values[0 if name == "aten.linear" else -2 :][0]
        return left.shape[-1] if left.shape else 1
    if name == "aten.matmul_backward":
        grad, left = op.input_values[0], op.input_values[:2][-1]
        return max(grad.numel * math.prod(left.shape[-1:]) // max(output.numel, 1), 1)
    # Ascend's causal mask is 2048 by 2048, however short the sequence.
    operands = [v for v in op.input_values if v not in op.values_of("atten_mask")]
    largest = max(operands or op.input_values, key=lambda value: value.numel)
    terms = max(largest.numel // max(output.numel, 1), *largest.shape, 1)
    if name == "aten.convolution_backward":
        return max(terms, math.prod(largest.shape[:1] + largest.shape[2:]))
    return terms


def find_kernel(name: str, overload: str) -> Any:
    """This torch's op of that name, or None. The caller decides whether it is safe to run."""
    namespace, _, short_name = name.partition(".")
    kernel = getattr(getattr(getattr(torch.ops, namespace), short_name, None), overload, None)
    return kernel if isinstance(kernel, torch._ops.OpOverload) else None


@functools.lru_cache(4096)
def allowed_kernel(name: str, overload: str) -> Any:
    """This torch's op of that name, if it has one and replay may run it."""
    is_named_well = (name.partition(".")[2] + overload).isidentifier()
    if not (name.startswith(("aten.", "prims.")) and is_named_well):
        return None
    if (kernel := find_kernel(name, overload)) is None:
        return None
    functional = functional_name(name)
    listed = functional in replayable.EXACT or functional in replayable.ARITHMETIC
    tagged = any(replayable.is_tagged(kernel, tag) for tag in ("pointwise", "reduction"))
    return kernel if listed or tagged or name.startswith(replayable.FOREACH_PREFIX) else None


def kernel_with_reference(op: Op) -> Any:
    """The op itself, where replay may run it or a formula vouches for its being pure."""
    if op.name in FORMULAS or registration(op).reference is not None:
        return find_kernel(op.name, op.overload)
    return allowed_kernel(op.name, op.overload)


def has_reference(name: str, overload: str) -> bool:
    is_formula = name in FORMULAS or REGISTERED.get(name, _UNREGISTERED).reference is not None
    return is_formula or allowed_kernel(name, overload) is not None
