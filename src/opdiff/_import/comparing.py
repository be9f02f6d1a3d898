"""Compares an imported dump with a recorded trace, as two dumps."""

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from opdiff._blame.kernels import kernel_finding
from opdiff._blame.ledger import Ledger
from opdiff._check.kernels import check_kernel
from opdiff._check.replay import plain_torch
from opdiff._compare.admitting import admit
from opdiff._compare.driver import compare_traces
from opdiff._compare.workers import Means
from opdiff._errors import OpdiffError
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Difference, Finding, Outcome, Place, Progress, Side
from opdiff._findings.wording import other
from opdiff._import.counterparts import is_a_hooks_view
from opdiff._import.imitating import imitate
from opdiff._ops import traits
from opdiff._trace import Trace
from opdiff._trace.schema import KINDS, NONE

_MOST_UNFOUND = 0.25  # of a pass's calls. Beyond that, the programs are not the same one.
_AS_DUMPED = "Only what the dump holds was compared, each tensor with its nearest in the recording"
_Placed = TypeVar("_Placed", Finding, Place)


def compare_with_dump(
    traces: Mapping[Side, Trace], tolerance: Tolerance, progress: Progress, means: Means
) -> Outcome:
    side = next(side for side in SIDES if not traces[side].is_imported)
    recorded, dump, ledger = traces[side], traces[other(side)], Ledger()
    if recorded.level != "full":
        raise OpdiffError(
            f"{recorded.path} holds sketches, which a dump cannot be matched with. Record it at "
            "the level 'full', with --steps for the steps that were dumped."
        )
    admit(recorded, side, ledger)
    dump.require_ops()
    progress("Finding the dump's tensors", 0, 1)
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder, plain_torch():
        try:
            origins = imitate(dump, recorded, path := Path(folder, "dumped.h5"))
        except OSError as error:
            raise OpdiffError(
                f"{folder}: {error.strerror}. Set TMPDIR to a folder with room for the dump."
            ) from None
        with Trace(path) as imitation:
            both = {**traces, side: imitation}
            outcome = compare_traces(
                both["reference"], both["candidate"], tolerance, progress, means
            )
        outcome = _Origins(side, recorded, origins).outcome(outcome)
    recorded.verify()
    if (recorded.columns.ops["kind"] == KINDS.index("compiled")).any():
        ledger.doubts.append("A dump cannot be held against compiled code. Use `opdiff check`.")
    doubts = (*ledger.doubts, *_unfound(dump, origins), *outcome.doubts)
    return dataclasses.replace(
        outcome, doubts=doubts, notes=(*ledger.notes, _AS_DUMPED, *outcome.notes)
    )


def _unfound(dump: Trace, origins: list[int]) -> Iterator[str]:
    ops = [op for op in dump if not is_a_hooks_view(op)]
    totals = Counter((op.step, op.phase) for op in ops)
    missing = Counter((op.step, op.phase) for op in ops if origins[op.index] == NONE)
    lasts = {(op.step, op.phase): op for op in ops}
    for (step, phase), count in missing.items():
        if count > _MOST_UNFOUND * totals[step, phase] or origins[lasts[step, phase].index] == NONE:
            yield (
                f"The recording has nothing for {count:,} of the {totals[step, phase]:,} {phase} "
                f"calls in the dump's step {step}. Record the same code and steps, unfiltered."
            )
            return


@dataclasses.dataclass(frozen=True)
class _Origins:
    """Gives what was found in the imitation back to the recorded ops."""

    side: Side
    recorded: Trace
    indices: list[int]

    def outcome(self, outcome: Outcome) -> Outcome:
        findings: list[Finding] = []
        for finding in outcome.findings:
            if self.indices[finding.index] == NONE and finding.cause != "kernel":
                continue  # nothing was found to hold that call against
            if wrong := self._wrong_kernel(finding):
                findings.append(dataclasses.replace(wrong, count=finding.count))
            elif finding.side != self.side or finding.cause != "kernel":
                findings.append(self._finding(finding))
            elif not findings:  # later ones may only have been given the wrong tensors
                findings.append(self._finding(_as_other_code(finding)))
        column = np.frombuffer(getattr(outcome.alignment, self.side), np.intc)
        column[:] = np.array([*self.indices, NONE])[column]
        return dataclasses.replace(
            outcome,
            findings=tuple({(f.side, f.index): f for f in findings}.values()),
            trace_lengths={**outcome.trace_lengths, self.side: len(self.recorded)},
            differences=tuple(map(self._difference, outcome.differences)),
        )

    def _wrong_kernel(self, finding: Finding) -> Finding | None:
        """Among the recorded ops since the call before, which are what the dump saw as one."""
        last = self.indices[finding.index]
        if finding.cause not in ("kernel", "tolerance") or "rtol" in finding.details:
            return None
        if (finding.cause == "kernel" and finding.side != self.side) or last == NONE:
            return None
        start = max((at for at in self.indices[: finding.index] if at < last), default=NONE) + 1
        for op in map(self.recorded.__getitem__, range(start, last + 1)):
            if traits.role(op) in ("compute", "move") and op.kind != "compiled":
                check = check_kernel(self.side, op, self.recorded.environment)
                if check.judgement and check.judgement.score > 1:
                    return kernel_finding(check, f"The {self.side}'s kernel")
        return None

    def _finding(self, finding: Finding) -> Finding:
        counterpart, origin = (p and self._placed(p) for p in (finding.counterpart, finding.origin))
        return dataclasses.replace(self._placed(finding), counterpart=counterpart, origin=origin)

    def _placed(self, item: _Placed) -> _Placed:
        """The dump's name for the call stays, since the recorded op may be only its last part."""
        if item.side != self.side:
            return item
        if (index := self.indices[item.index]) == NONE:
            return dataclasses.replace(item, side=other(self.side))
        op = self.recorded[index]
        if op.source and item.source and op.source.code == item.source.code:
            own: dict[str, Any] = {"source": op.source, "user_source": op.user_source}
            item = dataclasses.replace(item, module=item.module or op.module, **own)
        return dataclasses.replace(item, index=index)

    def _difference(self, difference: Difference) -> Difference:
        name = f"{self.side}_index"
        change: dict[str, Any] = {name: self.indices[getattr(difference, name)]}
        return dataclasses.replace(difference, **change)


def _as_other_code(finding: Finding) -> Finding:
    message = (
        f"The {finding.side}'s kernels are right here, but what they compute is not the dumped "
        f"{finding.op} of the same inputs."
    )
    return dataclasses.replace(finding, cause="structure", message=message, error=None, details={})
