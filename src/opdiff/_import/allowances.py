"""How far an op that cannot be replayed may put the sides apart, given the noise that enters it."""

import math
import re
from collections.abc import Sequence

from opdiff._import.gaps import Gap
from opdiff._judge.budget import working_unit
from opdiff._judge.pairs import Pair
from opdiff._ops.numbers import is_precise
from opdiff._trace import Op

_AMPLIFICATION = 16
_CANCELS = re.compile(r"\._*[ir]?(add|sub|sum|mean|nansum|dot|dist|mse_loss|l1_loss|var|std)_*$")
_EXPONENTIAL = re.compile(r"\.(sin|cos|tan|exp|softmax|polar|remainder|fmod)_?$")
_KINKED = re.compile(r"Module\.|relu|max|min|clamp|clip|abs|hard|where|l1_loss|topk|sort")


def joint_gap(op: Op, gaps: Sequence[Gap]) -> float:
    """Gradients count as one vector, since some are zero but for noise, like a key's bias."""
    floats = [gap for gap in gaps if not gap.is_choice]
    worst = max((gap.relative for gap in floats), default=0.0)
    size = math.hypot(*(gap.size for gap in floats))
    if op.phase != "backward" or worst == math.inf or not 0 < size < math.inf:
        return worst
    return math.hypot(*(gap.relative * gap.size for gap in floats)) / size


def allowance(pair: Pair, noise: float) -> float:
    dtypes = {value.dtype for op in pair.ops for value in (*op.input_values, *op.output_values)}
    rounding = max(map(working_unit, dtypes))
    if not all(map(is_precise, dtypes)):
        return _AMPLIFICATION * noise + 4 * rounding
    # Gradients are sums that cancel. In 16 bits this much room would hide every fault.
    return _AMPLIFICATION * (noise + rounding) * (4 if pair.candidate.phase == "backward" else 1)


def sensitivity(op: Op, inputs: Sequence[Gap], outputs: Sequence[Gap]) -> float:
    """How much the op is known to magnify relative noise."""
    floats = [gap for gap in inputs if not gap.is_choice]
    if not (floats and outputs):
        return 1.0
    largest = max(gap.size for gap in floats)
    if _CANCELS.search(op.name):
        spread = math.sqrt(floats[0].values[0].numel / outputs[0].values[0].numel)
        largest /= max(spread, 1) ** 2 if op.name.endswith("mean") else 1
        return max(largest / outputs[0].size, 1.0) if outputs[0].size else 1 / 2**-24
    if _EXPONENTIAL.search(op.name):
        return max(largest / math.sqrt(floats[0].values[0].numel), 1.0)
    return 1.0


def kink_allowance(op: Op, forward_drift: float) -> float:
    """Noise moves a like share of elements across a ReLU's kink, and each loses its gradient."""
    is_kinked = op.phase == "backward" and _KINKED.search(op.name.replace("softmax", ""))
    return 8 * math.sqrt(forward_drift) if is_kinked else 0.0
