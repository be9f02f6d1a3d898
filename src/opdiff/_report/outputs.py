"""The files that commands write beside what they print."""

import os
from pathlib import Path

from opdiff._errors import OpdiffError
from opdiff._trace.files import is_trace


def check_output(path: Path, option: str, example: str) -> None:
    """The work can take minutes, so find out first whether its result can be written."""
    if os.path.isdir(path):  # noqa: PTH112  (`Path.is_dir` raises on a name too long)
        raise OpdiffError(f"{path} is a folder. Give {option} the name of a file.")
    if path.suffix in (".h5", ".py") or is_trace(path):
        raise OpdiffError(f"{option} would overwrite {path}. Give it a name like {example}.")
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise OpdiffError(f"{path} cannot be written: there is no folder {path.parent}.")


def write_output(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise OpdiffError(f"{path} cannot be written: {error.strerror}.") from None
