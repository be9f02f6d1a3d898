"""Finds and reads the files of a dump. They are someone else's, so nothing in them is trusted."""

import contextlib
import json
import os
import re
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from opdiff._errors import OpdiffError
from opdiff._quiet import no_warnings

LARGEST_JSON = 1 << 29
LARGEST_TENSOR = 1 << 34
_LARGEST_PICKLE = 1 << 16  # that of one tensor is about 200 bytes
_STEP = re.compile(r"step(\d{1,9})")
_PROCESS = re.compile(r"rank(\d{1,9})|rank|proc\d+")
_CAREFULLY = os.O_RDONLY | sum(
    getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
)

Steps = dict[int, Path]  # the folder of each step of one process


def find_ranks(dump: Path) -> dict[int | None, Steps]:
    """`dump` is a whole dump, a step of it, or one process of a step. None stands for no rank."""
    if not dump.is_dir():
        what = "is not a folder" if dump.exists() else "does not exist"
        raise OpdiffError(f"{dump} {what}. Name the folder that was msProbe's dump_path.")
    if os.path.lexists(dump / "dump.json"):
        return {_rank_of(dump.resolve()): {_step_of(dump.resolve().parent): dump}}
    ranks: dict[int | None, Steps] = {}
    for step in _subfolders(dump, _STEP) or [dump]:
        for folder in _processes(step):
            ranks.setdefault(_rank_of(folder), {})[_step_of(step.resolve())] = folder
    if not ranks:
        raise OpdiffError(f"{dump} is not an msProbe dump: it has no step*/rank*/dump.json.")
    if len(ranks) > 1 and None in ranks:
        raise OpdiffError(
            f"{dump} has steps with ranks and steps without, as two runs would leave. "
            "Name one step's folder."
        )
    return {rank: dict(sorted(steps.items())) for rank, steps in ranks.items()}


def _step_of(folder: Path) -> int:
    return int(found[1]) if (found := _STEP.fullmatch(folder.name)) else 0


def _rank_of(folder: Path) -> int | None:
    return int(found[1]) if (found := _PROCESS.fullmatch(folder.name)) and found[1] else None


def _processes(step: Path) -> list[Path]:
    folders = _subfolders(step, _PROCESS)
    ranked = [folder for folder in folders if _rank_of(folder) is not None]
    if len(folders) > 1 and not ranked:
        raise OpdiffError(
            f"{step} holds the dumps of {len(folders)} processes without a rank. "
            f"Name one, such as {folders[0]}."
        )
    return ranked or folders


def _subfolders(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    found = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))
    for path in found:
        _refuse_link(path)
    return [path for path in found if path.is_dir()]


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise OpdiffError(f"{path} is a link, and links in a dump are not followed. Copy it in.")


@contextlib.contextmanager
def _opened(path: Path, limit: int) -> Iterator[tuple[BinaryIO, int]]:
    _refuse_link(path)
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        raise OpdiffError(f"{path} is not a regular file.")
    if status.st_size > limit:
        raise OpdiffError(f"{path} is larger than {limit >> 20:,} MiB. Dump a smaller scope.")
    with os.fdopen(os.open(path, _CAREFULLY), "rb") as file:
        yield file, status.st_size


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not os.path.lexists(path):
        return {}
    with _opened(path, LARGEST_JSON) as (file, size):
        try:
            data = json.loads(file.read(size))  # which detects UTF-8, 16 or 32, and a BOM
        except UnicodeDecodeError as error:
            raise OpdiffError(
                f"{path} is not valid JSON: byte {error.start:,} is not {error.encoding}. "
                "Was it cut short, or saved in another encoding? Save it as UTF-8."
            ) from None
        except MemoryError:
            raise OpdiffError(f"{path} does not fit in memory. Dump a smaller scope.") from None
        except (ValueError, RecursionError) as error:
            raise OpdiffError(f"{path} is not valid JSON: {error}. Was it cut short?") from None
    if not isinstance(data, dict):
        raise OpdiffError(f"{path} is not msProbe's: it does not hold a JSON object.")
    return data


def read_tensor(
    folder: Path, name: str, dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor | None:
    """None if the file is absent: msProbe names some tensors that it cannot save."""
    if not name.isprintable() or name in ("", ".", "..") or "/" in name or "\\" in name:
        raise OpdiffError(f"{folder / 'dump.json'} names a tensor outside its folder: {name!r}.")
    # Not the dump's own `dump_data_dir`, which is an absolute path on another machine.
    path = folder / "dump_tensor_data" / name
    _refuse_link(path.parent)
    if not os.path.lexists(path):
        return None
    with _opened(path, LARGEST_TENSOR) as (file, size):
        try:
            tensor = _load(file, size)
        except Exception as error:  # unpickling raises every kind
            raise OpdiffError(
                f"{path} is damaged, or holds more than a plain tensor ({type(error).__name__}). "
                "To import the dump without its tensors, pass --statistics."
            ) from None
    if (tensor.dtype, tuple(tensor.shape)) != (dtype, shape):
        raise OpdiffError(
            f"{path} holds {tensor.dtype}{list(tensor.shape)}, but dump.json says "
            f"{dtype}{list(shape)}. Are they from different runs?"
        )
    return tensor


def _load(file: BinaryIO, size: int) -> torch.Tensor:
    """Nothing may take more memory than the file's own size accounts for."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    pickled = sum(member.file_size for member in members if member.filename.endswith(".pkl"))
    if sum(member.file_size for member in members) > size or pickled > _LARGEST_PICKLE:
        raise ValueError
    file.seek(0)
    with no_warnings():
        tensor = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise TypeError
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.nbytes > size:
        raise ValueError
    return tensor.detach().resolve_conj().resolve_neg().contiguous()
