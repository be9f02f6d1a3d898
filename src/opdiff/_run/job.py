"""One side of a run: a program, a target, and the trace to write."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opdiff._capture.extent import Extent
from opdiff._capture.recording import Recording
from opdiff._devices.targets import Target
from opdiff._errors import OpdiffError
from opdiff._run.calling import Call, on_its_device, record_call
from opdiff._run.compiling import Compiling
from opdiff._run.correction import Corrector, Plan
from opdiff._run.loading import Function, describe_error, load
from opdiff._run.models import Built, built_by, placed, plan_backward, record_pass, seed_everything
from opdiff._run.scripts import Script, on_target, record_script
from opdiff._run.sending import unpack
from opdiff._trace.filters import flag_of

Program = Callable[[], Any] | Function | Script | Call


class ModelError(OpdiffError):
    """The model raised. Its trace is readable up to there."""


@dataclass(frozen=True, slots=True)
class Job:
    program: Program
    target: Target | None
    trace: Path
    overwrite: bool = False
    backward: bool = False
    cotangent: str | None = None
    imports: tuple[str, ...] = ()
    plan: Plan | None = None
    extent: Extent = Extent()  # noqa: RUF009
    sync_rng: bool = False
    follow: Path | None = None
    compiling: Compiling = Compiling()  # noqa: RUF009

    def record(self) -> int | str | None:
        """In this process. Returns the program's exit status."""
        for name in self.imports:
            load(name)
        corrector = Corrector(self.plan) if self.plan else None
        options = self.extent, self.sync_rng, self.follow, self._command()
        recording = Recording(self.trace, self.overwrite, corrector, *options)
        status = None
        with self.compiling.applied(self.target):
            if isinstance(self.program, Script):
                if self.sync_rng:
                    seed_everything()
                status = record_script(self.program, recording, self.target)
            elif isinstance(self.program, Call):
                self._record_call(self.program, recording)
            else:
                self._record_model(recording)
        if recording.failure:
            raise OpdiffError(
                f"{self.trace} is incomplete: {recording.failure}. Its finished steps are readable."
            )
        return status

    def run_unrecorded(self) -> None:
        """As `record` runs it, but forward only."""
        assert self.target is not None
        for name in self.imports:
            load(name)
        with self.compiling.applied(self.target):
            if isinstance(self.program, Script):
                with on_target(self.target):
                    self.program.run()
                return
            built = self.build()
            is_call = isinstance(self.program, Call)
            with (
                on_its_device(self.target) if is_call else self.target.settings(),
                self.target.autocast(),
            ):
                built()

    def build(self) -> Built:
        return self._ready(self._built())

    def _built(self) -> Built:
        assert not isinstance(self.program, Script)
        if isinstance(program := self.program, Call):
            seed_everything()  # for what its file draws as it is imported
            return Built(program.function.resolve(), (), {})
        return built_by(program.resolve() if isinstance(program, Function) else program)

    def _ready(self, built: Built) -> Built:
        assert self.target is not None
        if not isinstance(self.program, Call):
            built = placed(built, self.target)
        return built._replace(compiled=self.compiling.compile(built.model, self.target))

    def _command(self) -> list[str]:
        """What `opdiff record` needs to run this again, apart from the trace and its level."""
        program, compiling = self.program, self.compiling
        if not isinstance(program, Script | Function):
            return []
        options = {
            "--target": self.target,
            "--backward": self.backward,
            "--cotangent": self.cotangent,
            "--eager": compiling.eager,
            "--compile-mode": compiling.mode,
            "--dynamic": compiling.dynamic,
            "--sync-rng": self.sync_rng,
            "--follow": self.follow,
            **{flag_of(name): item for name, item in self.extent.chosen.to_dict().items()},
        }
        given = [*options.items(), *(("--import", name) for name in self.imports)]
        words = (w for name, item in given if item for w in (name, item) if w is not True)
        return [
            *map(str, words),
            *(program.words() if isinstance(program, Script) else [str(program)]),
        ]

    def _record_call(self, call: Call, recording: Recording) -> None:
        assert self.target is not None
        built = self.build()
        try:
            record_call(built, self.target, recording, self.backward)
        except OpdiffError:
            raise
        except (Exception, SystemExit) as error:
            raise OpdiffError(f"{call.function} raised {describe_error(error)}") from None

    def _record_model(self, recording: Recording) -> None:
        assert self.target is not None
        built = self._built()
        backward = plan_backward(built, self.cotangent) if self.backward else None
        built = self._ready(built)
        try:
            record_pass(built, self.target, recording, backward)
        except OpdiffError:
            raise
        except Exception as error:
            raise ModelError(
                f"On {self.target}, the model raised {describe_error(error)}"
            ) from None


def serve(complaint: Path) -> int:
    """Returns the exit status. An error for the user goes into the file `complaint`."""
    if not (message := sys.stdin.buffer.read()):
        return 0
    try:
        unpack(message).record()
    except ModelError as error:  # what was recorded may still hold the cause
        print(error, file=sys.stderr)
    except OpdiffError as error:
        complaint.write_text(str(error), errors="backslashreplace", encoding="utf-8")
        return 2
    return 0
