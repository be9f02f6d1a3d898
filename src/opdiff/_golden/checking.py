"""Records a block, and holds it to its golden or prepares a new one."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from typing_extensions import Self

from opdiff._capture.extent import check_level
from opdiff._capture.recording import Recording
from opdiff._check.replay import plain_torch
from opdiff._errors import OpdiffError, TraceError
from opdiff._golden.contents import write_filtered, write_golden
from opdiff._golden.files import keep_candidate, replace_atomically
from opdiff._ops.registry import check_tolerances
from opdiff._printable import printable
from opdiff._report import Report, compare
from opdiff._trace import Trace

__tracebackhide__ = True  # pytest and unittest then show the test's own line
__unittest = True


@dataclass(frozen=True, slots=True)
class Options:
    rtol: float | None
    atol: float | None
    level: str
    modules: tuple[str, ...]

    @classmethod
    def checked(
        cls, rtol: float | None, atol: float | None, level: str, modules: str | Sequence[str] | None
    ) -> Self:
        check_tolerances(rtol, atol)
        check_level(level)
        patterns = [modules] if isinstance(modules, str) else [] if modules is None else modules
        is_list = isinstance(patterns, list | tuple | set | frozenset)
        if not (is_list and all(isinstance(pattern, str) and pattern for pattern in patterns)):
            raise OpdiffError(
                f"modules must be a path such as 'blocks.3', or a list of them, but is {modules!r}."
            )
        return cls(rtol, atol, level, tuple(sorted(set(patterns))))


@dataclass(frozen=True, slots=True)
class Setting:
    """Where a check runs. `candidate` is where a failing run's trace goes, if that is fixed."""

    root: Path
    update: bool
    how_to_update: str
    candidate: Path | None
    writes_at_once: bool = True


class Golden:
    """A check of the ops in a `with` block against a golden. Get one from `opdiff.golden`.

    Attributes:
        report: the comparison, once the block has ended. None if there was nothing to compare.
        status: "matched", "failed" or "written" once that is known, and None until then.
    """

    def __init__(self, path: Path, options: Options, setting: Setting) -> None:
        self.path = path
        self.report: Report | None = None
        self.status: str | None = None
        self._options, self._setting = options, setting
        self._recording: Recording | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._staged: Path | None = None
        self._folder = Path()

    def __enter__(self) -> Self:
        if self._recording is not None:
            raise OpdiffError(
                f"{self.path} has been checked already. Make a new check for a block."
            )
        problem = self._unusable()
        if problem and not self._setting.update:
            raise self._failure(problem)
        # Holding a run to a golden takes its tensors, and so does cutting modules out of it.
        level = self._options.level if problem and not self._options.modules else "full"
        self._folder = Path.cwd().resolve()
        self._scratch = tempfile.TemporaryDirectory(prefix="opdiff-")
        self._recording = Recording(Path(self._scratch.name, "run.h5"), False, level=level)
        try:
            self._recording.__enter__()
        except BaseException:
            self.discard()
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._recording is not None
        try:
            self._recording.__exit__(kind, error, traceback)
            if error is None:
                with plain_torch():
                    self._conclude(self._recording)
        except (OpdiffError, OSError) as problem:
            raise self._failure(f"cannot be checked. {problem}", can_update=False) from None
        finally:
            if self._staged is None:
                self.discard()
        if self._setting.writes_at_once:
            self.commit()

    def step(self) -> None:
        """End a step, as an optimizer's `step()` does."""
        if self._recording is None:
            raise OpdiffError("The check has not begun: use it in a `with` statement.")
        self._recording.step()

    def commit(self) -> None:
        """Write the new golden, if the block has prepared one."""
        try:
            if self._staged:
                replace_atomically(self._staged, self.path)
                self.status = "written"
                self._drop_old_candidate()
        except OSError as error:
            self.status = "failed"
            raise OpdiffError(f"{self.path} cannot be written: {error.strerror}.") from None
        finally:
            self.discard()

    def discard(self) -> None:
        self._staged = None
        if self._scratch:
            self._scratch.cleanup()

    def _unusable(self) -> str | None:
        """What keeps the golden on disk from being compared."""
        if not os.path.lexists(self.path):
            return "does not exist."
        try:
            with Trace(self.path) as trace:
                made_with = (trace.golden or {}).get("modules", [])
        except TraceError as error:
            return f"cannot be read. {error}"
        if made_with != (wanted := list(self._options.modules)):
            return f"was made with modules={made_with or None}, not {wanted or None}."
        return None

    def _conclude(self, recording: Recording) -> None:
        if recording.failure:
            raise OpdiffError(f"Recording stopped: {recording.failure}.")
        live, options = recording.path, self._options
        with Trace(live) as trace:
            if not len(trace):
                raise OpdiffError("No torch op ran in the block.")
            if options.modules:
                write_filtered(trace, options.modules, live := live.with_name("filtered.h5"))
        if self._setting.update:
            self._update(live)
            return
        self.report = compare(self.path, live, options.rtol, options.atol)
        if self.report.verdict != "match":
            raise self._mismatch(self.report, live)
        self._note_match()

    def _update(self, live: Path) -> None:
        if self._unusable() is None and self._is_current(live):
            self._note_match()
            return
        options, staged = self._options, live.with_name("golden.h5")
        with Trace(live) as trace:
            write_golden(
                trace, staged, options.level, options.modules, self._folder, self._setting.root
            )
        self._staged = staged

    def _is_current(self, live: Path) -> bool:
        """Rounding differs between machines, so only a golden that would fail is rewritten.

        So is one of other ops, which checks less than it could.
        """
        try:
            self.report = compare(self.path, live, self._options.rtol, self._options.atol)
            with Trace(self.path) as old:
                is_alike = old.level == self._options.level and old.golden is not None
        except TraceError:
            return False
        return is_alike and self.report.verdict == "match" and not self.report._outcome.unpaired

    def _note_match(self) -> None:
        self.status = "matched"
        if self.report:
            del self.report.traces["candidate"]
        self._drop_old_candidate()

    def _drop_old_candidate(self) -> None:
        if (old := self._setting.candidate) and old.is_file():
            old.unlink()

    def _mismatch(self, report: Report, live: Path) -> AssertionError:
        report.traces["reference"] = self._shown(self.path)
        try:
            kept = keep_candidate(live, self._setting.candidate, self.path.name)
            report.traces["candidate"] = self._shown(kept)
            closing = f"This run is the candidate, and is kept in {self._shown(kept)}"
        except OSError as error:
            del report.traces["candidate"]
            closing = f"This run is the candidate. Its trace could not be kept: {error.strerror}."
        headline = "cannot vouch for this run."
        if culprit := report.culprit:
            module = f" in {culprit.module}" if culprit.module else ""
            line = f" at {culprit.source}" if culprit.source else ""
            headline = printable(f"does not match: {culprit.op}{module}{line} ({culprit.cause}).")
        return self._failure(f"{headline}\n\n{report}\n\n{closing}")

    def _failure(self, message: str, *, can_update: bool = True) -> AssertionError:
        self.status = "failed"
        advice = f"\nTo make this run the golden, {self._setting.how_to_update}." * can_update
        return AssertionError(f"The golden {self._shown(self.path)} {message}{advice}")

    @staticmethod
    def _shown(path: Path) -> Path:
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def golden(
    path: str | os.PathLike[str],
    *,
    update: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    level: str = "sketch",
    modules: str | Sequence[str] | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Golden:
    """Check the ops in a `with` block against a golden. In pytest, use the `op_golden` fixture.

    It raises `AssertionError`, with the report, unless they match. A missing golden fails too.

    Args:
        path: the golden, an `.h5` file.
        update: write the golden, unless it matches already or the block raises.
        rtol: with `atol`, a tolerance in place of what rounding explains.
        level: "sketch", or "full" to store every tensor in the golden.
        modules: check only the ops in these modules and their children. `*` is a wildcard.
        keep: the folder for the trace of a run that fails. By default, a new temporary one.

    Example:
        with opdiff.golden("golden/model.h5", update="--update" in sys.argv):
            model(x).sum().backward()
    """
    target = Path(path).absolute()
    if target.suffix != ".h5":
        raise OpdiffError(f"{path} cannot be a golden. Give it a name that ends in .h5.")
    candidate = None if keep is None else Path(keep).absolute() / target.name
    if candidate and candidate.resolve() == target.resolve():
        raise OpdiffError(f"keep={str(keep)!r} is the golden's own folder. Name another.")
    setting = Setting(Path.cwd().resolve(), update, "pass update=True", candidate)
    return Golden(target, Options.checked(rtol, atol, level, modules), setting)
