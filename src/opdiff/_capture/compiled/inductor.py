"""Taps the buffers that Inductor's kernels write, from its Python wrapper. No kernel changes."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from opdiff._capture.compiled.origins import Origin, origin_of
from opdiff._capture.patching import replace

_TAP = "_opdiff_tap"
_TAP_LINE = re.compile(rf"{_TAP}\((\d+), (\w+)\)")
_DEFINITION = re.compile(r"^(\w+) = async_compile\.\w+\(.*?r?'''(.*?)'''", re.MULTILINE | re.DOTALL)
_LAUNCH = re.compile(r"^\s*(?:\w+ = )?((?:extern_kernels|torch\.ops|aten)\.[\w.]+|\w+)(?:\.run)?\(")


class Buffer(NamedTuple):
    """`source` is the generated kernel. A library's has only a name."""

    name: str
    origin: Origin
    kernel: str = ""
    source: str = ""


Listener = Callable[[Buffer, Tensor], None]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.compiled = 0
        self.may_tap = False


thread = _Thread()


class _Taps:
    """Those of one generated module."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.waiting: list[Any] = []

    def __call__(self, number: int, tensor: object) -> None:
        if thread.listener and isinstance(tensor, Tensor):
            thread.listener(self.buffers[number], tensor)

    def write(self, lowering: Any, scheduler: Any) -> None:
        """Called once the waiting buffers' kernels are launched, and before any is freed."""
        wrapper = lowering.wrapper_code
        real_names = scheduler.mutation_real_name
        # Of several writes to one variable, only the last can still be seen.
        latest = {real_names.get(b.get_name(), b.get_name()): b for b in self.waiting}
        for variable, buffer in latest.items():
            name = buffer.get_name()
            node = buffer.node.get_origin_node() or max(buffer.node.origins, default=None)
            is_gone = name in lowering.removed_buffers or variable in wrapper.freed
            if node is not None and not is_gone and variable.isidentifier():
                wrapper.writeline(f"try: {_TAP}({len(self.buffers)}, {variable})")
                wrapper.writeline("except NameError: pass")  # it lives only inside a kernel
                self.buffers.append(Buffer(variable, origin_of(node)))
        self.waiting.clear()

    def find_kernels(self, code: str) -> None:
        sources = dict(_DEFINITION.findall(code))
        latest = ""
        for line in code.splitlines():
            if tap := _TAP_LINE.search(line):
                found = self.buffers[int(tap[1])]
                source = sources.get(latest, "").strip()
                self.buffers[int(tap[1])] = found._replace(kernel=latest, source=source)
            elif (launch := _LAUNCH.match(line)) and (launch[1] in sources or "." in launch[1]):
                latest = launch[1]


def _taps_being_written() -> _Taps | None:
    from torch._inductor.virtualized import V

    return vars(V.graph).get(_TAP)  # a subgraph, such as a branch of `cond`, has none


@contextlib.contextmanager
def tapped() -> Iterator[None]:
    """Raises `AttributeError` or `ImportError` if this torch has moved what it hooks."""
    from torch._inductor import compile_fx, config, graph, scheduler
    from torch._inductor.virtualized import V

    compile_graph, generate = compile_fx._compile_fx_inner, graph.GraphLowering.compile_to_module
    mark_run, free_buffers = scheduler.BaseSchedulerNode.mark_run, scheduler.Scheduler.free_buffers

    @functools.wraps(compile_graph)
    def compile_afresh(*args: Any, **kwargs: Any) -> Any:
        thread.compiled += 1
        # A CUDA graph replays its kernels without the wrapper.
        outer, thread.may_tap = thread.may_tap, not kwargs.get("cudagraphs")
        try:
            with config.patch(fx_graph_cache=False, fx_graph_remote_cache=False):
                return compile_graph(*args, **kwargs)
        finally:
            thread.may_tap = outer

    def generate_with_taps(lowering: Any) -> Any:
        if not thread.may_tap or lowering.cpp_wrapper or getattr(lowering, "fx_wrapper", False):
            return generate(lowering)
        setattr(lowering, _TAP, taps := _Taps())
        thread.may_tap = False  # not in the modules that autotuning generates meanwhile
        try:
            module = generate(lowering)
        finally:
            thread.may_tap = True
        setattr(module, _TAP, taps)
        taps.find_kernels(Path(str(module.__file__)).read_text(encoding="utf-8"))
        return module

    def queue(node: Any) -> None:
        mark_run(node)
        if taps := _taps_being_written():
            taps.waiting += node.get_outputs()

    def tap_then_free(owner: Any) -> None:
        if taps := _taps_being_written():
            taps.write(V.graph, owner)
        free_buffers(owner)

    with contextlib.ExitStack() as stack:
        replace(stack, compile_fx, "_compile_fx_inner", compile_afresh)
        replace(stack, graph.GraphLowering, "compile_to_module", generate_with_taps)
        replace(stack, scheduler.BaseSchedulerNode, "mark_run", queue)
        replace(stack, scheduler.Scheduler, "free_buffers", tap_then_free)
        yield
