"""Answers the signals that a faulting instruction raises, such as SIGBUS and SIGSEGV.

The `signal` module cannot: its handlers run once the instruction is over, which it never is.
"""

import ctypes
from collections.abc import Callable

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_SIGACTION_BYTES = 256  # more than the struct has on any system. All zeros is the default action.


class Trap:
    """`mend` says whether the instruction may run again. If not, it does under the old handler."""

    def __init__(self, number: int, mend: Callable[[], bool]) -> None:
        self._number, self._libc = number, ctypes.CDLL(None)
        self._libc.signal.restype = ctypes.c_void_p
        self._handler = _Handler(lambda _: None if mend() else self.lift())
        self._previous = ctypes.create_string_buffer(_SIGACTION_BYTES)

    def set(self) -> None:
        """Harmless to repeat. Keep the trap alive until it is lifted."""
        found = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._libc.sigaction(self._number, None, found)
        own = ctypes.cast(self._handler, ctypes.c_void_p).value
        if self._libc.signal(self._number, self._handler) != own:
            self._previous = found

    def lift(self) -> None:
        self._libc.sigaction(self._number, self._previous, None)
        ctypes.memset(self._previous, 0, _SIGACTION_BYTES)  # the old one may hand the signal back
