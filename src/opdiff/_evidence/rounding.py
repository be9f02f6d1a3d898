"""How much one good kernel may round."""

import math

import torch

from opdiff._graph.parts import Part
from opdiff._ops import traits
from opdiff._ops.memo import per_op
from opdiff._ops.numbers import is_precise, unit
from opdiff._trace import Op

_WIDE_SLACK = 16  # float32 and float64 kernels accumulate in their own type


def working_unit(dtype: torch.dtype) -> float:
    """The relative error that one good kernel may make in this dtype."""
    return unit(dtype) * (_WIDE_SLACK if is_precise(dtype) else 1)


@per_op(64)
def coarsest_dtype(part: Part) -> torch.dtype:
    # A scalar tensor is cast to the dtype of the others, so its own does not matter.
    values = [value for value in part.inputs if value.shape] + part.output_values
    return max((value.dtype for value in values), key=unit)


@per_op(64)
def output_unit(part: Part, position: int) -> float:
    if part.whole:
        return output_unit(part.whole, position)
    dtype = coarsest_dtype(part)
    accumulator = min(unit(dtype), unit(torch.float32))
    terms = traits.terms_summed(part.op, part.op.output_values[position])
    return max(working_unit(dtype), accumulator * math.sqrt(terms) / 2)


def coarsest_unit(*ops: Op) -> float:
    values = (value for op in ops for value in (*op.input_values, *op.output_values))
    return max((unit(value.dtype) for value in values), default=0.0)
