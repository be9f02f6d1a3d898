"""Reads large tensors in place, since filling new memory costs more than comparing them does."""

import io
import mmap
import os
import weakref

import numpy as np

from opdiff._trace.schema import Bytes

_SMALLEST = 1 << 18
_WINDOW = 1 << 30  # each mapping holds a file descriptor, so tensors share them


class MappedFile:
    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._windows = weakref.WeakValueDictionary[tuple[int, int], mmap.mmap]()

    def view(self, position: int, size: int) -> Bytes | None:
        """None where the bytes should be read. Pages are given back once no one holds them."""
        if size < _SMALLEST or not hasattr(mmap, "MADV_DONTNEED"):
            return None
        length = os.fstat(self._file.fileno()).st_size
        if position + size > length:
            return None
        start = position // _WINDOW * _WINDOW
        stop = min(-(-(position + size) // _WINDOW) * _WINDOW, length)
        if (window := self._windows.get((start, stop))) is None:
            try:
                window = mmap.mmap(
                    self._file.fileno(), stop - start, access=mmap.ACCESS_COPY, offset=start
                )
            except (OSError, ValueError):  # some file systems cannot, nor a limited address space
                return None
            self._windows[start, stop] = window
        data = np.frombuffer(window, np.uint8, size, position - start)
        lead = position % mmap.PAGESIZE
        pages = position - start - lead, size + lead
        weakref.finalize(data, window.madvise, mmap.MADV_DONTNEED, *pages)
        return data
