"""How far apart two values are, and how surely: by their elements, sketches or statistics."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opdiff._evidence import statistics
from opdiff._evidence.chunking import chunks
from opdiff._evidence.metrics import Tolerance, differences, measure, norm, outside, same_bytes
from opdiff._findings.wording import number
from opdiff._ops.numbers import as_float64, is_inexact, unit
from opdiff._trace import Trace, Value
from opdiff._trace.sketches import XXH3, Sketch, estimated_length

# An estimate is within this factor of the truth. `tools/sketches.py` measures how often.
SPREAD = 2.0
_ARITHMETIC = 8  # roundings that computing a projection may add, on any machine


class Distance(NamedTuple):
    """In L2, relative to the larger side. It is infinite where NaNs, infinities or masks differ.

    `floor` is the distance that two sketches of one tensor may show, and zero for an exact figure.
    Where only statistics are known, `statistic` tells of the one that moved most.
    """

    relative: float
    rms: float = 0.0
    floor: float = 0.0
    is_identical: bool = False
    statistic: str = ""

    @property
    def is_exact(self) -> bool:
        return not (self.floor or self.statistic)

    @property
    def bounds(self) -> tuple[float, float]:
        if not self.floor or self.relative == math.inf:
            return self.relative, self.relative
        return max(self.relative - self.floor, 0) / SPREAD, (self.relative + self.floor) * SPREAD

    def to_dict(self) -> dict[str, float]:
        return dict(zip(("relative_l2", "low", "high"), (self.relative, *self.bounds), strict=True))

    def __str__(self) -> str:
        if self.statistic:
            return f"{number(self.relative)} apart by their statistics ({self.statistic})"
        if not self.floor:
            return f"{number(self.relative)} apart in relative L2"
        low, high = (number(bound) for bound in self.bounds)
        return f"an estimated {number(self.relative)} apart in relative L2 ({low} to {high})"


IDENTICAL = Distance(0.0, is_identical=True)


def is_measurable(value: Value) -> bool:
    return not (value.skipped and value.numel) or bool(value.stored_sketch or value.statistics)


def distance(left: Value, right: Value, factors: Sequence[float] = (1.0,)) -> Distance | None:
    """None if it cannot be told. The right side is tried divided by each of the `factors`."""
    if left.numel != right.numel or not (is_measurable(left) and is_measurable(right)):
        return None
    if not left.numel or _have_one_hash(left, right):
        return IDENTICAL
    if not (left.skipped or right.skipped):
        return min(_exact(left, right, factor) for factor in factors)
    if left.statistics or right.statistics:
        move = statistics.largest_move(left, right)
        return move and Distance(move[0], _rms(left), statistic=move[1])
    a, b = left.sketch(), right.sketch()
    assert a is not None and b is not None
    same_kind = left.dtype == right.dtype or not (is_inexact(left.dtype) or is_inexact(right.dtype))
    if same_kind and (a.digest, a.hashed_by) == (b.digest, b.hashed_by):
        return IDENTICAL
    floor = _ARITHMETIC * max(float(np.finfo(s.projection.dtype).eps) / 2 for s in (a, b))
    if max(unit(left.dtype), unit(right.dtype)) > 1e-10:  # whatever type the numbers are stored in
        floor = _ARITHMETIC * 2.0**-24
    return min(_estimate(a, b, factor, left.numel, floor) for factor in factors)


def _have_one_hash(left: Value, right: Value) -> bool:
    """Without reading a stored tensor, whose buffer's hash may be that of its elements."""
    if not (left.skipped or right.skipped):
        return same_bytes(left, right)
    stored, sketch = (right, left.stored_sketch) if left.skipped else (left, right.stored_sketch)
    if sketch is None or sketch.hashed_by != XXH3 or stored.content_hash is None:
        return False
    is_whole = stored.numel * stored.dtype.itemsize == stored.storage_bytes
    is_plain = stored.layout.is_row_major and not (stored.layout.conj or stored.layout.neg)
    is_alike = is_whole and is_plain and left.dtype == right.dtype
    return is_alike and stored.content_hash[1] == sketch.digest


def _exact(left: Value, right: Value, factor: float) -> Distance:
    lengths = np.zeros(3)
    is_equal = factor == 1
    for a, b in chunks(left.peek(), right.peek()):
        parts = differences(a, b if factor == 1 else as_float64(b) / factor)
        lengths = np.hypot(lengths, [norm(part) for part in parts])
        is_equal = is_equal and not outside(a, b, 0, 0).any()
    *sizes, apart = lengths.tolist()
    if is_equal and not apart:
        return IDENTICAL
    relative = apart if apart in (0, math.inf) else apart / max(*sizes, 1e-300)
    return Distance(relative, max(sizes) / math.sqrt(left.numel) if apart < math.inf else 0.0)


def _estimate(a: Sketch, b: Sketch, factor: float, count: int, floor: float) -> Distance:
    left, right = a.projection.astype(float), b.projection.astype(float) / factor
    size = max(estimated_length(left), estimated_length(right))
    relative = estimated_length(left - right) / size if size else 0.0
    if a.specials.pattern != b.specials.pattern:
        relative = math.inf
    return Distance(relative, size / math.sqrt(count), floor)


def sketched_source(trace: Trace, value: Value) -> Value:
    """The value, or if it is a view that has no sketch, what it is a view of."""
    while not is_measurable(value) and value.producer not in (None, value.writer):
        sources = trace[value.producer or 0].input_values
        source = next((s for s in sources if s.version == value.version), None)
        if source is None or source.serial >= value.serial:
            break
        value = source
    return value


def rms_of(trace: Trace, value: Value) -> float:
    """An estimate of the root mean square of the finite elements, or 0 if it is unknown."""
    return _rms(sketched_source(trace, value))


def _rms(value: Value) -> float:
    if not value.numel:
        return 0.0
    if value.statistics:
        return statistics.length_of(value) / math.sqrt(value.numel)
    sketch = value.sketch()
    return sketch.norm / math.sqrt(value.numel) if sketch else 0.0


def is_close(values: tuple[Value, Value], apart: Distance, tolerance: Tolerance) -> bool:
    """As `torch.isclose` has it for every element. Sketches show only the typical one."""
    reference, candidate = values
    rtol, atol = tolerance.resolved(reference.dtype, candidate.dtype)
    if apart.is_identical:
        return True
    if apart.statistic:
        left, right = statistics.side_by_side(*values)
        return not outside(left, right, rtol, atol).any()
    if apart.is_exact:
        right = candidate.peek().reshape(reference.shape)
        return not measure(reference.peek(), right, tolerance).share_off
    a, b = (value.sketch() for value in values)
    hashes_decide = a and b and a.hashed_by == b.hashed_by and reference.dtype == candidate.dtype
    if (hashes_decide and not (rtol or atol)) or (a and b and a.specials != b.specials):
        return False
    return (apart.relative - apart.floor) * (apart.rms or 1) <= atol + rtol * apart.rms


def described(reference: Value, candidate: Value, apart: Distance) -> str:
    """The end of a sentence that begins "The outputs"."""
    if apart.relative < math.inf:
        return f"are {apart}"
    a, b = (value.sketch() for value in (reference, candidate))
    if a is None or b is None:
        return f"differ in whether they hold a NaN or an infinity ({apart.statistic})"
    counts = zip(("NaNs", "infinities", "masked elements"), b.specials, a.specials, strict=False)
    listed = [
        f"{kind} ({mine:,} against {theirs:,})" for kind, mine, theirs in counts if mine or theirs
    ]
    return f"differ in where they hold {' and '.join(listed) or 'NaNs or infinities'}"


def estimate_details(apart: Distance) -> dict[str, Any]:
    """What a finding says of a distance that is not exact."""
    if apart.statistic:
        return {"dumped": "statistics"}
    return {} if apart.is_exact else {"estimate": apart.to_dict()}
