"""The notes that say where the Python numbers of an op's line were made."""

from collections.abc import Sequence

from opdiff._trace.model import Frame, Op
from opdiff._trace.reader import Trace

DEFINITIONS = "definitions"
_CALLS = 3


def innermost_calls(stack: Sequence[Frame]) -> tuple[Frame, ...]:
    return tuple(frame for frame in stack if frame.role != "library")[-_CALLS:]


def definitions_of(trace: Trace, op: Op) -> list[Frame]:
    """The nearest first. Some may run ops: the source does not say which variables are tensors."""
    at, found = [[frame.file, frame.line] for frame in innermost_calls(op.site)], []
    for note in trace.notes(DEFINITIONS):
        lines = note.get("lines") if note.get("at") == at else None
        for line in lines if isinstance(lines, list) else ():
            match line:
                case [str(file), int(number), str(function), str(code), str(role)]:
                    found.append(Frame(file, number, function, code, role))
    return found
