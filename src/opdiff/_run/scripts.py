"""Runs an unmodified script or module as `python` would, under a recording."""

import contextlib
import importlib.util
import itertools
import re
import runpy
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

import torch

from opdiff._capture.recording import Recording, recorder_of
from opdiff._devices.targets import Target
from opdiff._errors import OpdiffError
from opdiff._run.models import seed_everything
from opdiff._sources import check_source

_INTERPRETER = re.compile(r"python[\d.]*(\.exe)?")
_SECRET = re.compile(r"(?:token|secret|password|passwd|credentials?|key)$", re.IGNORECASE)
_PASSWORD_IN_A_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


@dataclass(frozen=True, slots=True)
class Script:
    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def check(self, target: Target | None) -> None:
        if target and (target.dtype or target.channels_last):
            raise OpdiffError(
                f"The target {target} casts a model and its inputs, which a script keeps to "
                f"itself. Use {self.name}:FUNCTION, where FUNCTION returns (model, args), or "
                "a target such as cpu+autocast-bf16."
            )
        if not self.is_module:
            if _INTERPRETER.fullmatch(Path(self.name).name):
                raise OpdiffError(f"Leave out `{self.name}`: opdiff runs the script itself.")
            check_source(Path(self.name))
            return
        sys.path.insert(0, str(Path.cwd()))
        # Only the outermost package: looking further would import it before the recording begins.
        package = self.name.partition(".")[0]
        if not package.isidentifier() or importlib.util.find_spec(package) is None:
            raise OpdiffError(f"There is no module named {self.name!r}.")

    def words(self) -> list[str]:
        """For a trace, which may be shared, so without what looks like a secret."""
        words = ["-m"] * self.is_module + [self.name]
        for before, word in itertools.pairwise(("", *self.arguments)):
            name, equals, _ = word.partition("=")
            if equals and _SECRET.search(name):
                word = f"{name}=SECRET"
            elif before.startswith("-") and _SECRET.search(before) and not word.startswith("-"):
                word = "SECRET"
            words.append(_PASSWORD_IN_A_URL.sub("SECRET", word))
        return words

    def run(self) -> None:
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            self._run_module()
        else:
            path = Path(self.name).absolute()
            sys.path[0] = str(path.resolve().parent)
            runpy.run_path(str(path), run_name="__main__")

    def _run_module(self) -> None:
        try:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        except ImportError as error:
            if _users_frames(error.__traceback__) is None:
                raise OpdiffError(f"Cannot run the module {self.name!r}: {error}.") from None
            raise


@contextlib.contextmanager
def on_target(target: Target) -> Iterator[None]:
    seed_everything()
    with target.settings(), target.autocast():
        if (device := target.device()).type != "cpu":
            torch.set_default_device(device)
        yield


def record_script(script: Script, recording: Recording, target: Target | None) -> int | str | None:
    """Returns what the script would have given to `sys.exit`."""
    if target:
        target.device()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(recording)
            if target:
                recorder_of(recording).expects_graphs = target.backend is not None
                recorder_of(recording).note("environment", {"target": str(target)})
                stack.enter_context(on_target(target))
            earlier = set(threading.enumerate())
            script.run()
            _finish_threads(earlier)
    except SystemExit as request:
        return request.code
    except OpdiffError:
        raise
    except Exception as error:
        error.__traceback__ = _users_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return None


def _finish_threads(earlier: set[threading.Thread]) -> None:
    """Python waits for a script's threads. An idle pool's workers end only with the interpreter."""
    for thread in set(threading.enumerate()) - earlier:
        job = getattr(thread, "_target", None) or type(thread)
        is_pool = getattr(job, "__module__", "").startswith("concurrent.")
        if not (thread.daemon or is_pool):
            thread.join()


def _users_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
