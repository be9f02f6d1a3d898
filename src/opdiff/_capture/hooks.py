"""Everything that a recording attaches to the process, and takes off again when it ends."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from opdiff._capture import autograd
from opdiff._capture.compiled import dynamo
from opdiff._capture.compiled.calls import CallRecorder
from opdiff._capture.distributed.dispatch import Distributed
from opdiff._capture.launches import follow_launches
from opdiff._capture.mode import RecordingMode, active_mode
from opdiff._capture.patching import replace
from opdiff._capture.quiet import is_tracing, pushed
from opdiff._capture.recorder import Recorder
from opdiff._capture.steps import mark_closure

_NOTHING_COMPILED = (
    "no compiled graph ran: torch.compile was not called, found no tensor op, or ran eagerly"
)
_CACHED_ONLY = "graphs compiled before the recording cannot be looked into under this stance"
_HOOK_KEY = -1


@contextlib.contextmanager
def attached(recorder: Recorder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        recorder.distributed = Distributed(recorder, stack)
        stack.enter_context(recorder.anchored())
        _follow_modules(stack)
        dynamo.never_compile(RecordingMode.__torch_dispatch__)
        # A compiled `step` must run these hooks, not trace them.
        before, after = map(torch.compiler.disable, (mark_closure, lambda *_: _end_step(recorder)))
        stack.enter_context(register_optimizer_step_pre_hook(before))
        stack.enter_context(register_optimizer_step_post_hook(after))
        _follow_threads(recorder, stack)
        follow_launches(stack)
        _follow_compiled_code(recorder, stack)
        stack.enter_context(pushed(RecordingMode(recorder, thread=0)))
        yield


def _end_step(recorder: Recorder) -> None:
    if recorder.mirrors.exist and (mode := active_mode(recorder)):
        mode.write_back_weights()
    recorder.end_step()


def _sees_stand_ins() -> bool:
    """Under `vmap`, `grad` or `jit.trace`, a module's tensors are not those that ops get."""
    return bool(torch._C._are_functorch_transforms_active() or torch._C._is_tracing())


def _enter_module(module: nn.Module, _args: object) -> None:
    if torch.compiler.is_dynamo_compiling() or is_tracing() or not (mode := active_mode()):
        return
    if (tensors := mode.recorder.modules.enter(module)) and not _sees_stand_ins():
        mode.recorder.label(tensors)


def _leave_module(module: nn.Module, _args: object, output: object) -> None:
    if torch.compiler.is_dynamo_compiling() or is_tracing() or not (mode := active_mode()):
        return
    mode.recorder.distributed.label_again(module)
    left = mode.recorder.modules.leave(module)
    if left and autograd.running_node() is None and not _sees_stand_ins():
        name = f"{left.path} output".lstrip()
        mode.recorder.distributed.add_results(name, left.root, output, mode.thread)


def _follow_modules(stack: contextlib.ExitStack) -> None:
    """Under the same key in every recording, or Dynamo would compile again for each."""
    hooks: Any = nn.modules.module
    for table, entry in (
        (hooks._global_forward_pre_hooks, _enter_module),
        (hooks._global_forward_hooks, _leave_module),
        (hooks._global_forward_hooks_always_called, True),
    ):
        table[_HOOK_KEY] = entry
        stack.callback(table.pop, _HOOK_KEY, None)
    dynamo.never_compile(_enter_module)
    dynamo.never_compile(_leave_module)


def _follow_threads(recorder: Recorder, stack: contextlib.ExitStack) -> None:
    """Number threads as they start, and pool tasks as they are submitted, whichever worker runs."""
    numbers = itertools.count(1)
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit
    for thread in threading.enumerate():
        # A progress bar's monitor runs no ops, and nearly every Hugging Face script has one.
        if thread is not threading.current_thread() and type(thread).__module__ != "tqdm._monitor":
            recorder.note("unrecorded thread", {"name": thread.name})

    @functools.wraps(start)
    def recorded_start(thread: threading.Thread) -> None:
        if thread.ident is None and recorder.is_open:
            mode, run = RecordingMode(recorder, next(numbers)), thread.run

            def recorded_run() -> None:
                del thread.run  # no cycle keeps the thread and its arguments alive
                with pushed(mode):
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

    replace(stack, threading.Thread, "start", recorded_start)
    replace(stack, ThreadPoolExecutor, "submit", recorded_submit)


def _follow_compiled_code(recorder: Recorder, stack: contextlib.ExitStack) -> None:
    entries: set[bool] = set()

    def say_what_was_missed() -> None:
        if False in entries:
            recorder.note("doubt", {"text": _CACHED_ONLY})
        elif (entries or recorder.expects_graphs) and not recorder.graph_calls:
            recorder.note("doubt", {"text": _NOTHING_COMPILED})

    stack.enter_context(dynamo.watching(CallRecorder(), entries.add))
    stack.callback(say_what_was_missed)
