"""Spreads numpy and hashing work over as many threads as torch may use."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")
_LEAST_EACH = 2  # items that make a thread worth starting


def across_cores(work: Callable[[_Item], _Answer], items: Sequence[_Item]) -> list[_Answer]:
    """In order. Keep torch's kernels out of `work`, since they start threads of their own."""
    if len(items) < 2 * _LEAST_EACH or torch.get_num_threads() == 1:
        return list(map(work, items))
    # A pool that outlived the call would hang in a forked child.
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), len(items) // _LEAST_EACH))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The order of a sum, and so its last bits, would depend on the number of threads."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
