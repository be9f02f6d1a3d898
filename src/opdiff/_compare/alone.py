"""Judges one trace with no other: only the claim that its kernels are right."""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable

import numpy as np

from opdiff._blame.compiled.judge import CompiledJudge
from opdiff._blame.generation import with_calls
from opdiff._blame.kernels import kernel_finding
from opdiff._blame.ledger import Ledger
from opdiff._check.accelerating import replaying_on
from opdiff._check.elsewhere import check_on
from opdiff._check.kernels import Check, Checks, check_kernel
from opdiff._check.replay import plain_torch
from opdiff._compare import claims
from opdiff._compare.admitting import admit, admit_filters
from opdiff._compare.examining import Examination
from opdiff._compare.summary import outcome_of
from opdiff._compare.workers import Local, Means
from opdiff._devices.targets import parse_target
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Outcome, Progress, Side
from opdiff._findings.alignment import COMPARED, Alignment
from opdiff._graph.graph import UNINITIALISED, Graph
from opdiff._graph.results import NO_NUMBERS
from opdiff._trace import Op, Trace
from opdiff._trace.schema import ALIAS, FOLLOWED, KINDS, NONE, ONLY_STATISTICS

# Nothing can be claimed of these, whatever opdiff knew of the op.
_BEYOND_CHECKING = (
    "random",
    "dropout inside the kernel",
    "raised",
    "collective",
    UNINITIALISED,
    ONLY_STATISTICS,
)


def check_trace(
    trace: Trace, on: str | None, progress: Progress, means: Means, *, is_alone: bool = True
) -> Outcome:
    """Each op against float64, as it was recorded or as the target `on` computes it.

    Where the trace `is_alone`, nothing else answers for an op that has no reference.
    """
    check, subject = _checker(trace, on)
    ledger = Ledger()
    admit(trace, "trace", ledger)
    admit_filters(ledger, trace)
    with plain_torch():
        graph = Graph("candidate", trace)
        indices = np.flatnonzero(~graph.have_role("view", "read"))
        alignment = Alignment.of(np.full(len(indices), NONE), indices)
        is_eager = trace.columns.ops["kind"][indices] != KINDS.index("compiled")
        rows = np.flatnonzero(is_eager & ~graph.have_role("allocation")[indices])
        every, elsewhere = np.ones(len(rows), bool), check if on else None
        sides: dict[Side, Graph] = {"candidate": graph}
        examination = Examination(
            sides, {"candidate": indices[rows]}, every, Tolerance(), elsewhere
        )
        with replaying_on(means.device):
            # A forked process cannot use a device.
            deque(examination.run(Local(1) if on else means.executor, progress), 0)
        checks = examination.checks["candidate"]
        alignment.rate(rows, checks.errors[indices[rows]], checks.budgets[indices[rows]])
        unchecked: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for row, index in zip(rows.tolist(), indices[rows].tolist(), strict=True):
            alignment.settle(row, reason := checks.obstacle(index) or COMPARED)
            if checks.is_wrong(index):
                if (again := check(op := trace[index])).judgement and again.judgement.is_wrong:
                    ledger.findings.append(kernel_finding(again, subject))
                else:
                    ledger.doubts.append(f"{op.name} at {op.source} was wrong once, but not twice")
            elif is_alone and reason != COMPARED and _needs_a_check(trace[index], reason, checks):
                unchecked[reason][trace[index].name] += 1
        for row in np.flatnonzero(graph.have_role("allocation")[indices]).tolist():
            alignment.settle(
                row, UNINITIALISED * any(v.numel for v in trace[indices[row]].output_values)
            )
        compiled = CompiledJudge(graph, ledger, Tolerance())
        for index in indices[~is_eager].tolist():
            ledger.findings += compiled.judge(trace[index])
        compiled.finish()
    claims.right_kernels({"candidate": checks}, ledger)
    ledger.doubts += (
        f"Not checked ({why}): {', '.join(list(names)[:5])}" for why, names in unchecked.items()
    )
    if not (alignment.are(COMPARED) & graph.have_role("compute")[indices]).any():
        ledger.doubts.append("No computing op could be compared.")
    trace.verify()
    return with_calls(
        outcome_of(alignment, ledger, {"candidate": len(trace)}), {"candidate": trace}
    )


def _checker(trace: Trace, on: str | None) -> tuple[Callable[[Op], Check], str]:
    """And whose kernel it tests."""
    if trace.level == "sketch" and not trace.holds_large_tensors:
        raise OpdiffError(
            f"{trace.path} holds sketches, and `check` replays each op from its inputs. Record it "
            "at the level 'full', or compare it with another trace."
        )
    if on is None:
        return functools.partial(
            check_kernel, "candidate", environment=trace.environment
        ), "The kernel"
    target = parse_target(on)
    target.check_backend()
    if target.autocast_dtype or target.backend or "sdpa-math" in target.modifiers:
        raise OpdiffError(
            f"{target} would choose other ops, and `check` replays the recorded ones. Use a "
            "cast such as +bf16, or record the model on that target."
        )
    device = target.device("Take the trace to a machine that has it.")
    return functools.partial(check_on, target, device), f"On {target}, the kernel"


def _needs_a_check(op: Op, obstacle: str, checks: Checks) -> bool:
    is_opdiffs = op.name in (FOLLOWED, ALIAS)
    has_numbers = any(value.numel and value.skipped != NO_NUMBERS for value in op.output_values)
    return has_numbers and not (
        is_opdiffs or obstacle in _BEYOND_CHECKING or op.name in checks.failures
    )
