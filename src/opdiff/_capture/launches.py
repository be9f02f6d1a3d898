"""Records each launch of a Triton kernel as one op. Every hook into Triton is here."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opdiff._capture.compiled.dynamo import never_compile
from opdiff._capture.mode import active_mode, muted
from opdiff._capture.quiet import is_tracing
from opdiff._capture.signatures import Signature
from opdiff._trace.schema import LAUNCH


def follow_launches(stack: contextlib.ExitStack) -> None:
    """Dynamo has imported Triton by now, wherever it is installed."""
    try:
        base = importlib.import_module("triton.runtime.jit").KernelInterface
    except Exception:  # it is absent, or broken in a way that the program may never notice
        return

    def follow(kind: Any) -> None:
        if "run" in vars(kind):
            kind.run = _recorded(vars(kind)["run"])
            stack.callback(_restore, kind, kind.run)

    def follow_new(kind: Any, /, **options: Any) -> None:  # the interpreter, or a library's tuner
        super(base, kind).__init_subclass__(**options)
        follow(kind)

    for kind in dict.fromkeys(_descendants(base)):
        follow(kind)
    base.__init_subclass__ = classmethod(follow_new)
    stack.callback(delattr, base, "__init_subclass__")


def _restore(kind: Any, launch: Any) -> None:
    """Unless a library has wrapped it meanwhile, as flash-linear-attention does on import."""
    if kind.run is launch:
        kind.run = launch.__wrapped__


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _recorded(run: Callable[..., Any]) -> Callable[..., Any]:
    """Only the outermost `run` has a mode, so an autotuner's trials are part of its one launch."""

    @functools.wraps(run)
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or is_tracing() or (mode := active_mode()) is None:
            return run(kernel, *args, **kwargs)
        recorder, function = mode.recorder, kernel
        while not inspect.isfunction(function) and hasattr(function, "fn"):
            function = function.fn
        signature, names = _described(function)
        # Options such as `num_warps` say how to compute, and are no parameters of the kernel.
        given = dict(zip(names, args, strict=False)) | kwargs
        arguments = {name: _plain(given[name]) for name in names if name in given}
        with muted():
            call = recorder.begin(signature, arguments, mode.thread, None)
            raised = True
            try:
                result = run(kernel, *args, **kwargs)
                raised = False
            finally:
                recorder.finish_launch(call, raised)
        return result

    never_compile(launch)
    return launch


@functools.lru_cache(1024)
def _described(function: Any) -> tuple[Signature, tuple[str, ...]]:
    name = getattr(function, "__name__", type(function).__name__)
    names = tuple(inspect.signature(function).parameters) if callable(function) else ()
    return Signature(LAUNCH + name, kind="opaque", may_draw=False), names


def _plain(item: Any) -> Any:
    if isinstance(item, tuple | list):
        return [_plain(each) for each in item]
    if not type(item).__module__.startswith("triton."):
        return item
    if isinstance(base := getattr(item, "base", None), torch.Tensor):  # a descriptor or a wrapper
        return base
    if type(item).__name__ == "constexpr":
        return _plain(item.value)
    return getattr(item, "__name__", None) or getattr(item, "name", item)  # a function or a dtype
