"""Writes a report's file whole or not at all, and never over a trace or a script."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from opdiff._errors import OpdiffError

_TRACE_STARTS = b"\x89HDF\r\n\x1a\n", b"opdiff-trace-log"  # sealed, and still a log


def check_destination(path: Path, kind: str, coming: Path | None = None) -> None:
    """`kind` names the option. The folder `coming` will exist by the time of writing."""
    example = "timeline.json" if kind == "chrome-trace" else f"report.{kind}"
    try:
        target = path.resolve()
        if target.is_dir() or (coming and target == coming.resolve()):
            raise OpdiffError(f"{path} is a folder. Give --{kind} the name of a file.")
        if {path.suffix.lower(), target.suffix.lower()} & {".h5", ".py"} or _is_trace(path):
            raise OpdiffError(f"--{kind} would overwrite {path}. Give it a name like {example}.")
        if coming and target.parent == coming.resolve() and not coming.exists():
            return
        if not (path.exists() or target.parent.is_dir()):
            raise OpdiffError(f"{path} cannot be written: there is no folder {path.parent}.")
        if not os.access(path if path.exists() else target.parent, os.W_OK):
            raise OpdiffError(f"{path} cannot be written: Permission denied.")
    except (OSError, RuntimeError, ValueError) as error:  # a long name, a loop of links, a null
        raise _unwritable(path, error) from None


def _is_trace(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(16).startswith(_TRACE_STARTS)


def write_text(path: Path, kind: str, pieces: Iterable[str]) -> None:
    """The pieces are not asked for until the path has passed."""
    check_destination(path, kind)
    try:
        target = path.resolve()
        if (path.exists() and not path.is_file()) or not os.access(target.parent, os.W_OK):
            _write(path, "w", pieces)  # a pipe, or a file that cannot be replaced
            return
        draft = target.with_name(f".opdiff-{secrets.token_hex(4)}.tmp")
        try:
            _write(draft, "x", pieces)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def _write(path: Path, mode: str, pieces: Iterable[str]) -> None:
    with path.open(mode, encoding="utf-8", newline="") as file:
        file.writelines(pieces)


def _unwritable(path: Path, error: Exception) -> OpdiffError:
    return OpdiffError(f"{path} cannot be written: {getattr(error, 'strerror', None) or error}.")
