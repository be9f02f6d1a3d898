"""Writes to a file in the order given, without making the program wait for large writes."""

import _thread
import io
import mmap
import os
import time
from queue import SimpleQueue
from typing import Any

_SLOT, _MOST_SLOTS = 2 << 20, 32
_SMALLEST_QUEUED = 1 << 18
_PAGE = mmap.PAGESIZE
# Going round the page cache saves a copy, and leaves the program's own files in it. A disk that
# has been slower than this, in bytes a second, for this many seconds, needs the cache.
_SLOWEST_DIRECT, _TRIAL = 5e8, 0.25


def write_at(file: io.FileIO, position: int, data: Any) -> None:
    remaining = memoryview(data).cast("B")
    file.seek(position)
    while remaining:
        remaining = remaining[file.write(remaining) :]


class Spool:
    """After a write has failed, none is made, and each call raises its error."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._jobs: SimpleQueue[tuple[int, memoryview, mmap.mmap | None] | None] | None = None
        self._free: SimpleQueue[mmap.mmap] = SimpleQueue()
        self._running = _thread.allocate_lock()
        self._slots = 0
        self._error: Exception | None = None
        self._goes_direct = hasattr(os, "O_DIRECT")
        self._seconds_in_hand = _TRIAL

    def write(self, position: int, data: Any) -> None:
        """`data` is copied, so it may change as soon as this returns."""
        if self._error:
            raise self._error
        remaining = memoryview(data).cast("B")
        if len(remaining) >= _SMALLEST_QUEUED and self._jobs is None:
            self._start()
        if self._jobs is None:
            write_at(self._file, position, remaining)
        elif len(remaining) < _SMALLEST_QUEUED:
            self._jobs.put((position, memoryview(bytes(remaining)), None))
        else:
            while remaining:
                slot, lead = self._slot(), position % _PAGE  # a page of the file is one in memory
                piece = memoryview(slot)[lead : lead + len(remaining)]
                piece[:], remaining = remaining[: len(piece)], remaining[len(piece) :]
                self._jobs.put((position, piece, slot))
                position += len(piece)

    def _wait(self) -> None:
        """Until no write is under way. The thread then ends."""
        if self._jobs is not None:
            self._jobs.put(None)
            with self._running:
                self._jobs = None

    def drain(self) -> None:
        self._wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._wait()
        self._free, self._slots = SimpleQueue(), 0

    def _start(self) -> None:
        """Not through `threading`, whose threads are the program's: it sees them, and we record."""
        jobs: Any = SimpleQueue()
        self._running.acquire()
        try:
            _thread.start_new_thread(self._work, (jobs,))
            self._jobs = jobs
        except RuntimeError:  # there is a limit on threads, or Python is exiting
            self._running.release()

    def _slot(self) -> mmap.mmap:
        if self._free.empty() and self._slots < _MOST_SLOTS:
            self._slots += 1
            return mmap.mmap(-1, _SLOT)  # shared, which makes a direct write safe from a fork
        return self._free.get()

    def _work(self, jobs: Any) -> None:
        for position, data, slot in iter(jobs.get, None):
            try:
                if not self._error:
                    (write_at if slot is None else self._write_pages)(self._file, position, data)
            except Exception as error:
                self._error = error
            if slot is not None:
                self._free.put(slot)
        self._running.release()

    def _write_pages(self, file: io.FileIO, position: int, data: memoryview) -> None:
        head = min(-position % _PAGE, len(data))
        whole = (len(data) - head) // _PAGE * _PAGE
        write_at(file, position, data[:head])
        if whole and self._goes_direct:
            head += self._write_direct(position + head, data[head : head + whole])
        write_at(file, position + head, data[head:])

    def _write_direct(self, position: int, pages: memoryview) -> int:
        """The bytes written. The ordinary write of the rest says what is wrong, if anything is."""
        import fcntl

        flags, start = fcntl.fcntl(self._file, fcntl.F_GETFL), time.perf_counter()
        try:
            fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT)
            count = os.pwrite(self._file.fileno(), pages, position)
        except OSError:  # not every file system can
            self._goes_direct = False
            return 0
        finally:
            fcntl.fcntl(self._file, fcntl.F_SETFL, flags)
        self._seconds_in_hand += count / _SLOWEST_DIRECT - (time.perf_counter() - start)
        self._goes_direct = self._seconds_in_hand > 0
        return count
