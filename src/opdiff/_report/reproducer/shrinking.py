"""Halves an op's inputs for as long as the same failure remains."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opdiff._check.elsewhere import check_on
from opdiff._check.kernels import Check, check_kernel
from opdiff._check.rating import judge_op
from opdiff._check.replay import CannotReplay, is_formula, replay
from opdiff._check.scoring import Judgement
from opdiff._devices.targets import Target
from opdiff._errors import OpdiffError
from opdiff._findings import Progress
from opdiff._graph.parts import parts_of
from opdiff._report.reproducer.axes import Axis, all_axes, cut, separable_axes
from opdiff._report.reproducer.values import device_of, only_member, with_packed_inputs
from opdiff._trace import Op

# A dimension of one has no stride to speak of, so the layout would be lost.
_SMALLEST = 2


@dataclass(frozen=True, slots=True)
class Shrinker:
    """No attempt starts after `seconds`."""

    seconds: float
    progress: Progress

    def shrink(
        self, op: Op, axes_of: Callable[[Op], list[Axis]], attempt: Callable[[Op], Op | None]
    ) -> Op:
        """`attempt` returns the op with its outputs where it still fails, and otherwise None."""
        began = time.monotonic()
        while True:
            for half in _halves([axis for axis in axes_of(op) if axis.fits(op)]):
                if (spent := time.monotonic() - began) >= self.seconds:
                    return op
                self.progress("Shrinking", int(spent), math.ceil(self.seconds))
                if (failing := attempt(cut(op, *half))) is not None:
                    op = failing
                    break
            else:
                return op


def _halves(axes: list[Axis]) -> Iterator[tuple[Axis, int, int]]:
    for axis in sorted(axes, key=lambda axis: -axis.size):
        if axis.size > _SMALLEST and axis.inputs:
            length = (axis.size + 1) // 2
            yield axis, 0, length
            yield axis, axis.size - length, length


def reduction(before: Op, after: Op) -> str | None:
    """How much smaller the inputs have become, in words."""
    old, new = (sum(value.numel for value in op.input_values) for op in (before, after))
    return None if old == new else f"from {old:,} elements to {new:,}"


def smallest_failure(
    op: Op, environment: Mapping[str, Any], shrinker: Shrinker
) -> tuple[Op, str | None]:
    """Shrink a wrong kernel by running it again, or else by cutting its recorded outputs.

    Also returns why it could not be made to fail in this process, or None if it could.
    """
    op = with_packed_inputs(op)
    first = judge_op(op)
    judge: Callable[[Op], Check] = _as_recorded
    not_live: str | None = "its device is absent"
    if rerun := _runner(device_of(op), environment):
        check = rerun(op)
        not_live = "it does not fail" if check.judgement else "it does not run"
        if check.judgement and _is_like(check.judgement, first):
            op, first, judge, not_live = check.op, check.judgement, rerun, None
    if shrinker.seconds and first.part and first.part.member is not None:
        alone, moved = only_member(first.part)
        check, like = judge(alone), dataclasses.replace(first, position=moved[first.position])
        if not _is_like(check.judgement, like):
            return op, not_live
        op, first = check.op, like

    def attempt(smaller: Op) -> Op | None:
        check = judge(smaller)
        # A failure that only just shows would vanish on another machine.
        is_plain = check.score >= min(0.9 * first.score, max(2.0, math.sqrt(first.score)))
        return check.op if is_plain and _is_like(check.judgement, first) else None

    return shrinker.shrink(op, separable_axes if not_live else all_axes, attempt), not_live


def _is_like(judgement: Judgement | None, first: Judgement) -> bool:
    """Wrong in the same output, and in the same way: by some amount, or beyond any."""
    if judgement is None or not judgement.is_wrong or judgement.position != first.position:
        return False
    return math.isinf(judgement.score) == math.isinf(first.score)


def _as_recorded(op: Op) -> Check:
    return check_kernel("candidate", op)


def _runner(device_name: str, environment: Mapping[str, Any]) -> Callable[[Op], Check] | None:
    """Runs an op as it ran in the recording, and judges that. None if the device is absent."""
    switched_on = {
        "no-mkldnn": environment.get("torch.backends.mkldnn.enabled") is False,
        "tf32": environment.get("torch.backends.cuda.matmul.fp32_precision") == "tf32",
    }
    target = Target(device_name, tuple(name for name, is_on in switched_on.items() if is_on))
    try:
        device = target.device()
    except (OpdiffError, AttributeError, ValueError, RuntimeError):  # a trace may hold any name
        return None

    def rerun(op: Op) -> Check:
        # The CPU refuses sizes and indices that would crash a fused kernel or halt a device.
        if device.type != "cpu" or is_formula(op):
            try:
                for part in parts_of(op):
                    replay(part)
            except CannotReplay as reason:
                return Check("candidate", op, None, str(reason))
        check = check_on(target, device, op)
        with_strides = dataclasses.replace(op, output_values=check.op.output_values)
        return dataclasses.replace(check, op=with_strides)

    return rerun
