"""A trace without its tensors, as columns. It costs nothing to make, and outlives the file."""

import json

import numpy as np

from opdiff._trace.limits import DEEPEST_STACK
from opdiff._trace.model import Frame
from opdiff._trace.reader import Trace
from opdiff._trace.schema import NONE, ROLES

_TABLES = ("text", "strings", "frames", "stacks", "ops", "operands", "values", "notes")
_LONGEST_EXCERPT = 15


class Outline:
    def __init__(self, trace: Trace) -> None:
        self.tables = {name: trace._tables[name] for name in _TABLES}
        self._buffers = trace._tables["buffers"]

    def describes(self, trace: Trace) -> bool:
        """False once another recording has taken the file's name."""
        mine = self.tables["ops"], self._buffers
        return all(map(np.array_equal, mine, (trace._tables["ops"], trace._tables["buffers"])))

    def string(self, number: int) -> str:
        ends = self.tables["strings"]
        text = self.tables["text"][ends[number - 1] if number else 0 : ends[number]]
        return text.tobytes().decode(errors="replace")

    def frame(self, number: int) -> Frame:
        file, function, code, line, role = self.tables["frames"][number].item()
        return Frame(self.string(file), line, self.string(function), self.string(code), ROLES[role])

    def stack(self, number: int) -> list[Frame]:
        """Outermost frame first."""
        frames: list[Frame] = []
        while number != NONE and len(frames) < DEEPEST_STACK:
            number, frame = self.tables["stacks"][number].item()
            frames.append(self.frame(frame))
        return frames[::-1]

    def source(self, site: int) -> Frame | None:
        return next((f for f in reversed(self.stack(site)) if f.role != "library"), None)

    def excerpts(self) -> dict[tuple[str, int], tuple[int, list[str]]]:
        """By file and line: the number of the first line around it, and those lines."""
        found = {}
        for topic, content in self.tables["notes"].tolist():
            match self.data(content) if self.string(topic) == "source" else None:
                case {"file": str(file), "line": int(line), "first": int(first), "lines": [*lines]}:
                    if 0 <= line - first < len(lines) <= _LONGEST_EXCERPT:
                        found[file, line] = first, [str(text) for text in lines]
        return found

    def data(self, number: int) -> object:
        """A string that holds JSON. None if it is malformed, since this is only for display."""
        try:
            return json.loads(self.string(number))
        except (ValueError, RecursionError):
            return None
