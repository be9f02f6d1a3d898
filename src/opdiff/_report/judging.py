"""Chooses the judge for what the traces hold."""

import dataclasses
import functools

from opdiff._devices.targets import parse_target
from opdiff._errors import OpdiffError
from opdiff._findings import Outcome
from opdiff._import import is_imported, judge_imported
from opdiff._judge import Progress, judge_one, judge_pair
from opdiff._judge.elsewhere import check_on
from opdiff._judge.kernels import check_kernel
from opdiff._judge.late_writes import blame_late_writes
from opdiff._judge.metrics import Tolerance
from opdiff._judge.sketched import judge_sketches
from opdiff._trace import Trace


def judge_traces(left: Trace, right: Trace, tolerance: Tolerance, progress: Progress) -> Outcome:
    if is_imported(left) or is_imported(right):
        return judge_imported(left, right, tolerance, progress)
    outcome = _judge_recorded(left, right, tolerance, progress)
    return blame_late_writes(outcome, {"reference": left, "candidate": right})


def _judge_recorded(left: Trace, right: Trace, tolerance: Tolerance, progress: Progress) -> Outcome:
    if "sketch" in (left.level, right.level):
        return judge_sketches(left, right, tolerance, progress)
    outcome = judge_pair(left, right, tolerance, progress)
    if left.golden is not None and outcome.verdict == "match":
        found = judge_sketches(left, right, tolerance, progress).findings
        lost = tuple(finding for finding in found if "lost" in finding.details)
        outcome = dataclasses.replace(outcome, findings=lost)
    return outcome


def judge_alone(trace: Trace, on: str | None, progress: Progress) -> Outcome:
    """Each op against float64, as it was recorded or as the target `on` computes it."""
    replay = functools.partial(check_kernel, "candidate", environment=trace.environment)
    subject = "The kernel"
    if on is not None:
        target = parse_target(on)
        target.check_backend()
        if target.autocast_dtype or target.backend or "sdpa-math" in target.modifiers:
            raise OpdiffError(
                f"{target} would choose other ops, and `check` replays the recorded ones. Use a "
                "cast such as +bf16, or record the model on that target."
            )
        replay = functools.partial(check_on, target, target.device())
        subject = f"On {target}, the kernel"
    if trace.level == "sketch" and not trace.holds_large_tensors:
        raise OpdiffError(
            f"{trace.path} holds sketches, and `check` replays each op from its inputs. Record it "
            "at the level 'full', or compare it with another trace."
        )
    return judge_one(trace, replay, subject, progress)
