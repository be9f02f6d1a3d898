"""Captures the Python stack of an op, and what that stack says about the phase of training."""

import contextlib
import inspect
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from opdiff._capture.excerpts import LONGEST_LINE, Excerpts
from opdiff._devices.backend import backend_code
from opdiff._ops.graphs import GRAPH_NODE
from opdiff._trace import Frame
from opdiff._trace.writer import TraceWriter

_OPDIFF = Path(__file__).resolve().parent.parent
_OWN_MODELS = {
    _OPDIFF / name for name in ("_demo/model.py", "_doctor/model.py", "_doctor/kernel.py")
}
_TORCH = Path(torch.__file__).resolve().parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_AROUND_THE_MODE = ("torch/_compile.py", "torch/_dynamo/eval_frame.py")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")  # after a graph break
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CHECKPOINT = "torch/utils/checkpoint.py", "checkpoint"
_MODULE_CALL = "torch/nn/modules/module.py", "_call_impl"

# The innermost of these functions on a stack decides what its ops belong to.
_ACTIVITIES = {
    ("torch/autograd/__init__.py", "backward"): "backward",
    ("torch/autograd/__init__.py", "grad"): "backward",
    ("torch/utils/checkpoint.py", "backward"): "recompute",
    ("torch/utils/checkpoint.py", "recompute_fn"): "recompute",
    ("torch/optim/optimizer.py", "wrapper"): "optimizer",
    ("torch/optim/optimizer.py", "zero_grad"): "optimizer",
    ("torch/nn/modules/module.py", "zero_grad"): "optimizer",
    ("torch/nn/utils/clip_grad.py", "_no_grad_wrapper"): "optimizer",
    ("torch/amp/grad_scaler.py", "unscale_"): "optimizer",
    ("torch/amp/grad_scaler.py", "update"): "optimizer",
    ("torch/amp/grad_scaler.py", "step"): "optimizer",
    ("torch/amp/grad_scaler.py", "_maybe_opt_step"): "scaler step",
    ("opdiff/_capture/steps.py", "optimizer_closure"): "forward",
}


def _activity(frame: Frame) -> str | None:
    return _ACTIVITIES.get((frame.file, frame.function))


@dataclass(frozen=True, slots=True, eq=False)
class Stack:
    """`checkpoint` is the stack of the innermost `checkpoint` call, if the op is inside one."""

    number: int
    activity: str
    checkpoint: int | None
    modules_in_checkpoint: int


class Stacks:
    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer
        self._excerpts = Excerpts(writer)
        self._folder = Path.cwd().resolve()
        self._anchors: set[FrameType] = set()
        self._known: dict[tuple[int, ...], Stack] = {}
        self._frames: dict[int, list[Frame]] = {}
        self._distinct: dict[Frame, Frame] = {}  # stacks share their frames, to save memory
        self._reruns: dict[tuple[int, int], Stack] = {}
        self._code_in_use: dict[int, Any] = {}  # held, so that no id in a key is reused
        self._files: dict[tuple[str, Path | None], tuple[str, str | None]] = {}

    @contextlib.contextmanager
    def anchored(self) -> Iterator[None]:
        """A running function's callers stand still, so one that is running now stands for them."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if not frame.f_code.co_flags & _RESUMABLE:
                self._anchors.add(frame)
            frame = frame.f_back
        try:
            yield
        finally:
            self._anchors.clear()  # they hold the program's variables

    def current(self) -> Stack:
        key: list[int] = []
        anchors = self._anchors
        frame: FrameType | None = sys._getframe(4)  # the nearer ones are the recorder's
        while frame is not None:
            if frame in anchors:
                key += id(frame), frame.f_lasti
                break
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        if (stack := self._known.get(whole := tuple(key))) is None:
            stack = self._known[whole] = self.at(sys._getframe(1))
        return stack

    def rerun_under(self, checkpoint: int, rerun: Stack) -> Stack:
        """The frames of a checkpoint's rerun, as if it had been started by the first call."""
        if (stack := self._reruns.get(key := (checkpoint, rerun.number))) is None:
            frames = self._frames[rerun.number]
            start = max(at for at, frame in enumerate(frames) if _activity(frame) == "recompute")
            joined = self._frames[checkpoint] + frames[start + 1 :]
            stack = self._reruns[key] = self._stack(joined, rerun.activity)
        return stack

    def source_of(self, number: int) -> Frame | None:
        return next(
            (f for f in reversed(self._frames.get(number, ())) if f.role != "library"), None
        )

    def under(
        self, caller: Stack, lines: Sequence[tuple[str, int, str]], node: tuple[str, str] | None
    ) -> Stack:
        """The stack of a graph's node: the lines that were traced, then its name and target."""
        described = (self._frame(*line, backend_code(), None) for line in lines)
        traced = [frame for _, frame in described if frame is not None]
        activity = next(filter(None, map(_activity, reversed(traced))), caller.activity)
        last = [Frame(GRAPH_NODE, 0, *node, "library")] if node else []
        return self._stack([*self._frames[caller.number], *traced, *last], activity)

    def _stack(self, frames: list[Frame], activity: str) -> Stack:
        calls = [(frame.file, frame.function) for frame in frames]
        if _CHECKPOINT not in calls:
            return Stack(self._number(frames), activity, None, 0)
        depth = len(calls) - calls[::-1].index(_CHECKPOINT)
        modules = calls[depth:].count(_MODULE_CALL)
        return Stack(self._number(frames), activity, self._number(frames[:depth]), modules)

    def _number(self, frames: list[Frame]) -> int:
        number = self._writer.stack(frames)
        self._frames[number] = frames
        self._excerpts.store(frames)
        return number

    def at(self, frame: FrameType | None) -> Stack:
        frames: list[Frame] = []
        activity = None
        backend = backend_code()
        while frame is not None:
            code = self._code_in_use[id(frame.f_code)] = frame.f_code
            place = code.co_filename, frame.f_lineno or 0, code.co_name
            file, found = self._frame(*place, backend, frame.f_globals)
            activity = activity or _ACTIVITIES.get((file, found.function if found else place[2]))
            if found is not None and (frames or file not in _AROUND_THE_MODE):
                frames.append(found)
            frame = frame.f_back
        return self._stack(frames[::-1], activity or "forward")

    def _frame(
        self, filename: str, line: int, function: str, backend: Path | None, names: Any
    ) -> tuple[str, Frame | None]:
        if (filename, backend) not in self._files:
            linecache.checkcache(filename)
            self._files[filename, backend] = self._locate(filename, backend)
            self._excerpts.filenames[self._files[filename, backend][0]] = filename
        file, role = self._files[filename, backend]
        if role is None:
            return file, None
        function = resumed[1] if (resumed := _RESUMED.fullmatch(function)) else function
        text = linecache.getline(filename, line, names).strip()
        found = Frame(file, line, function, text[:LONGEST_LINE], role)
        return file, self._distinct.setdefault(found, found)

    def _locate(self, filename: str, backend: Path | None) -> tuple[str, str | None]:
        """A file's name without the install folder, and its role. opdiff's own files have none."""
        if filename.startswith("<"):
            return filename, "library" if filename.startswith(("<frozen", "<eval_with")) else "user"
        path = Path(os.path.realpath(filename))
        if path.is_relative_to(_OPDIFF):
            role = "user" if path in _OWN_MODELS else None
            return path.relative_to(_OPDIFF.parent).as_posix(), role
        if path.is_relative_to(_TORCH):
            return path.relative_to(_TORCH.parent).as_posix(), "library"
        if (triton := getattr(sys.modules.get("triton"), "__file__", None)) and path.is_relative_to(
            folder := Path(triton).resolve().parent
        ):
            return path.relative_to(folder.parent).as_posix(), "library"
        in_backend = backend is not None and path.is_relative_to(backend.resolve())
        for depth, part in reversed(list(enumerate(path.parts, 1))):
            if part in _PACKAGE_FOLDERS:
                file = "/".join(path.parts[depth:])  # typing_extensions wraps deprecated functions
                is_library = in_backend or file == "typing_extensions.py"
                return file, "library" if is_library else "package"
        if path.is_relative_to(_STANDARD_LIBRARY):
            return path.relative_to(_STANDARD_LIBRARY).as_posix(), "library"
        if path.parent == Path(sysconfig.get_path("scripts")).resolve() and not path.suffix:
            return path.name, "library"  # a launcher, such as `opdiff` or `pytest`
        shown = path.relative_to(self._folder) if path.is_relative_to(self._folder) else path
        return shown.as_posix(), "library" if in_backend else "user"
