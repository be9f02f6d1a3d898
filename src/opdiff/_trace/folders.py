"""A job's traces: a folder with one file for each rank."""

import os
import re
from pathlib import Path

from opdiff._errors import TraceError
from opdiff._trace.model import Op
from opdiff._trace.reader import Trace
from opdiff._trace.schema import KINDS

MOST_RANKS = 1_000_000
_NAME = re.compile(r"rank(0|[1-9][0-9]{0,5})\.h5")


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.h5"


def is_folder(path: str | os.PathLike[str]) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  (`Path.is_dir` raises on a name too long)


def rank_files(folder: Path) -> dict[int, Path]:
    """In the order of the ranks. Any other file in the folder is not opdiff's business."""
    try:
        names = (_NAME.fullmatch(entry.name) for entry in folder.iterdir())
        ranks = sorted(int(name[1]) for name in names if name)
    except OSError as error:
        raise TraceError(f"{folder} cannot be read: {error.strerror}.") from None
    return {rank: rank_file(folder, rank) for rank in ranks}


def collectives(trace: Trace) -> list[Op]:
    return list(trace.select("kind", KINDS.index("collective")))
