"""Backends that go only part of the way, and switches for Inductor's passes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from opdiff._capture.compiled.graphs import Backend
from opdiff._capture.patching import replace

# Lowering cannot do without these.
_REQUIRED = ("decompose_", "stable_sort", "chain_random")


def _interpreting(name: str, *, decomposes: bool, recomputes: bool) -> Backend:
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._functorch import partitioners

    def backend(module: fx.GraphModule, examples: list[Any]) -> Any:
        table, partition = None, partitioners.default_partition
        if decomposes:
            from torch._inductor.decomposition import select_decomp_table

            table = select_decomp_table()
        if recomputes:
            partition = partitioners.min_cut_rematerialization_partition  # type: ignore[assignment]
        compiler = aot_autograd(
            fw_compiler=boxed_nop,
            bw_compiler=boxed_nop,
            decompositions=table,
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )
        return compiler(module, examples)

    backend.__name__ = name
    return backend


def early_stages(uses_inductor: bool) -> dict[str, Backend]:
    """Each does what the one before it does, and one thing more. None generates code."""
    stages = {"tracing": _interpreting("tracing", decomposes=False, recomputes=False)}
    if uses_inductor:
        stages["decomposition"] = _interpreting("decomposition", decomposes=True, recomputes=False)
    stages["partitioner"] = _interpreting("partitioner", decomposes=uses_inductor, recomputes=True)
    return stages


class Passes:
    """Numbers Inductor's passes as they run, and skips those after `last`.

    `changing` names, by number, each one that changed its graph.
    """

    def __init__(self, last: float) -> None:
        self.changing: dict[int, str] = {}
        self._last, self._count, self._is_inside = last, 0, False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        from torch._inductor.pattern_matcher import PatternMatcherPass

        def observed(apply: Callable[..., Any]) -> Callable[..., Any]:
            def call(observer: Any, function: Any) -> Any:
                name = _describe(observer, function)
                run = functools.partial(apply, observer, function)
                return (
                    run()
                    if observer.passname.startswith(_REQUIRED)
                    else self._run(name, observer.gm, run)
                )

            return call

        match_patterns = PatternMatcherPass.apply

        def patterns(owner: Any, graph: Any) -> Any:  # a few run with no observer around them
            name = str(owner.pass_name or "early_patterns")
            return self._run(name, graph, lambda: match_patterns(owner, graph)) or 0

        with contextlib.ExitStack() as stack:
            for method in ("apply_gm_pass", "apply_graph_pass"):
                apply = getattr(GraphTransformObserver, method)
                replace(stack, GraphTransformObserver, method, observed(apply))
            replace(stack, PatternMatcherPass, "apply", patterns)
            yield

    def _run(self, name: str, owner: Any, run: Callable[[], Any]) -> Any:
        from torch._dynamo.utils import counters

        if self._is_inside:
            return run()
        self._count += 1
        if self._count > self._last:
            return None
        before, hits = str(getattr(owner, "graph", owner)), counters["inductor"].copy()
        self._is_inside = True
        try:
            return run()
        finally:
            self._is_inside = False
            if str(getattr(owner, "graph", owner)) != before:
                fired = [key for key in counters["inductor"] - hits if "pattern_matcher" not in key]
                self.changing[self._count] = name + (f" ({', '.join(fired)})" if fired else "")


def _describe(observer: Any, function: Any) -> str:
    name = f"{observer.subsystem}.{observer.passname}" if observer.subsystem else observer.passname
    function = getattr(function, "func", function)
    own = getattr(function, "__name__", type(function).__name__)
    return f"{name}: {own}" if "custom" in observer.passname else str(name)
