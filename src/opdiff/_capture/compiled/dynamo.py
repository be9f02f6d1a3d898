"""Stands between Dynamo and its backend, to see each graph and each call of one."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx
from torch._dynamo import eval_frame, output_graph

from opdiff._capture.compiled import inductor
from opdiff._capture.compiled.graphs import Backend, Graph, backend_name, duplicate
from opdiff._capture.mode import muted
from opdiff._capture.patching import hide_global_hooks, replace

Compiled = Callable[..., Any]

# `cond` and its kin use Dynamo only to find what their functions close over.
_EAGER_USERS_OF_COMPILE = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")
_IS_OLD = torch.__version__ < "2.9"
_WRAPPED = "_torchdynamo_orig_callable" if _IS_OLD else "_torchdynamo_orig_backend"


class Observer(Protocol):
    def is_watching(self) -> bool:
        """Whether a graph that this thread calls now is of interest."""

    def needs(self, graph: Graph) -> bool:
        """Whether it will ever call the compiled code. If not, nothing is compiled."""

    def call(self, graph: Graph, compiled: Compiled, arguments: Sequence[Any]) -> Any:
        """Stands for `compiled(*arguments)`. Graphs outlive an observer, so it must hold none."""


@dataclass(frozen=True)
class _Watched:
    """Dynamo caches by backend. Under this name, watched and plain graphs never stand in for each
    other, so a function that is already warm compiles again, and is as it was afterwards."""

    backend: Any

    def __call__(self) -> None:
        """Dynamo insists on a callable."""


class _Thread(threading.local):
    is_watched = False


_thread = _Thread()
_forced_backend: list[str] = []
_held: dict[int, _Watched] = {}


def _innermost(callback: Any) -> Any:
    while hasattr(callback, _WRAPPED):
        callback = getattr(callback, _WRAPPED)
    return callback


def _is_for_a_higher_order_op() -> bool:
    """Called from a replacement of `_callback_from_stance`."""
    frames = (sys._getframe(depth) for depth in range(2, 8))
    with contextlib.suppress(ValueError):
        names = (frame.f_globals.get("__name__", "") for frame in frames)
        caller = next((n for n in names if n not in (__name__, eval_frame.__name__)), "")
        return str(caller).startswith(_EAGER_USERS_OF_COMPILE)
    return False


@contextlib.contextmanager
def watching(
    observer: Observer, on_entry: Callable[[bool], None] = lambda _can_watch: None
) -> Iterator[None]:
    """`on_entry` hears of each call of a compiled function, and whether its graphs can be seen."""
    choose_callback = eval_frame._callback_from_stance
    call_backend = output_graph.OutputGraph.call_user_compiler
    tapping = threading.Lock()

    def watched_callback(callback: Any) -> Any:
        chosen: Any = choose_callback(callback)
        # Even where no one looks, as in a checkpoint's rerun, which must get the same graph.
        if callback is None or chosen is None or _is_for_a_higher_order_op():
            return chosen
        if observer.is_watching():
            on_entry(chosen is not False)  # False runs whatever is cached, and compiles nothing
        if chosen is False:
            return chosen

        def convert_frame(*args: Any, **kwargs: Any) -> Any:
            outer, _thread.is_watched = _thread.is_watched, True
            try:
                with muted():
                    return chosen(*args, **kwargs)
            finally:
                _thread.is_watched = outer

        watched = _Watched(_innermost(chosen))
        if _IS_OLD:  # its cache does not keep a backend alive
            watched = _held.setdefault(id(watched.backend), watched)
        setattr(convert_frame, _WRAPPED, watched)
        return convert_frame

    def call_watched_backend(output: Any, module: fx.GraphModule, *examples: Any) -> Any:
        if not _thread.is_watched:
            return call_backend(output, module, *examples)
        if tapping.acquire(blocking=False):  # only now, since Inductor is slow to import
            with contextlib.suppress(AttributeError, ImportError):  # the report will say so
                stack.enter_context(inductor.tapped())
        if _forced_backend and backend_name(_innermost(output.compiler_fn)) != _forced_backend[-1]:
            output.compiler_fn = _find_backend(_forced_backend[-1])
        _thread.is_watched = False  # the backend may itself use Dynamo
        try:
            graph = graph_for(module, _innermost(output.compiler_fn))
            return watch(graph, lambda: call_backend(output, module, *examples), observer)
        finally:
            _thread.is_watched = True

    with contextlib.ExitStack() as stack:
        replace(stack, eval_frame, "_callback_from_stance", watched_callback)
        replace(stack, output_graph.OutputGraph, "call_user_compiler", call_watched_backend)
        hide_global_hooks(stack)
        yield


class UnknownBackend(BaseException):
    """No `Exception`, which Dynamo would wrap and the program might catch."""


def _find_backend(name: str) -> Backend:
    if name not in torch.compiler.list_backends(exclude_tags=()):
        raise UnknownBackend(name)

    def backend(module: fx.GraphModule, examples: list[Any]) -> Any:
        return torch._dynamo.lookup_backend(name)(module, examples)

    backend.__name__ = name
    return backend


def graph_for(module: fx.GraphModule, backend: Any) -> Graph:
    settings = getattr(backend, "config", None)
    options = {
        name: setting
        for name, setting in (settings.items() if isinstance(settings, dict) else ())
        if isinstance(setting, int | str)
    }
    return Graph(duplicate(module), backend, backend_name(backend), options)


def watch(graph: Graph, compile_graph: Callable[[], Compiled], observer: Observer) -> Compiled:
    """Compile now, past the caches, whose code has no taps."""
    from torch._functorch import config

    before = inductor.thread.compiled
    with config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        compiled = compile_graph() if observer.needs(graph) else graph.module.forward
    graph.uses_inductor = inductor.thread.compiled > before or graph.name == "inductor"

    def call(*arguments: Any) -> Any:
        if not observer.is_watching():
            return compiled(*arguments)
        graph.calls += 1
        return observer.call(graph, compiled, arguments)

    return call


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    """Whatever stance the program takes, and under `fullgraph=True` too."""
    choose_callback = eval_frame._callback_from_stance
    stance = dataclasses.replace(eval_frame._stance, stance="force_eager")

    def no_callback(callback: Any) -> Any:
        return callback if _is_for_a_higher_order_op() else choose_callback(callback)

    with contextlib.ExitStack() as stack:
        replace(stack, eval_frame, "_stance", stance)
        replace(stack, eval_frame, "_callback_from_stance", no_callback)
        replace(stack, torch._dynamo.decorators, "_set_stance", lambda _wanted: stance)
        yield


@contextlib.contextmanager
def compiling_with(name: str) -> Iterator[None]:
    """Every watched graph goes to this backend, whichever the program asks for."""
    _forced_backend.append(name)
    try:
        yield
    finally:
        _forced_backend.pop()


def eager_random_numbers() -> contextlib.AbstractContextManager[Any]:
    """Inductor calls eager's random ops, where it would otherwise fuse a generator of its own."""
    from torch._inductor import config

    return config.patch(fallback_random=True)  # type: ignore[no-any-return]


def never_compile(function: Callable[..., Any]) -> None:
    """Dynamo may still inline it, but where it is called as a frame of its own, it just runs."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy

    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, skip)  # type: ignore[attr-defined]
