"""Decides whether a tensor is stored or only sketched: by level, zoom window and size limit."""

import contextlib
import math
import re
import shutil
import warnings
from pathlib import Path

from opdiff._capture.ranks import current_rank
from opdiff._errors import OpdiffError
from opdiff._trace.filters import Numbers
from opdiff._trace.sketches import LARGEST_WHOLE
from opdiff._trace.writer import TraceWriter

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_SMALLEST_LIMIT = 10**6
_FOR_TENSORS, _FOR_ROWS = 0.8, 0.9  # shares of the limit. The rest is for the last block's rows.
_BYTES_PER_OP_AT_MOST = 40_000  # with a wide margin, so that a block is a small part of the limit
_BYTES_BETWEEN_CHECKS = 64 << 20


def parse_size(given: int | float | str | None) -> int | None:
    """Bytes, or text such as `500MB` and `2.5 GiB`."""
    if given is None:
        return None
    size = given
    if isinstance(given, str) and (found := _SIZE.fullmatch(given.strip())):
        power = " kmgt".index((found[2] or " ").lower())
        size = float(found[1]) * (1024 if found[3] else 1000) ** power
    if isinstance(size, bool) or not (isinstance(size, int | float) and math.isfinite(size)):
        raise OpdiffError(f"A size is written like 500MB or 20GB, not {given!r}.")
    if size < _SMALLEST_LIMIT:
        raise OpdiffError(f"The size limit must be at least 1MB, not {given!r}.")
    return int(size)


def shown_size(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 4)
    return f"{size / 1000**power:.3g} {('bytes', 'KB', 'MB', 'GB', 'TB')[power]}"


class Storing:
    """Other programs use the disk too, so the limit shrinks with the free space."""

    def __init__(
        self, writer: TraceWriter, path: Path, level: str, limit: int | None, zoom: Numbers | None
    ) -> None:
        self.level = level
        self._writer, self._folder, self.zoom = writer, path.absolute().parent, zoom
        self._position = 0
        self.keeps_all = level == "full" or (zoom is not None and 0 in zoom)
        free = self._free_space()
        self._sharers = max(own.world_size, 1) if (own := current_rank()) else 1
        self._reserve = free / 20
        self._wanted = limit or free / 2 / self._sharers
        self._limit = self._room = self._next_check = 0.0
        self.is_exhausted()

    def keeps(self, size: int) -> bool:
        """Whether a storage of this size, which is about to be recorded, is to be stored."""
        if size <= LARGEST_WHOLE:
            return True
        if self.keeps_all:
            self._room -= size  # at worst, since equal contents are stored once
            if self._room < 0:
                self._room = _FOR_TENSORS * self._limit - self._writer.size - size
            if self._room < 0:
                self._fall_back()
        return self.keeps_all

    def count_op(self) -> None:
        self._position += 1
        self.keeps_all = self.zoom is not None and self._position in self.zoom

    def is_exhausted(self) -> bool:
        """Whether there is no room even for sketches. Ask after each block."""
        used = self._writer.size
        if used >= self._next_check:
            spare = (self._free_space() - self._reserve) / self._sharers
            self._limit = max(min(self._wanted, self._writer.written + spare), 0)
            self._next_check = used + min(_BYTES_BETWEEN_CHECKS, self._limit / 20)
            self._writer.limit_blocks(int(min(self._limit / _BYTES_PER_OP_AT_MOST, 1 << 30)))
        self._room = _FOR_TENSORS * self._limit - used
        return used > _FOR_ROWS * self._limit

    @property
    def limit(self) -> str:
        return f"its size limit of {shown_size(self._limit)}"

    def _fall_back(self) -> None:
        self.level, self.keeps_all, self.zoom = "sketch", False, None
        self._writer.allow_sketches()
        text = (
            f"A trace came near {self.limit} at op {self._writer.op_count:,}, and holds only "
            "sketches from there on"
        )
        self._writer.note("remark", {"text": text})
        warn(f"opdiff: {text}. To change the limit, pass --max-size (max_size= in Python).")

    def _free_space(self) -> float:
        """Some network file systems give no figure, or zero for everything."""
        with contextlib.suppress(OSError):
            if (usage := shutil.disk_usage(self._folder)).total:
                return usage.free
        return 1 << 62


def warn(text: str) -> None:
    """It has no source line. A program that turns warnings into errors must not die of it."""
    try:
        warnings.warn_explicit(text, RuntimeWarning, "<opdiff>", 0, module=__name__)
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, "<opdiff>", 0)
