"""Makes compiled graphs and Inductor's C++ kernels visible to the profiler.

Inductor can label its kernels itself, but only by generating other code. Here the names that
the generated code calls are wrapped instead, so a model that is already warm is not recompiled.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

from torch._dynamo.utils import CleanupManager

from opdiff._capture.compiled.dynamo import never_compile
from opdiff._profile import profiler

_GRAPH = "opdiff: compiled graph"
_GENERATED_MODULES = "torch._inductor.runtime.compile_tasks."


def is_graph(name: str) -> bool:
    """Whether an event spans a compiled graph. Dynamo's own spans take in graph breaks too."""
    return name in (_GRAPH, "CompiledFunctionBackward") or name.startswith("## Call CompiledFx")


@contextlib.contextmanager
def labelled_graphs() -> Iterator[set[str]]:
    """Yields the names of the graphs that have been called. Dynamo keeps each as a global."""
    installed = [hook for hooks in list(CleanupManager.instance.values.values()) for hook in hooks]
    called: set[str] = set()
    with contextlib.ExitStack() as stack:
        for hook in installed:
            if hook.name.startswith("__compiled_fn") and hook.name in hook.scope:
                _label(stack, hook.scope, hook.name, _GRAPH, called)
        yield called


@contextlib.contextmanager
def labelled_kernels() -> Iterator[set[str]]:
    """Yields the names of the generated C++ kernels that have been called."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(_GENERATED_MODULES)]
    if cache := sys.modules.get("torch._inductor.codecache"):
        modules += cache.PyCodeCache.modules
    called: set[str] = set()
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name, member in list(vars(module).items()):
                if isinstance(member, BuiltinFunctionType) and member.__name__ == "kernel":
                    _label(stack, vars(module), name, name, called)
        yield called


def _label(
    stack: contextlib.ExitStack, scope: dict[str, Any], name: str, label: str, called: set[str]
) -> None:
    function: Callable[..., Any] = scope[name]

    def labelled(*args: Any, **kwargs: Any) -> Any:
        called.add(name)
        with profiler.label(label):
            return function(*args, **kwargs)

    def put_back() -> None:
        if scope.get(name) is labelled:  # Dynamo may have dropped the graph since
            scope[name] = function

    never_compile(labelled)
    scope[name] = labelled
    stack.callback(put_back)
