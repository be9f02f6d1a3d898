"""Everything that a recording attaches to the process, and takes off again when it ends."""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opdiff._capture import autograd
from opdiff._capture.mode import RecordingMode, active_mode, is_tracing
from opdiff._capture.recorder import Recorder
from opdiff._capture.steps import mark_closure
from opdiff._errors import OpdiffError

_EAGER_USERS_OF_COMPILE = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")


@contextlib.contextmanager
def attached(recorder: Recorder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _follow_modules(recorder, stack)
        stack.enter_context(register_optimizer_step_pre_hook(mark_closure))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: recorder.end_step()))
        _follow_threads(recorder, stack)
        _refuse_compile(recorder, stack)
        stack.enter_context(RecordingMode(recorder, thread=0).pushed())
        yield


def _replace(stack: contextlib.ExitStack, owner: object, name: str, replacement: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)


def _sees_stand_ins() -> bool:
    """Under `vmap`, `grad` or `jit.trace`, a module's tensors are not those that ops get."""
    return bool(torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def _follow_modules(recorder: Recorder, stack: contextlib.ExitStack) -> None:
    def enter(module: nn.Module, _args: object) -> None:
        if torch.compiler.is_dynamo_compiling() or is_tracing() or not active_mode(recorder):
            return
        if (tensors := recorder.modules.enter(module)) and not _sees_stand_ins():
            recorder.label(tensors)

    def leave(module: nn.Module, _args: object, output: object) -> None:
        if torch.compiler.is_dynamo_compiling() or is_tracing():
            return
        mode = active_mode(recorder)
        left = recorder.modules.leave(module) if mode else None
        if mode and left and autograd.running_node() is None and not _sees_stand_ins():
            name = f"{left.path} output".lstrip()
            recorder.add_results(name, left.root, output, mode.thread)

    stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
    stack.enter_context(nn.modules.module.register_module_forward_hook(leave, always_call=True))


def _follow_threads(recorder: Recorder, stack: contextlib.ExitStack) -> None:
    """Number threads as they start, and pool tasks as they are submitted, whichever worker runs."""
    numbers = itertools.count(1)
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            recorder.note("unrecorded thread", {"name": thread.name})

    @functools.wraps(start)
    def recorded_start(thread: threading.Thread) -> None:
        if thread.ident is None and recorder.is_open:
            mode, run = RecordingMode(recorder, next(numbers)), thread.run

            def recorded_run() -> None:
                del thread.run  # no cycle keeps the thread and its arguments alive
                with mode.pushed():
                    run()

            thread.run = recorded_run  # type: ignore[method-assign]
        start(thread)

    @functools.wraps(submit)
    def recorded_submit(pool: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        number = next(numbers)

        def recorded_task() -> Any:
            if mode := active_mode(recorder):
                mode.thread = number
            return task(*args, **kwargs)

        return submit(pool, recorded_task)

    _replace(stack, threading.Thread, "start", recorded_start)
    _replace(stack, ThreadPoolExecutor, "submit", recorded_submit)


def _refuse_compile(recorder: Recorder, stack: contextlib.ExitStack) -> None:
    """Dynamo asks this function, on every call of a compiled one, whether to compile."""
    choose_callback = eval_frame._callback_from_stance

    def refuse(callback: Any) -> Any:
        chosen = choose_callback(callback)
        if callback is None or chosen is None or not active_mode(recorder):
            return chosen
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if caller.startswith(_EAGER_USERS_OF_COMPILE):
            return chosen
        # Also kept in the trace, in case the program catches the error and carries on.
        recorder.close("it reached torch.compile, which opdiff cannot record yet")
        recorder.failure = "the program calls torch.compile"
        recorder.refusal = OpdiffError(
            "This program calls a function or module made by torch.compile, which opdiff cannot "
            "record yet. To record it running eagerly, set TORCHDYNAMO_DISABLE=1."
        )
        raise recorder.refusal

    _replace(stack, eval_frame, "_callback_from_stance", refuse)
