"""A graph as Dynamo hands it to a backend, kept apart from whatever the backend does to it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from opdiff._capture.skipping import skip_reason
from opdiff._capture.wrappers import local_of, placements_of
from opdiff._ops import tables

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

_numbers = itertools.count()
_EFFECTS = ("print", "with_effects", "call_torchbind")
_STREAM_NAMESPACE = "streams"


def duplicate(module: fx.GraphModule) -> fx.GraphModule:
    """New nodes, in subgraphs too, and the same tensors."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    graph.set_codegen(module.graph._codegen)
    copy = fx.GraphModule(module, graph)
    for name, child in copy.named_children():
        if isinstance(child, fx.GraphModule):
            copy.add_module(name, duplicate(child))
    return copy


def _checkpoint(body: fx.GraphModule, *args: Any, **_options: Any) -> Any:
    """Run eagerly, torch's own op would draw other random numbers when it recomputes."""
    return checkpoint(fx.Interpreter(body).run, *args, use_reentrant=False)


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


def example_tensors(node: fx.Node) -> list[Tensor]:
    example = node.meta.get("example_value", node.meta.get("val"))
    return [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]


def is_symbolic(node: fx.Node) -> bool:
    sizes = [size for tensor in example_tensors(node) for size in tensor.shape]
    return any(isinstance(x, torch.SymInt) for x in (*sizes, node.meta.get("example_value")))


def backend_name(backend: Any) -> str:
    named = getattr(backend, "compiler_name", None) or getattr(backend, "_compiler_name", None)
    return str(named or getattr(backend, "__name__", type(backend).__name__))


def _overloads(target: Any) -> list[Any]:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] * isinstance(target, torch._ops.OpOverload)


def _communicates(node: fx.Node) -> bool:
    return (
        str(getattr(node.target, "__module__", "")).startswith("torch.distributed")
        or any(op.namespace in tables.COLLECTIVE_NAMESPACES for op in _overloads(node.target))
        or any(placements_of(tensor) for tensor in example_tensors(node))
    )


def _describes_ranks(item: object) -> bool:
    names = {kind.__name__ for kind in type(item).__mro__ if kind.__module__.startswith("torch.")}
    return bool(names & {"DeviceMesh", "Placement", "ProcessGroup"})


def _has_effect(target: Any) -> bool:
    """One that no other rank can make up for by having it twice too."""
    from torch._higher_order_ops.effects import has_effects

    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() in _EFFECTS
    harmless = "aten", *tables.COLLECTIVE_NAMESPACES
    return any(
        op.namespace == _STREAM_NAMESPACE or (op.namespace not in harmless and has_effects(op))
        for op in _overloads(target)
    )


@dataclass(eq=False)
class Graph:
    """`options` are those of `torch.compile`, for a reproducer."""

    module: fx.GraphModule
    backend: Backend
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    number: int = field(default_factory=lambda: next(_numbers))
    uses_inductor: bool = False
    calls: int = 0

    def __post_init__(self) -> None:
        nodes = list(all_nodes(self.module))
        self.devices = {tensor.device for node in nodes for tensor in example_tensors(node)}
        self.is_dynamic = any(is_symbolic(node) for node in nodes if node.op == "placeholder")
        self.communicates = any(map(_communicates, nodes))
        self._effect = next((node.target for node in nodes if _has_effect(node.target)), None)

    @functools.cached_property
    def twin(self) -> fx.GraphModule:
        """`module`, fit to run eagerly."""
        twin = duplicate(self.module)
        for node in all_nodes(twin):
            if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                node.target = _checkpoint
                node.graph.owning_module.recompile()  # type: ignore[union-attr]
        return twin

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that are not passed in. Dynamo leaves them in a graph only for freezing."""
        return dict(itertools.chain(self.module.named_parameters(), self.module.named_buffers()))

    def obstacle(self, arguments: Sequence[Any]) -> str | None:
        """Why it is not safe to run the eager twin beside the compiled code."""
        if self._effect is not None:
            return f"{self._effect} has an effect, which must not happen twice"
        for item in arguments:
            if isinstance(item, Tensor):
                if reason := skip_reason(local_of(item)):
                    return f"an input is a {reason}"
            elif not (isinstance(item, int | float | None) or _describes_ranks(item)):
                return f"an input is a {type(item).__name__}"
        return None
