"""Who does the work of a comparison: this process, forked ones, or those of torchrun."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from opdiff._findings import Finding

A_SECOND = 2e8  # of work, roughly, as a cost in elements
_MOST_BY_DEFAULT = 16
_MEMORY_EACH = 3 << 30  # a replay of the largest op that is taken whole


class Executor(Protocol):
    def map(self, work: Callable[[int], Any], costs: Sequence[float]) -> Generator[Any, None, None]:
        """The answer for each task's number, in order."""


@dataclass(frozen=True)
class Local:
    """Forks where the work is large: as many workers as torch has threads, unless told."""

    workers: int | None = None

    def map(self, work: Callable[[int], Any], costs: Sequence[float]) -> Generator[Any, None, None]:
        done, workers = 0, min(self._workers(sum(costs)), len(costs))
        if workers > 1:
            context = multiprocessing.get_context("fork")  # so they have the traces, and user's ops
            lifeline = os.pipe()
            pool = ProcessPoolExecutor(workers, context, _begin, (work, *lifeline))
            try:
                for answer in pool.map(_do, range(len(costs))):
                    done += 1
                    yield answer
            except (BrokenProcessPool, OSError):
                pass  # out of memory or processes, or a crash, which will then show itself here
            finally:
                for end in lifeline:
                    os.close(end)
                pool.shutdown(cancel_futures=True)
        yield from map(work, range(done, len(costs)))

    def _workers(self, cost: float) -> int:
        if sys.platform != "linux" or multiprocessing.current_process().daemon:
            return 1
        if self.workers:
            return self.workers
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        most = min(torch.get_num_threads(), _MOST_BY_DEFAULT, memory // _MEMORY_EACH)
        return most if cost >= A_SECOND else 1


@dataclass(frozen=True)
class Means:
    """How to judge. None of it changes a figure but `device`, and no verdict at all.

    Attributes:
        device: an accelerator for the heavy float64 arithmetic.
        first: stop at a culprit that nothing earlier can replace.
        announce: is told of such a culprit, where the comparison goes on.
    """

    executor: Executor = field(default_factory=Local)
    device: torch.device | None = None
    first: bool = False
    announce: Callable[[Finding], None] | None = None


BY_DEFAULT = Means()


_work: list[Callable[[int], Any]] = []
_between_tasks = threading.Lock()


def _begin(work: Callable[[int], Any], lifeline: int, parents_end: int) -> None:
    os.close(parents_end)
    _between_tasks.acquire()
    _work.append(work)
    torch.set_num_threads(1)  # the parent's threads do not exist here
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for fatal in (signal.SIGSEGV, signal.SIGFPE, signal.SIGILL, signal.SIGABRT):
        signal.signal(fatal, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()


def _end_with(lifeline: int) -> None:
    """Once the parent has died, or wants no more. Half an answer would hang its pool."""
    os.read(lifeline, 1)
    _between_tasks.acquire(timeout=5)
    os._exit(1)


def _do(task: int) -> Any:
    _between_tasks.release()
    try:
        return _work[-1](task)
    finally:
        _between_tasks.acquire()
