"""What a golden holds of a run: the chosen ops, and nothing that belongs to one machine."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from opdiff._errors import OpdiffError
from opdiff._ops import traits
from opdiff._report.listing import Filter
from opdiff._trace import Frame, Op, Trace
from opdiff._trace.model import GRAPH_BUFFER
from opdiff._trace.rewriting import notes_of, pack, rewrite

_RUNNERS = ("_pytest/", "pluggy/", "unittest/", "<frozen runpy>")


def chosen_ops(trace: Trace, modules: Sequence[str]) -> list[Op]:
    """A compiled graph's call is kept whole, since only its outputs show what the code gave."""
    filters = [Filter(module=pattern) for pattern in modules]
    for each in filters:
        if not any(map(each.admits, trace)):
            known = ", ".join(sorted({op.module.partition(".")[0] for op in trace} - {""})[:12])
            raise OpdiffError(
                f"No op ran in a module that fits {each.module!r}. "
                + (f"The outermost module has: {known}." if known else "No submodule ran.")
            )
    admitted = {op.index for op in trace if not filters or any(f.admits(op) for f in filters)}
    calls = {trace[index].parent for index in admitted} - {None}
    return [op for op in trace if op.index in admitted or op.index in calls or op.parent in calls]


def write_filtered(trace: Trace, modules: Sequence[str], path: Path) -> None:
    rewrite(trace, path, "full", chosen_ops(trace, modules), notes_of(trace))


def write_golden(
    trace: Trace, path: Path, level: str, modules: Sequence[str], folder: Path, root: Path
) -> None:
    """`folder` was the working folder of the recording. File names become relative to `root`."""
    if not any(traits.role(op) == "compute" for op in trace):
        raise OpdiffError("No op in the block computes anything, so a golden would check nothing.")
    if trace.doubts:
        raise OpdiffError(f"A golden of this run would show too little. {trace.doubts[0]}")
    notes = [("environment", trace.environment), ("golden", {"modules": list(modules)})]
    restack = functools.cache(functools.partial(_portable_stack, folder, root))
    ops = [op for op in trace if level == "full" or op.name != GRAPH_BUFFER]
    rewrite(trace, path, level, ops, notes, restack)
    if level == "sketch":
        path.write_bytes(pack(path))


def _portable_stack(folder: Path, root: Path, frames: Sequence[Frame]) -> list[Frame]:
    """The test runner's frames differ with its plugins and its version, and say nothing."""
    runner = [at for at, frame in enumerate(frames) if frame.file.startswith(_RUNNERS)]
    own = frames[runner[-1] + 1 :] if runner else frames
    return [replace(frame, file=_portable_name(frame, folder, root)) for frame in own]


def _portable_name(frame: Frame, folder: Path, root: Path) -> str:
    if frame.file.startswith("<"):
        return "<generated>" if os.sep in frame.file else frame.file
    if frame.role != "user" and not Path(frame.file).is_absolute():
        return frame.file
    path = folder / frame.file
    is_inside = path.is_relative_to(root) and root != Path(root.anchor)
    return path.relative_to(root).as_posix() if is_inside else PurePosixPath(frame.file).name
