"""Cuts some nodes out of a graph, as a graph of their own with the inputs that eager gives them."""

import contextlib
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from opdiff._capture.compiled import inductor
from opdiff._capture.compiled.calls import CallRecorder
from opdiff._capture.compiled.dynamo import Compiled, graph_for, watch
from opdiff._capture.compiled.graphs import Backend, Graph, duplicate, example_tensors
from opdiff._capture.compiled.state import Copies, without_effect
from opdiff._capture.mode import muted

_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode")


def _is_switch(node: fx.Node) -> bool:
    """It changes how the nodes after it run, so every piece has it."""
    return getattr(node.target, "__name__", "") in (*_SWITCHES, "_exit_inference_mode")


def _unpacks(node: fx.Node) -> bool:
    """It takes one result of a node that has several, and goes wherever that node goes."""
    source = node.args[0] if node.target is operator.getitem else None
    if not isinstance(source, fx.Node) or source.op == "placeholder":
        return False
    return isinstance(source.meta.get("example_value", source.meta.get("val")), list | tuple)


def choosable(module: fx.GraphModule) -> list[fx.Node]:
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    return [node for node in calls if not (_is_switch(node) or _unpacks(node))]


class _Snapshots(fx.Interpreter):
    """Copies each value that enters the members, as it is when the first of them reads it."""

    def __init__(self, module: fx.GraphModule, members: set[fx.Node]) -> None:
        super().__init__(module)
        self.entering: dict[fx.Node, Any] = {}
        self.tensors: set[fx.Node] = set()
        self._members, self._copies = members, Copies()

    def run_node(self, n: fx.Node) -> Any:
        for source in n.all_input_nodes if n in self._members else ():
            if source not in self._members and source not in self.entering:
                self.entering[source] = self._copies(self.env[source])
        result = super().run_node(n)
        if isinstance(result, Tensor):
            self.tensors.add(n)
        return result


@dataclass(frozen=True, eq=False)
class Piece:
    module: fx.GraphModule
    inputs: list[Any]
    is_dynamic: bool

    def fresh_inputs(self) -> list[Any]:
        return list(Copies()(self.inputs))

    def compile(self, backend: Backend) -> Compiled:
        """Calls of the result are recorded, like those of any compiled graph."""
        module, examples = duplicate(self.module), self.fresh_inputs()
        graph = graph_for(module, backend)
        with muted(), without_effect(graph.devices), contextlib.ExitStack() as stack:
            if self.is_dynamic:
                mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
                nodes = module.graph.find_nodes(op="placeholder", sort=False)
                examples = [_symbolic(mode, *pair) for pair in zip(nodes, examples, strict=True)]
                stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(mode)))
            return watch(graph, lambda: backend(module, examples), CallRecorder())


def _symbolic(mode: Any, node: fx.Node, item: Any) -> Any:
    """With a symbol wherever Dynamo had one, or everywhere if that is not known."""
    source = LocalSource(node.name)
    if not isinstance(item, Tensor):
        symbol = mode.shape_env.create_symbol(
            item, source, DimDynamic.DUCK, positive=item > 0 or None
        )
        return mode.shape_env.create_symintnode(symbol, hint=item, source=source)
    shape = next((traced.shape for traced in example_tensors(node)), [None] * item.dim())
    sizes = [DimDynamic.STATIC if type(size) is int else DimDynamic.DUCK for size in shape]
    context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
    return mode.from_tensor(item, source=source, symbolic_context=context)


def cut(graph: Graph, arguments: Sequence[Any], names: Collection[str]) -> Piece:
    """Only what other nodes use becomes an output: a further one would change what is fused."""
    members: set[fx.Node] = set()
    for node in graph.module.graph.nodes:
        if node.name in names or _is_switch(node) or (_unpacks(node) and node.args[0] in members):
            members.add(node)
    members |= {n for member in members for n in member.all_input_nodes if n.op == "get_attr"}
    eager = _Snapshots(graph.module, members)
    with without_effect(graph.devices):
        eager.run(*Copies()(arguments))
    piece, inputs = fx.Graph(), []
    copies: dict[fx.Node, Any] = dict(eager.entering)
    for node, item in eager.entering.items():
        if isinstance(item, Tensor) or (graph.is_dynamic and type(item) is int):
            copies[node] = piece.placeholder(node.name)
            copies[node].meta = {k: v for k, v in node.meta.items() if k == "example_value"}
            inputs.append(item)
    ordered = [node for node in graph.module.graph.nodes if node in members]
    for node in ordered:
        copies[node] = piece.node_copy(node, copies.__getitem__)
    used = [n for n in ordered if n in eager.tensors and not members.issuperset(n.users)]
    piece.output(tuple(copies[node] for node in used if node.op != "get_attr"))
    return Piece(fx.GraphModule(graph.module, piece), inputs, graph.is_dynamic)


def tapping() -> contextlib.AbstractContextManager[Any]:
    stack = contextlib.ExitStack()
    with contextlib.suppress(AttributeError, ImportError):  # pieces are then judged at their ends
        stack.enter_context(inductor.tapped())
    return stack
