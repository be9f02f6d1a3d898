"""What a report keeps of its traces, so that it can be drawn after they are closed or deleted."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opdiff._errors import TraceError
from opdiff._findings import Outcome, Side
from opdiff._trace import Trace
from opdiff._trace.outline import Outline

Gaps = dict[Side, dict[int, float]]  # between compiled code and eager, by the twin's op


@dataclass(frozen=True, eq=False)
class Part:
    """One rank's traces, and what came of them. Without `outlines`, they are read when needed."""

    outcome: Outcome
    paths: Mapping[Side, Path]
    rank: int | None = None
    outlines: Mapping[Side, Outline] = field(default_factory=dict)
    compiled_gaps: Gaps | None = None  # measured by a runner before it deleted the traces

    @classmethod
    def of(cls, outcome: Outcome, traces: Mapping[Side, Trace]) -> "Part":
        paths = {side: trace.path.absolute() for side, trace in traces.items()}
        return cls(outcome, paths, None, {side: Outline(trace) for side, trace in traces.items()})

    def outlined(self) -> "Part":
        """Raises `TraceError` if that needs a trace which is gone."""
        if self.outlines:
            return self
        outlines = {}
        for side, path in self.paths.items():
            with Trace(path) as trace:
                outlines[side] = Outline(trace)
        return dataclasses.replace(self, outlines=outlines)

    @contextlib.contextmanager
    def reopened(self, moved: Mapping[Side, Path]) -> Iterator[dict[Side, Trace]]:
        """Those of its traces that are still where they were, or else at `moved`."""
        found: dict[Side, Trace] = {}
        with contextlib.ExitStack() as stack:
            for side, path in (*self.paths.items(), *moved.items()):
                if side in self.outlines and side not in found:
                    with contextlib.suppress(TraceError):
                        trace = stack.enter_context(Trace(path))
                        found |= {side: trace} if self.outlines[side].describes(trace) else {}
            yield found
