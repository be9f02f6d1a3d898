"""Names goldens, and moves files so that a crash never leaves half of one."""

import os
import re
import shutil
import tempfile
import uuid
import zlib
from pathlib import Path

_LONGEST = 80
NAME_MARK = "+"


def safe_name(text: str) -> str:
    """Valid on every file system. A checksum keeps apart texts that would fall together.

    That includes those that differ only in case, as they would on macOS and Windows.
    """
    kept = re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:_LONGEST]
    if kept == text.lower() == text:
        return text
    return f"{kept}~{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def stem_of(names: list[str]) -> str:
    """For a test, from the names of its classes and then its own, such as `test_step[fp16]`."""
    plain, is_parametrised, parameters = ".".join(names).partition("[")
    if not re.fullmatch(rf"[A-Za-z0-9_.]{{1,{_LONGEST}}}", plain):
        return safe_name(".".join(names))
    return f"{plain}-{safe_name(parameters.removesuffix(']'))}" if is_parametrised else plain


def replace_atomically(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with source.open("rb") as old, partial.open("xb") as new:
            shutil.copyfileobj(old, new)
            new.flush()
            os.fsync(new.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def keep_candidate(live: Path, target: Path | None, name: str) -> Path:
    target = target or Path(tempfile.mkdtemp(prefix="opdiff-"), name)
    if target.is_dir():
        raise IsADirectoryError(21, f"{target} is a folder")
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        (target.parent / ".gitignore").write_text("*\n")
    target.unlink(missing_ok=True)
    shutil.move(live, target)
    return target
