"""Numbers that leave tensors and steer the program, after which the sides may rightly differ."""

import math

from opdiff._findings import SIDES, Finding, Side
from opdiff._judge.pairs import Pair
from opdiff._ops import traits
from opdiff._ops.numbers import as_float64
from opdiff._trace import Op, Trace
from opdiff._trace.arguments import positions

_SAMPLER = "torch/utils/data/sampler.py"


def skipped_steps(trace: Trace) -> dict[int, Op]:
    """For each step in which `GradScaler` found an overflow, the op that found it."""
    checks = (op for op in trace.named(traits.UNSCALING) if not op.raised)
    flags = (
        (op, op.output_values[op.written[position]])
        for op in checks
        for position in positions(op.arguments.get("found_inf"))
        if position in op.written
    )
    return {op.step: op for op, flag in flags if not flag.skipped and as_float64(flag.peek()).any()}


class Steering:
    """`derailed` is the finding to fall back on, if nothing else explains why the runs part."""

    def __init__(self, reference: Trace, candidate: Trace) -> None:
        self._scalar_drift: dict[int, float] = {}  # by step
        self.derailed: Finding | None = None
        self._branch: Pair | None = None
        self._order_is_random = False
        self._last_shared_step = self._branched_step = math.inf
        skipped = dict(zip(SIDES, map(skipped_steps, (reference, candidate)), strict=True))
        self.lone_skip: tuple[Side, Op] | None = None
        if steps := skipped["reference"].keys() ^ skipped["candidate"].keys():
            side = next(side for side in SIDES if min(steps) in skipped[side])
            self.lone_skip = side, skipped[side][min(steps)]
            self.derailed = _skip_finding(*self.lone_skip)
            self.part_after(min(steps))

    def note_read(self, pair: Pair) -> None:
        a, b = pair.reference.returned, pair.candidate.returned
        if a == b or not all(isinstance(number, int | float) for number in (a, b)):
            return
        if all(not math.isfinite(number) or float(number).is_integer() for number in (a, b)):
            self._branch = pair
        elif math.isfinite(a) and math.isfinite(b):
            step, apart = pair.candidate.step, abs(a - b) / max(abs(a), abs(b))
            self._scalar_drift[step] = max(self._scalar_drift.get(step, 0.0), apart)

    def scalar_drift(self, op: Op) -> float:
        """How far apart the numbers are that Python has lately read, and may pass to this op."""
        return max(self._scalar_drift.get(step, 0.0) for step in (op.step - 1, op.step))

    def note_random(self, op: Op) -> None:
        self._order_is_random |= any(frame.file == _SAMPLER for frame in op.stack)

    def part_after(self, step: int) -> None:
        """From that step's optimizer on, the sides update different weights."""
        self._last_shared_step = min(self._last_shared_step, step)

    def has_parted(self, op: Op) -> bool:
        """Whether the sides are known to be doing different things by the time of this op."""
        is_late = (op.step, op.phase == "optimizer") > (self._last_shared_step, False)
        return is_late or self._order_is_random or op.step >= self._branched_step

    def explains(self, finding: Finding) -> bool:
        """Whether the departure follows a branch that the sides took differently."""
        if self._branch is None:
            return False
        read = self._branch.ops[SIDES.index(finding.side)]
        if read.step != finding.step or read.index > finding.index:
            return False
        self.derailed = self.derailed or _branch_finding(self._branch)
        self._branched_step = read.step
        return True


def _branch_finding(read: Pair) -> Finding:
    reference, candidate = (op.returned for op in read.ops)
    message = (
        f"A flipped choice: Python reads {candidate} here on the candidate and {reference} on the "
        "reference, and the runs then do different things. Every op before it rounds correctly."
    )
    details = {"how": "flipped choice"}
    return Finding.at(read.candidate, "candidate", "precision", message, details=details)


def _skip_finding(side: Side, op: Op) -> Finding:
    message = f"GradScaler finds an overflow here, and skips step {op.step} on the {side} only."
    details = {"how": "overflow", "skipped_step": op.step}
    return Finding.at(op, side, "precision", message, details=details)
