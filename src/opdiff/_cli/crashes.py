"""The last guard against a forged trace: a kernel that crashes on it ends in an error."""

import contextlib
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NoReturn

from opdiff._printable import printable


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Only for commands that run no program of the user's, whose crashes are its own."""
    from opdiff._trace.faults import Trap

    fatal = (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
    with contextlib.ExitStack() as stack:
        for number in fatal if os.name == "posix" else ():
            trap = Trap(number, functools.partial(_give_up, number))
            trap.set()
            stack.callback(trap.lift)
        yield


def _give_up(number: signal.Signals) -> NoReturn:
    """Memory may be corrupt, so nothing is unwound or flushed."""
    from opdiff._trace import Op

    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    op = next((op for f, _ in frames if isinstance(op := f.f_locals.get("op"), Op)), None)
    where = f" at op {op.index:,} ({printable(op.name)})" if op else ""
    message = (
        f"opdiff: error: a kernel crashed with {number.name}{where}. The trace may be forged or "
        "damaged. If you recorded it yourself, the kernel has a bug.\n"
    )
    os.write(2, message.encode(errors="replace"))
    os._exit(2)
