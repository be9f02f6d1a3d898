"""The public context manager."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

from typing_extensions import Self

from opdiff._capture.calls import Correction
from opdiff._capture.distributed.launch import own_file, own_trace, rank_note
from opdiff._capture.extent import Extent
from opdiff._capture.following import Follower
from opdiff._capture.hooks import attached
from opdiff._capture.recorder import Recorder
from opdiff._capture.storing import Storing
from opdiff._capture.syncing import SyncedRandomness
from opdiff._errors import OpdiffError
from opdiff._trace.filters import Filter, GivenNames, GivenNumbers
from opdiff._trace.writer import TraceWriter


class Recording:
    """A recording of the ops that run inside a `with` block. Get one from `opdiff.record`."""

    _active: "Recording | None" = None
    _activation = threading.Lock()

    def __init__(
        self,
        path: Path,
        overwrite: bool,
        correction: Correction | None = None,
        level: str | Extent = "full",
        sync_rng: bool = False,
        follow: Path | None = None,
        command: Sequence[str] = (),
    ) -> None:
        self.path = path
        self._extent = level if isinstance(level, Extent) else Extent(level)
        self._sync_rng, self._follow = sync_rng, follow
        if follow and self._extent.chosen != Filter():
            raise OpdiffError("Following a trace's choices needs every op, so it takes no filter.")
        self._overwrite, self._command = overwrite, command
        self._correction = correction
        self._recorder: Recorder | None = None
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with Recording._activation:
            if Recording._active is not None:
                raise OpdiffError(
                    f"Cannot record to {self.path}: a recording to {Recording._active.path} is "
                    "already active, and only one can be at a time."
                )
            self._recorder = self._start()
            self._hooks.enter_context(attached(self._recorder))
            Recording._active = self
        return self

    def _start(self) -> Recorder:
        follower = Follower(self._follow) if self._follow else None  # before a file is made
        extent = self._extent
        writer = TraceWriter(self.path, self._overwrite, extent.level)
        storing = Storing(writer, self.path, extent.level, extent.max_size, extent.zoom)
        recorder = Recorder(writer, storing, extent.chosen)
        recorder.correction, recorder.follower = self._correction, follower
        recorder.intervenes = bool(self._correction or follower or self._sync_rng)
        if chosen := extent.chosen.to_dict():
            recorder.note("environment", {"filter": chosen})
        if self._sync_rng:
            recorder.note("environment", {"sync_rng": True})
            recorder.synced = SyncedRandomness(lambda t: recorder.note("remark", {"text": t}))
        if rank := rank_note():
            recorder.note("rank", rank)
            recorder.end_step()  # ends none yet, but a killed rank's file then says whose it is
        return recorder

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._hooks.close()
            if self._recorder and self._recorder.is_open:
                if self._command and self._recorder.level == "sketch":
                    self._recorder.note("command", {"words": self._command})
                self._recorder.close(_describe(error))
        finally:
            if Recording._active is self:
                Recording._active = None

    @property
    def failure(self) -> str | None:
        """Why recording stopped before the program did, such as a full disk."""
        return self._recorder.failure if self._recorder else None

    def step(self) -> None:
        """End a step. It is then on disk, and survives `kill -9`. An optimizer's step does this."""
        if self._recorder is None:
            raise OpdiffError("The recording has not begun: use `with opdiff.record(...)`.")
        self._recorder.end_step()


def recorder_of(recording: Recording) -> Recorder:
    """For opdiff's own runners, which add results and notes."""
    assert recording._recorder is not None
    return recording._recorder


def _describe(error: BaseException | None) -> str | None:
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return None
    return f"it raised {type(error).__name__}: {str(error)[:500]}".removesuffix(": ")


@atexit.register
def _end_with_the_program() -> None:
    """An open recording holds the program's variables, so its files would never be flushed."""
    if Recording._active:
        Recording._active.__exit__(None, getattr(sys, "last_value", None), None)


def _leave_the_trace_to_the_parent() -> None:
    """A forked child, such as a DataLoader worker, inherits the mode and the file."""
    Recording._activation = threading.Lock()
    if Recording._active and Recording._active._recorder:
        Recording._active._recorder.disown()
    Recording._active = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_trace_to_the_parent)


def record(
    path: str | os.PathLike[str],
    level: str = "full",
    sync_rng: bool = False,
    overwrite: bool = False,
    *,
    follow: str | os.PathLike[str] | None = None,
    steps: GivenNumbers = None,
    modules: GivenNames = None,
    ops: GivenNames = None,
    phases: GivenNames = None,
    ranks: GivenNumbers = None,
    max_size: int | str | None = None,
    zoom: GivenNumbers = None,
) -> Recording:
    """Record every op that runs inside the `with` block, and its tensors, into one HDF5 file.

    Args:
        path: the trace to write. Under torchrun, a name with no suffix is a folder, in which each
            rank gets its own file.
        level: "full" stores every tensor. "sketch" stores a few hundred bytes for each, from which
            the distance between two tensors can be estimated.
        sync_rng: seed torch with 0, and draw the same random numbers on any device and dtype.
        overwrite: replace `path` if it exists.
        follow: a trace whose choices (argmax, top-k, sampling) the program is to get as its own.
        steps: record only these, such as `3`, `range(10, 13)` or `"100-"`.
        modules: record only ops inside these, by path or pattern, such as `"blocks.*.mlp"`.
        ops: record only these, by name or pattern, such as `["gelu", "*norm*"]`.
        phases: record only these of "forward", "backward" and "optimizer".
        ranks: record only on these, given as `steps` are.
        max_size: bytes, or text such as `"20GB"`. Near it, tensors are only sketched, and at it
            the recording ends. The default is half of the free space, shared among the ranks.
        zoom: sketch every op, but store the tensors of these. A report gives their numbers.

    Example:
        with opdiff.record("run.h5"):
            model(x).sum().backward()
    """
    extent = Extent.parse(level, Filter.parse(steps, modules, ops, phases, ranks), max_size, zoom)
    followed = None if follow is None else own_trace(Path(follow))
    own = own_file(Path(path), overwrite, may_be_own=True)
    return Recording(own, overwrite, None, extent, sync_rng, followed)
