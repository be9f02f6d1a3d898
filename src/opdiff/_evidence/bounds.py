"""How far apart an op's outputs may be, given how far apart its inputs are.

Only sizes are needed: the root mean square of each tensor, which its sketch gives.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from opdiff._devices.switches import SWITCHES
from opdiff._evidence.distances import rms_of
from opdiff._evidence.rounding import output_unit
from opdiff._graph.parts import Part
from opdiff._ops import replayable, sensitivity, traits
from opdiff._ops.choices import CHOICES
from opdiff._ops.numbers import is_inexact, is_precise, unit
from opdiff._ops.products import PRODUCTS
from opdiff._trace import Op, Trace, Value
from opdiff._trace.arguments import leaves

ErrorOf = Callable[[Value], float]


class _Input(NamedTuple):
    value: Value
    rms: float
    error: float  # relative


def margin(rounding: float) -> float:
    """How many times its expected error a healthy op may show. `docs/accuracy.md` has the data."""
    return 8.0 if rounding < 1e-4 else 4.0


def kind_of(op: Op) -> str:
    return traits.canonical_name(op).replace("_foreach_", "")


def rounding_of(trace: Trace, part: Part, position: int) -> float:
    """The relative error that a good kernel makes itself."""
    if traits.role(part.op) == "move" or traits.is_exact(part.op):
        return max(unit(value.dtype) for value in (*part.inputs, *part.output_values))
    output, product = part.op.output_values[position], PRODUCTS.get(part.op.name)
    switch = product and SWITCHES.get((output.device.partition(":")[0], product.kind))
    if switch and output.dtype == torch.float32 and (mode := switch.mode_in(trace.environment)):
        return unit(torch.bfloat16 if mode == "bfloat16" else torch.float16)  # as TF32 and HF32 do
    return output_unit(part, position)


def expected_error(
    trace: Trace, part: Part, position: int, error_of: ErrorOf, rounding: float, size: float
) -> float:
    """The relative L2 error that an output may inherit or get by rounding, before the margin.

    `size` is the root mean square that it is relative to.
    """
    op, output = part.op, part.op.output_values[position]
    name = kind_of(op)
    is_chosen_otherwise = any(error_of(v) for v in part.inputs if not is_inexact(v.dtype))
    is_linalg = name.startswith(sensitivity.UNBOUNDED_PREFIXES) and name not in sensitivity.BOUNDED
    if is_chosen_otherwise or is_linalg:
        return math.inf
    inputs = [
        _Input(value, rms_of(trace, value), error_of(value))
        for value in part.inputs
        if is_inexact(value.dtype) and value.numel
    ]
    inherited = math.hypot(*(each.error for each in inputs))
    if inherited == math.inf:
        return math.inf
    if not is_inexact(output.dtype):
        if name in CHOICES and position > 0:  # ties break either way, so its values are compared
            return math.inf
        return _abrupt(inherited + rounding, output) if inherited else 0.0
    smooth = _absolute_error(trace, part, name, inputs, output, size, rounding)
    info = torch.finfo(output.dtype)
    smooth += info.tiny * (1 if is_precise(output.dtype) else info.eps)  # underflow
    relative = smooth / size if size else rounding  # all zeros, or a mask
    is_new_quotient = name == "aten.addcdiv" and not op.written
    if inherited and (
        name in sensitivity.ABRUPT or is_new_quotient or op.arguments.get("rounding_mode")
    ):
        relative = max(relative, _abrupt(inherited, output))
    elif name in sensitivity.SINGULAR and _may_near_a_pole(op, name, inputs):
        relative = max(relative, math.sqrt(inherited))
    return max(relative, rounding)


def _abrupt(error: float, output: Value) -> float:
    """A share of the elements as large as `error` changes wholly, and that may be just one."""
    return math.sqrt(error) + 1 / math.sqrt(output.numel)


def _may_near_a_pole(op: Op, name: str, inputs: list[_Input]) -> bool:
    if not inputs:
        return False
    if name == "aten.div":
        return len(inputs) > 1 and inputs[1].value.numel > 1 and bool(inputs[1].error)
    exponent = op.arguments.get("exponent")
    return not (isinstance(exponent, int | float) and exponent >= 1) and inputs[0].value.numel > 1


def _absolute_error(
    trace: Trace,
    part: Part,
    name: str,
    inputs: list[_Input],
    output: Value,
    size: float,
    rounding: float,
) -> float:
    """As a root mean square."""
    if not inputs:
        return rounding * size
    first, relative = inputs[0], math.hypot(rounding, *(each.error for each in inputs))
    if name in sensitivity.ADDITIVE or name in sensitivity.BLENDING:
        errors = [math.hypot(each.error, rounding) * each.rms for each in inputs]
        if isinstance(alpha := part.op.arguments.get("alpha"), int | float):
            is_second = len(inputs) == 2 and name != "aten.rsub"
            errors[-1] *= abs(alpha) if is_second else max(abs(alpha), 1)
        mixed = relative * size * (name in sensitivity.BLENDING)
        return math.hypot(rounding * size, mixed, *errors)
    if name in sensitivity.NORMALISED_STEPS and output.storage == first.value.storage:
        return math.hypot(first.error, rounding) * first.rms + _step_error(part, name, inputs)
    # A softmax subtracts its largest input, which rounds, in float32 at worst.
    inside = 0.0 if traits.is_pointwise(part.op) else min(rounding, unit(torch.float32))
    shift = math.hypot(first.error, inside) * first.rms
    if name in sensitivity.EXPONENTIAL:
        return (relative + shift) * size
    if name in sensitivity.SHIFTING:
        return relative * size + shift
    gain = 1.0
    if len(scored := [*part.op.values_of("query"), *part.op.values_of("key")]) == 2:
        query, key = scored  # attention exponentiates its scores
        width = query.shape[-1] if query.shape else 1
        given = part.op.arguments.get("scale")
        scale = given if given and isinstance(given, int | float) else max(width, 1) ** -0.5
        gain += abs(scale) * math.sqrt(width) * rms_of(trace, query) * rms_of(trace, key)
    relative += _lined_up_error(trace, part.op, inputs, output)
    return relative * gain * max(size, _size_of_terms(trace, part, name, inputs, output))


def _lined_up_error(trace: Trace, op: Op, inputs: list[_Input], output: Value) -> float:
    """An optimizer moves a weight along its gradient, so the weight's error may not average out.

    At worst it grows with the number of terms, not with its root. The margin brings it to that.
    """
    product = PRODUCTS.get(op.name)
    if product is None or output is not op.output_values[0]:
        return 0.0
    found = 0.0
    for value, _, error in inputs:
        if (excess := error - unit(value.dtype)) <= 0 or len(value.shape) < 2:
            continue
        weight = traits.origin(trace, value)
        if weight.label or (
            weight.writer is not None and trace[weight.writer].phase == "optimizer"
        ):
            terms = traits.terms_summed(op, output)
            if product.kind == "conv":
                terms = value.numel // min(value.shape[:2])
            found += excess * math.sqrt(terms) / 4
    return found


def _step_error(part: Part, name: str, inputs: list[_Input]) -> float:
    given = leaves([part.arguments.get(each) for each in sensitivity.NORMALISED_STEPS[name]])
    factor = max((abs(each) for each in given if isinstance(each, int | float)), default=1.0)
    ratio = inputs[1].rms / inputs[2].rms if len(inputs) == 3 and inputs[2].rms else 1.0
    error = math.hypot(*(each.error for each in inputs[1:]))
    return factor * max(ratio, 1.0) * _abrupt(error, inputs[0].value) if error else 0.0


def _size_of_terms(
    trace: Trace, part: Part, name: str, inputs: list[_Input], output: Value
) -> float:
    """What the output's size would be if nothing in the op cancelled more than by chance."""
    first, last = inputs[0], inputs[-1]
    reduced = math.sqrt(max(first.value.numel / output.numel, 1))
    if name in sensitivity.SCALING:
        return first.rms * last.rms if name == "aten.mul" and len(inputs) == 2 else 0.0
    if name in sensitivity.WEIGHTED:
        return first.rms * last.rms
    if name in sensitivity.AVERAGING:
        return first.rms / reduced
    if len(inputs) > 1 and (name in replayable.MATMULS or name in sensitivity.CONVOLUTIONS):
        takes_bias_last = name == "aten.linear" or name in sensitivity.CONVOLUTIONS
        left, right = inputs[:2] if takes_bias_last else inputs[-2:]
        terms = traits.terms_summed(part.op, output)
        if name in sensitivity.CONVOLUTIONS:
            terms = math.prod(right.value.shape[1:])
        return left.rms * right.rms * math.sqrt(terms)
    if name in sensitivity.NORMALISING and output is part.op.output_values[0]:
        return _normalised_size(trace, part.op, first)
    if name.removesuffix("_backward") in sensitivity.NORMALISING and reduced == 1:
        return _normalised_size(trace, part.op, first)
    if name.endswith("convolution_backward") and len(inputs) > 2:
        other = inputs[2] if output.shape == inputs[1].value.shape else inputs[1]
        if min(len(output.shape), len(first.value.shape)) > 1:
            kernel = math.prod(inputs[2].value.shape[2:])
            terms = first.value.numel // max(first.value.shape[1], 1)
            terms = first.value.shape[1] * kernel if other is inputs[2] else terms
            return first.rms * other.rms * math.sqrt(terms)
    return first.rms * reduced


def _normalised_size(trace: Trace, op: Op, first: _Input) -> float:
    spreads = op.values_of("rstd") + op.values_of("save_invstd") or op.output_values[2:3]
    gain = math.prod(rms_of(trace, value) for value in op.values_of("weight"))
    return first.rms * gain * max((rms_of(trace, value) for value in spreads), default=0.0)
