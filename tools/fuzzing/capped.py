"""Runs work in a forked process, under a cap on memory and time. For Linux."""

import contextlib
import io
import json
import math
import os
import re
import resource
import signal
import tempfile
import time
import traceback
from pathlib import Path

from opdiff import OpdiffError
from opdiff._check.replay import CannotReplay

MEMORY = 2 << 30  # beyond what the process has when it forks
SECONDS = 30  # of CPU time. A case is five commands, on tensors of up to 2**24 elements.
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
    (outcome,) = run_each_capped([work])
    if isinstance(outcome, ChildProcessError):
        raise outcome
    return outcome


def run_each_capped(works):
    """Yields each one's line of text, or a `ChildProcessError`.

    They share a process until one fails, since touching a forked heap costs more than a case.
    """
    while works:
        with tempfile.TemporaryFile("w+") as answers:
            if not (child := os.fork()):
                os._exit(_serve(works, answers))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            answers.seek(0)
            outcomes = [json.loads(line) for line in answers]
        if status:
            why = outcomes.pop() if status > 0 else f"killed by {signal.Signals(-status).name}"
            outcomes.append(ChildProcessError(why))
        yield from outcomes
        works = works[len(outcomes) :]


def _serve(works, answers):
    def stop(*_):
        raise OutOfTime

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, mapped + MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXCPU, stop)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    _note_failed_allocations()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for work in works:
        most = math.ceil(time.process_time()) + SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (most, resource.RLIM_INFINITY))
        signal.setitimer(signal.ITIMER_PROF, SECONDS + 3)  # for a kernel that never returns
        signal.alarm(30 * SECONDS)  # for a wait, which takes no CPU time
        text, status = _attempt(work, before)
        print(json.dumps(text), file=answers, flush=True)
        if status:
            return status
    return 0


def _attempt(work, memory_before):
    try:
        text = str(work())
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory_before
        if grown << 10 > MEMORY / 2:
            raise MemoryError(f"it took {grown >> 10} MiB")
        return text, 0
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "/opdiff/" in f.filename]
        places = " < ".join(
            f"{f.filename.split('/opdiff/')[-1]}:{f.lineno}" for f in frames[:-4:-1]
        )
        return f"{type(error).__name__} at {places}\n{error!s:.300}", 1
