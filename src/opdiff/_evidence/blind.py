"""How far apart the outputs of an op may be, where nothing is known of it but its name."""

import math
import re
from collections.abc import Sequence

from opdiff._evidence.distances import rms_of
from opdiff._evidence.rounding import working_unit
from opdiff._ops import traits
from opdiff._ops.numbers import is_inexact, is_precise
from opdiff._thresholds import AMPLIFICATION
from opdiff._trace import Op, Trace, Value

_CANCELS = re.compile(r"\._*[ir]?(add|sub|sum|mean|nansum|dot|dist|mse_loss|l1_loss|var|std)_*$")
_EXPONENTIAL = re.compile(r"\.(sin|cos|tan|exp|softmax|polar|remainder|fmod)_?$")
_KINKED = re.compile(r"Module\.|relu|max|min|clamp|clip|abs|hard|where|l1_loss|topk|sort")


def blind_bound(ops: Sequence[Op], noise: float, has_gaps: bool) -> float:
    """From the `noise` that enters them. In a dump, one record may stand for many kernels."""
    dtypes = {value.dtype for op in ops for value in (*op.input_values, *op.output_values)}
    rounding = max(map(working_unit, dtypes), default=0.0)
    if not (has_gaps and all(map(is_precise, dtypes))):
        return AMPLIFICATION * noise + 4 * rounding
    # Gradients are sums that cancel. In 16 bits this much room would hide every fault.
    return AMPLIFICATION * (noise + rounding) * (4 if ops[-1].phase == "backward" else 1)


def magnification(trace: Trace, op: Op, output: Value) -> float:
    """How much the op is known to magnify relative noise."""
    floats = [v for v in traits.read_inputs(op).values() if is_inexact(v.dtype) and v.numel]
    if not floats:
        return 1.0
    largest = max(rms_of(trace, value) * math.sqrt(value.numel) for value in floats)
    if _CANCELS.search(op.name):
        largest /= max(floats[0].numel / output.numel, 1) if op.name.endswith("mean") else 1
        length = rms_of(trace, output) * math.sqrt(output.numel)
        return max(largest / length, 1.0) if length else 2**24
    return max(largest / math.sqrt(floats[0].numel), 1.0) if _EXPONENTIAL.search(op.name) else 1.0


def kink_allowance(op: Op, forward_drift: float) -> float:
    """Noise moves a like share of elements across a ReLU's kink, and each loses its gradient."""
    is_kinked = op.phase == "backward" and _KINKED.search(op.name.replace("softmax", ""))
    return 8 * math.sqrt(forward_drift) if is_kinked else 0.0
