"""Which file of a job is this rank's own.

Ranks never coordinate. Each creates only its own file, so a shared file system needs no lock.
"""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

from opdiff._capture.ranks import current_rank
from opdiff._errors import OpdiffError
from opdiff._trace.folders import is_folder, rank_file, rank_files

# The same on every rank, or one would make a file where another needs a folder.
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w*|.*rank[_-]?[0-9]+")


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank_note() -> dict[str, Any] | None:
    """It tells this job's files from those that an earlier one left in the folder."""
    if (own := current_rank()) is None:
        return None
    job = [os.environ.get(f"TORCHELASTIC_{name}") for name in ("RUN_ID", "RESTART_COUNT")]
    # A run's id may be a constant. The folder that each node's launcher makes for its logs is not.
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    launcher = logs[2].name if len(logs) > 2 else None
    return own._asdict() | {"job": job, "node": os.environ.get("GROUP_RANK"), "launcher": launcher}


def own_file(path: Path, overwrite: bool, *, may_be_own: bool) -> Path:
    """Where this process records. `may_be_own` lets the program name each rank's file itself."""
    own = current_rank()
    if own is None or (own.world_size == 1 and not is_under_torchrun()):
        return path
    # torchrun gives all ranks one command line. Another launcher's wrapper may name each file.
    is_shared = not may_be_own and own.world_size > 1 and is_under_torchrun()
    if not is_shared and _names_a_file(path):
        if own.rank and str(own.rank) not in str(path):
            warnings.warn(
                f"Rank {own.rank} records to the file {path}. If other ranks do too, give "
                "opdiff.record a folder, with no suffix, and each gets its own file there.",
                stacklevel=3,
            )
        return path
    _make_room(path, own.world_size, overwrite)
    return rank_file(path, own.rank)


def own_trace(path: Path) -> Path:
    """This rank's file, if the path is another job's folder."""
    own = current_rank()
    return rank_file(path, own.rank) if own and is_folder(path) else path


def _names_a_file(path: Path) -> bool:
    return bool(_FILE_NAME.fullmatch(path.name)) and not is_folder(path)


def _make_room(folder: Path, world_size: int, overwrite: bool) -> None:
    """No rank of this job owns a file past its size, so any of them may remove those."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stale = [path for rank, path in rank_files(folder).items() if rank >= world_size]
        if stale and not overwrite:
            raise OpdiffError(
                f"{stale[0]} already exists, from a larger job. To replace that job's traces, "
                "pass --overwrite (overwrite=True in Python)."
            )
        for path in stale:
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
    except FileExistsError:
        raise OpdiffError(
            f"{folder} is a file. A job of several ranks records to a folder: give another name."
        ) from None
    except OSError as error:
        raise OpdiffError(f"{folder} cannot be written: {error.strerror}.") from None
