"""Runs work in a forked process, under a cap on memory and time. For Linux."""

import contextlib
import io
import os
import re
import resource
import signal
import tempfile
import traceback
from pathlib import Path

from opdiff import OpdiffError
from opdiff._check.replay import CannotReplay

MEMORY = 2 << 30  # beyond what the process has when it forks
SECONDS = 10
REFUSED = "refused"


class OutOfTime(BaseException):
    pass


def _note_failed_allocations():
    """Replay turns any error into a reason for skipping the op, which would hide them."""

    def create(self, reason):
        Exception.__init__(self, reason)
        print(reason)

    CannotReplay.__init__ = create


def status_of(work):
    """Its exit status, or REFUSED. An allocation that failed and was passed over is a bug."""
    status, printed = 0, io.BytesIO()
    output = io.TextIOWrapper(printed, "utf-8", "backslashreplace", write_through=True)
    with contextlib.redirect_stdout(output):
        try:
            work()
        except OpdiffError as error:
            status = REFUSED
            print(error)
        except SystemExit as request:
            status = request.code
    if failed := re.search(b"allocate memory.*|MemoryError.*|bad_alloc", printed.getvalue()):
        raise MemoryError(failed[0])
    return status


def run_capped(work):
    """Returns what `work` returned, a line of text, or else raises `ChildProcessError`."""
    with tempfile.TemporaryFile("w+", errors="backslashreplace") as answer:
        if not (child := os.fork()):
            os._exit(_serve(work, answer))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        answer.seek(0)
        if status:
            raise ChildProcessError(answer.read() or f"killed by {signal.Signals(-status).name}")
        return answer.read()


def _serve(work, answer):
    def stop(*_):
        raise OutOfTime

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, mapped + MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXCPU, stop)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(20 * SECONDS)  # for a wait, which takes no CPU time
    _note_failed_allocations()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        text, status = str(work()), 0
        if (
            grown := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        ) << 10 > MEMORY / 2:
            raise MemoryError(f"it took {grown >> 10} MiB")
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "/opdiff/" in f.filename]
        places = " < ".join(
            f"{f.filename.split('/opdiff/')[-1]}:{f.lineno}" for f in frames[:-4:-1]
        )
        text, status = f"{type(error).__name__} at {places}\n{error!s:.300}", 1
    answer.write(text)
    answer.flush()
    return status
