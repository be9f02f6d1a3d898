"""Reads stack.json, in which each frame is a line of text."""

import functools
import re
from pathlib import Path

from opdiff._errors import OpdiffError
from opdiff._import.files import read_json
from opdiff._trace import Frame

_FRAME = re.compile(r"File (.+?), line (\d{1,9}), in ([^,]*),\s*(.*)", re.DOTALL)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD_LIBRARY = re.compile(r"(?:.*/lib/python\d[\d.]*t?|[A-Za-z]:/.*/Lib)/(.*)")
_LIBRARIES = ("torch/", "torch_npu/", "msprobe/")
_LONGEST_FRAME = 2000
_LONGEST_LINE = 400
_DEEPEST = 500


def read_stacks(path: Path) -> dict[str, tuple[Frame, ...]]:
    """By the key of each forward call, outermost frame first."""
    stacks: dict[str, tuple[Frame, ...]] = {}
    for key, entry in read_json(path, optional=True).items():
        match entry:
            case [list(names), list(lines)]:
                pass
            case list(lines):  # older releases repeat the stack under each name
                names = [key]
            case _:
                raise OpdiffError(f"{path} has a malformed entry, {key:.200}.")
        frames = (_frame(str(line)[:_LONGEST_FRAME]) for line in reversed(lines[:_DEEPEST]))
        stacks |= dict.fromkeys(map(str, names), tuple(filter(None, frames)))
    return stacks


@functools.lru_cache(1 << 14)
def _frame(text: str) -> Frame | None:
    if not (found := _FRAME.match(text)):
        return None
    file, role = found[1].replace("\\", "/"), "user"
    if inside := _INSTALLED.match(file):
        file = inside[1]
        role = "library" if file.startswith(_LIBRARIES) else "package"
    elif inside := _STANDARD_LIBRARY.match(file):
        file, role = inside[1], "library"
    return Frame(file, int(found[2]), found[3], found[4].strip()[:_LONGEST_LINE], role)
