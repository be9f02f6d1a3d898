"""Answers a question about a model in a forked process, as it was before it went to its target.

The answer is thus the same for every device, dtype and compiler, on any machine. Whatever the
model does there to its buffers, caches or random state stays there.
"""

import json
import os
import signal
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from opdiff._capture.compiled.dynamo import running_eagerly
from opdiff._capture.quiet import QuietMode
from opdiff._quiet import no_warnings

# Counted and not timed, so that a slow machine gives the same answer. It comes to a few seconds.
_MOST_ELEMENTS = 1 << 30
_FLOPS_AN_ELEMENT = 64  # what a matmul does in the time of one elementwise step
_SECONDS = 300  # for a lock that the fork left held

Answer = bool | str  # or why there is none


class _TooLarge(Exception):
    pass


class _Metered(QuietMode):
    spent = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not getattr(func, "is_view", False):
            self.spent += sum(t.numel() for t in tree_leaves(args) if isinstance(t, Tensor))
        if self.spent > _MOST_ELEMENTS:
            raise _TooLarge
        result = func(*args, **(kwargs or {}))
        if flops := flop_registry.get(getattr(func, "overloadpacket", None)):
            self.spent += flops(*args, **(kwargs or {}), out_val=result) // _FLOPS_AN_ELEMENT
        return result


def rehearsed(question: Callable[[], bool]) -> Answer:
    if not hasattr(os, "fork"):
        return "this system cannot fork"
    reading, writing = os.pipe()
    with no_warnings():  # about threads, of which the child uses none
        if not (child := os.fork()):
            _serve(question, writing)
    os.close(writing)
    try:
        answer: Answer = json.loads(os.read(reading, 4096) or '"its process was killed"')
        return answer
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _serve(question: Callable[[], bool], writing: int) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
        os.write(writing, json.dumps(_answer(question)).encode())
    finally:
        os._exit(0)


def _answer(question: Callable[[], bool]) -> Answer:
    try:
        with running_eagerly(), _Metered():  # type: ignore[no-untyped-call]
            return question()
    except _TooLarge:
        return "the model is too large"
    except Exception as error:
        return f"on the CPU it raised {type(error).__name__}"
