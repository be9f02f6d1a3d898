"""Runs the checks in a process of their own, so that a crash or a hang is one more result."""

import multiprocessing
import os
import signal
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from opdiff._errors import OpdiffError

OK, SKIPPED, FAILED = "ok", "skipped", "FAILED"
_PATIENCE = 600  # seconds for one check, which may have to compile
_LONGEST_DETAILS, _FRAMES = 3000, 8


class Outcome(NamedTuple):
    title: str
    word: str
    remark: str
    details: str = ""


class Setup(NamedTuple):
    target: str
    environment: dict[str, Any]
    titles: list[str]


def visit(target: str | None, imports: Sequence[str]) -> Iterator[Setup | Outcome]:
    """First what is being checked, then each outcome as it comes."""
    setup, done = None, 0
    with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
        while setup is None or done < len(setup.titles):
            for message in _messages(target, imports, Path(folder), done):
                if isinstance(message, OpdiffError):
                    raise message
                if isinstance(message, str):
                    if setup is None:
                        raise OpdiffError(f"Starting {target or 'the device'}, {message}.")
                    message = Outcome(setup.titles[done], FAILED, message)
                if isinstance(message, Outcome):
                    done += 1
                    yield message
                elif setup is None:
                    yield (setup := message)


def _messages(*job: Any) -> Iterator[Setup | Outcome | OpdiffError | str]:
    """A string says how the process came to a bad end."""
    context = multiprocessing.get_context("spawn")
    mine, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(theirs, *job))
    process.start()
    theirs.close()
    try:
        while mine.poll(_PATIENCE):
            if (message := mine.recv()) is None:
                return
            yield message
        yield f"the process hung for {_PATIENCE} s"
    except EOFError:
        process.join()
        status = process.exitcode or 0
        how = f"status {status}" if status >= 0 else signal.strsignal(-status)
        yield f"the process died ({how})"
    finally:
        process.kill()
        process.join()


def _work(
    parent: Connection, given: str | None, imports: Sequence[str], folder: Path, first: int
) -> None:
    os.dup2(2, 1)  # a device's chatter must not mix with the table
    warnings.simplefilter("ignore")
    try:
        import torch

        from opdiff._devices.targets import parse_target
        from opdiff._doctor.checks import Checks, Failed, Unsupported
        from opdiff._run.loading import load

        for name in imports:
            load(name)
        found = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        )
        target = parse_target(given or (found.type if found else "cpu"))
        target.check_backend()
        checks = Checks(target, folder)
        parent.send(Setup(str(target), checks.environment(), list(checks.by_title())))
    except Exception as error:
        said = isinstance(error, OpdiffError)
        parent.send(error if said else OpdiffError(f"The device does not start: {error!r}"))
        return
    for title, check in list(checks.by_title().items())[first:]:
        try:
            outcome = Outcome(title, OK, check())
        except Unsupported as why:
            outcome = Outcome(title, SKIPPED, str(why))
        except Failed as seen:
            outcome = Outcome(title, FAILED, "see below", str(seen)[:_LONGEST_DETAILS])
        except Exception as error:
            details = traceback.format_exc(-_FRAMES)[-_LONGEST_DETAILS:]
            outcome = Outcome(title, FAILED, type(error).__name__, details)
        # It is to be pasted in public.
        details = outcome.details.replace(f"{folder}{os.sep}", "").replace(f"{Path.home()}/", "~/")
        parent.send(outcome._replace(details=details))
    parent.send(None)
