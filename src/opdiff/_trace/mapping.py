"""Reads large tensors in place, since filling new memory costs more than comparing them does."""

import ctypes
import functools
import io
import mmap
import os
import signal
import weakref

import numpy as np

from opdiff._trace.faults import Trap
from opdiff._trace.schema import Bytes

_SMALLEST = 1 << 18
_WINDOW = 1 << 30  # each mapping holds a file descriptor, so tensors share them
_MAP_FIXED = 0x10


class _Window(mmap.mmap):
    """A part of the file, up to `stop`. Touching it past the file's end raises SIGBUS."""

    stop: int

    def blank(self) -> bool:
        """Puts zeros in its place, so that a kernel which is reading it can finish."""
        address = ctypes.c_void_p(np.frombuffer(self, np.uint8).ctypes.data)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        size, offset = ctypes.c_size_t(len(self)), ctypes.c_int64(0)
        return bool(ctypes.CDLL(None).mmap(address, size, access, flags, -1, offset) != -1)


class MappedFile:
    """What was read from it means nothing once it `was_cut`."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._windows = weakref.WeakValueDictionary[tuple[int, int], _Window]()
        self._reach = 0

    def was_cut(self) -> bool:
        return bool(self._reach) and os.fstat(self._file.fileno()).st_size < self._reach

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
                window = _Window(
                    self._file.fileno(), stop - start, access=mmap.ACCESS_COPY, offset=start
                )
            except (OSError, ValueError):  # some file systems cannot, nor a limited address space
                return None
            self._windows[start, stop], window.stop, _owners[window] = window, stop, self
            _trap().set()
        self._reach = max(self._reach, position + size)
        data = np.frombuffer(window, np.uint8, size, position - start)
        lead = position % mmap.PAGESIZE
        pages = position - start - lead, size + lead
        weakref.finalize(data, window.madvise, mmap.MADV_DONTNEED, *pages)
        return data


_owners = weakref.WeakKeyDictionary[_Window, MappedFile]()


def _blank_cut_windows() -> bool:
    cut = [window for window in list(_owners) if window.size() < window.stop]
    for window in cut:
        _owners[window]._reach = 1 << 63  # even if the file grows again
    return bool(cut) and all(window.blank() for window in cut)


@functools.cache
def _trap() -> Trap:
    return Trap(signal.SIGBUS, _blank_cut_windows)
