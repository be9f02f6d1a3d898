"""Rebuilds a compiled call's graph from the aten ops of its eager twin in a trace.

A trace may come from anyone. Only pure ops become nodes, and only switches become options.
"""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from opdiff._capture.compiled.graphs import Backend, Graph
from opdiff._check.replay import obstacle
from opdiff._errors import OpdiffError
from opdiff._graph.calls import twin_of
from opdiff._ops import traits
from opdiff._ops.graphs import node_of
from opdiff._trace import Op, Trace, Value
from opdiff._trace.arguments import Device, Slot, Unrecorded, leaves, map_leaves


def _kernel(op: Op) -> Any:
    if any(isinstance(leaf, Unrecorded | dict) for leaf in leaves(dict(op.arguments))):
        return None
    if traits.role(op) != "view":
        return None if obstacle(op) else traits.kernel_with_reference(op)
    kernel = traits.find_kernel(op.name, op.overload) if op.name.startswith("aten.") else None
    if kernel is not None and (kernel.is_view or op.name == "aten._unsafe_view"):
        return kernel
    return traits.allowed_kernel(op.name, op.overload)  # in place, on a tensor of no elements


def _identity(value: Value) -> Hashable:
    """The same for a tensor before and after a write to its memory."""
    return value.storage, value.layout, value.offset


class Rebuilt:
    """`nodes` gives, for each node of the graph that was recorded, the nodes that stand for it."""

    def __init__(self, trace: Trace, begin: Op) -> None:
        self.arguments: list[Tensor] = []
        self.nodes: dict[str | None, list[str]] = {}
        self._graph = fx.Graph()
        self._tensors: dict[Hashable, fx.Node] = {}
        self._memory: dict[Hashable, Tensor] = {}
        ops = [op for op in twin_of(trace, begin.index) if op.parent == begin.index]
        written = {op.input_values[at].storage for op in ops for at in op.written}
        flags = begin.arguments.get("requires_grad")
        flagged = zip(begin.input_values, flags if isinstance(flags, list) else (), strict=False)
        self._tracked = {v.storage for v, flag in flagged if flag and v.storage not in written}
        for op in ops:
            if op.name != "aten.detach" and op.output_values:
                self._add(op)
        end = next(
            (trace[at] for at in range(begin.index + 1, len(trace)) if _ends(trace[at], begin)),
            begin,
        )
        outputs = (self._tensors.get(_identity(value)) for value in end.input_values)
        self._graph.output(tuple(dict.fromkeys(node for node in outputs if node is not None)))
        self.backend_name = str(begin.arguments.get("backend"))
        self.options = _switches(begin.arguments.get("options"))
        module = fx.GraphModule(torch.nn.Module(), self._graph)
        self.graph = Graph(module, self._backend(), self.backend_name, self.options)
        self.graph.is_dynamic = begin.arguments.get("dynamic") is True
        self.graph.devices = {tensor.device for tensor in self.arguments}

    def _backend(self) -> Backend:
        if self.backend_name not in torch.compiler.list_backends(exclude_tags=()):
            raise OpdiffError(
                f"The backend {self.backend_name!r} is not registered here. Give --import the "
                "file that registers it."
            )
        if self.backend_name == "inductor":
            return torch._TorchCompileInductorWrapper(None, self.options, None)
        return torch._TorchCompileWrapper(self.backend_name, None, None, None)

    def _add(self, op: Op) -> None:
        if (kernel := _kernel(op)) is None:  # what it gave becomes an input
            for value in op.output_values:
                self._tensors.pop(_identity(value), None)
            return
        bound = {
            name: map_leaves(lambda x: self._argument(op, x), item)
            for name, item in op.arguments.items()
        }
        node = self._graph.call_function(kernel, *_as_called(kernel, bound))
        self.nodes.setdefault(node_of(op), []).append(node.name)
        if isinstance(op.returned, Slot):
            self._tensors[_identity(op.output_values[op.returned.position])] = node
        elif isinstance(op.returned, list):
            node.meta["val"] = []
            for at, slot in enumerate(op.returned):
                if isinstance(slot, Slot):
                    member = self._graph.call_function(operator.getitem, (node, at))
                    self._tensors[_identity(op.output_values[slot.position])] = member

    def _argument(self, op: Op, item: Any) -> Any:
        if isinstance(item, Device):
            return _present(item.name)
        if not isinstance(item, Slot):
            return item
        value = op.input_values[item.position]
        if _identity(value) not in self._tensors:
            first = next((n for n in self._graph.nodes if n.op != "placeholder"), None)
            with self._graph.inserting_before(first or self._graph._root):
                self._tensors[_identity(value)] = self._graph.placeholder(f"x{len(self.arguments)}")
            self.arguments.append(self._load(value))
        return self._tensors[_identity(value)]

    def _load(self, value: Value) -> Tensor:
        device = _present(value.device)
        if value.skipped or not value.numel:
            return torch.zeros(value.shape, dtype=value.dtype, device=device)
        if (key := (value.version, value.dtype)) not in self._memory:
            self._memory[key] = value.read_memory().to(device, copy=True)
        return (
            value.window(self._memory[key]).detach().requires_grad_(value.storage in self._tracked)
        )


def _ends(op: Op, begin: Op) -> bool:
    return op.parent == begin.index and traits.role(op) == "move" and op.kind == "compiled"


def _switches(options: Any) -> dict[str, Any]:
    from torch._inductor import list_options

    given = options.items() if isinstance(options, dict) else ()
    known = {name for name in list_options() if not name.startswith(("trace.", "debug"))}
    return {name: on for name, on in given if name in known and isinstance(on, bool)}


def _present(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception:  # each missing backend raises its own kind
        raise OpdiffError(
            f"The graph ran on {name}, and must be compiled again to be cut down. Run `opdiff "
            "repro` on a machine that has that device."
        ) from None


def _as_called(kernel: Any, bound: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """By position where the schema allows, and without the defaults, as a person would write it."""
    given = [each for each in kernel._schema.arguments if each.name in bound]

    def is_default(each: Any) -> bool:
        item = bound[each.name]
        return each.has_default_value() and (type(item), item) == (
            type(each.default_value),
            each.default_value,
        )

    positional = [each for each in given if not each.kwarg_only]
    while positional and is_default(positional[-1]):
        positional.pop()
    named = {a.name: bound[a.name] for a in given if a.kwarg_only and not is_default(a)}
    return tuple(bound[each.name] for each in positional), named
