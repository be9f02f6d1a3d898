"""Stores the lines around an op's source, so that a report can show them on another machine."""

import linecache
import textwrap
from collections.abc import Sequence

from opdiff._capture.definitions import Definitions
from opdiff._trace import Frame
from opdiff._trace.definitions import DEFINITIONS, innermost_calls
from opdiff._trace.writer import TraceWriter

_AROUND, _DEFINITIONS = 3, 4
LONGEST_LINE = 400


class Excerpts:
    def __init__(self, writer: TraceWriter) -> None:
        self.filenames: dict[str, str] = {}  # Python's name for each of the trace's files
        self._writer = writer
        self._stored: set[tuple[str, int]] = set()
        self._definitions = Definitions(self.filenames)
        self._followed: set[tuple[Frame, ...]] = set()

    def store(self, stack: Sequence[Frame]) -> None:
        """Only for the two frames that a report names: the rest of a script stays private."""
        for roles in (("user", "package"), ("user",)):
            frame = next((frame for frame in reversed(stack) if frame.role in roles), None)
            if frame and frame.code and (frame.file, frame.line) not in self._stored:
                self._stored.add((frame.file, frame.line))
                self._write(frame)
        calls = innermost_calls(stack)
        if calls and calls not in self._followed:
            self._followed.add(calls)
            if lines := self._definitions.behind(calls)[:_DEFINITIONS]:
                found = [[f.file, f.line, f.function, f.code[:LONGEST_LINE], f.role] for f in lines]
                at = [[frame.file, frame.line] for frame in calls]
                self._writer.note(DEFINITIONS, {"at": at, "lines": found})

    def _write(self, frame: Frame) -> None:
        first = max(frame.line - _AROUND, 1)
        source = linecache.getlines(self.filenames.get(frame.file, ""))
        around = (line.rstrip().expandtabs(4) for line in source[first - 1 : frame.line + _AROUND])
        lines = [line[:LONGEST_LINE] for line in textwrap.dedent("\n".join(around)).split("\n")]
        content = {"file": frame.file, "line": frame.line, "first": first, "lines": lines}
        self._writer.note("source", content)
