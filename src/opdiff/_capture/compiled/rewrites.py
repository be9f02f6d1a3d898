"""Applies an FX pass to a copy of a graph, and says which nodes stand for which afterwards."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import keystr, tree_flatten_with_path

from opdiff._errors import OpdiffError

NodePair = tuple[fx.Node, fx.Node]


def _takes_a_graph(fx_pass: Callable[..., Any]) -> bool | None:
    """None where its annotation does not say."""
    try:
        first = next(iter(inspect.signature(fx_pass).parameters.values()))
    except (StopIteration, TypeError, ValueError):
        return None
    spelled = str(first.annotation)
    return False if "GraphModule" in spelled else True if "Graph" in spelled else None


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """`deepcopy` alone refuses a computed tensor, such as the weight of `weight_norm`."""
    held = (item for part in module.modules() for item in vars(part).values())
    computed = (item for item in held if isinstance(item, Tensor) and not item.is_leaf)
    try:
        return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})
    except Exception as error:  # whatever the module holds decides what copying raises
        raise OpdiffError(f"The graph module cannot be copied: {error}") from None


def _apply(module: fx.GraphModule, fx_pass: Callable[..., Any], to_graph: bool) -> fx.GraphModule:
    module = copy_of(module)
    result = fx_pass(module.graph if to_graph else module)
    result = getattr(result, "graph_module", result)  # a `PassResult`
    if isinstance(result, fx.GraphModule):
        return result
    is_new_graph = isinstance(result, fx.Graph) and result is not module.graph
    return fx.GraphModule(module, result) if is_new_graph else module


def rewritten(module: fx.GraphModule, fx_pass: Callable[..., Any]) -> fx.GraphModule:
    """Raises what the pass raises."""
    if (to_graph := _takes_a_graph(fx_pass)) is not None:
        return _apply(module, fx_pass, to_graph)
    try:
        return _apply(module, fx_pass, to_graph=False)
    except (AttributeError, TypeError, AssertionError) as error:
        try:
            return _apply(module, fx_pass, to_graph=True)
        except AttributeError as second:
            # Whichever attempt did not merely trip over the kind of its argument.
            raise (error if isinstance(second.obj, fx.Graph) else second) from None


def by_path(item: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, leaf in tree_flatten_with_path(item)[0]:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found |= {keystr(path) + rest: x for rest, x in by_path(vars(leaf)).items()}
        else:
            found[keystr(path)] = leaf
    return found


def _sources(node: fx.Node) -> dict[str, fx.Node]:
    leaves = by_path((node.args, dict(node.kwargs)))
    return {path: leaf for path, leaf in leaves.items() if isinstance(leaf, fx.Node)}


class Rewrite:
    """A node survives if the graph afterwards has one of its name, kind and target."""

    def __init__(self, before: fx.GraphModule, after: fx.GraphModule) -> None:
        try:
            after.graph.lint()
        except RuntimeError as error:
            raise OpdiffError(f"The pass left a broken graph: {error}") from None
        self.before, self.after = before, after
        earlier = {(node.name, node.op, str(node.target)): node for node in before.graph.nodes}
        found = ((earlier.get((n.name, n.op, str(n.target))), n) for n in after.graph.nodes)
        self._was = {new: old for old, new in found if old is not None}
        self._survivors = set(self._was.values())
        self.ends: NodePair = before.graph.output_node(), after.graph.output_node()

    @property
    def changes_nothing(self) -> bool:
        return str(self.before.graph) == str(self.after.graph)

    def behind(self, pair: NodePair) -> list[NodePair]:
        """The nearest pairs that feed this one."""
        old, new = pair
        left, right = _sources(old), _sources(new)
        if (self._was.get(new) is old or pair == self.ends) and left.keys() == right.keys():
            return list(dict.fromkeys((left[path], right[path]) for path in right))
        if new in self._was and self._was[new] is not old:  # `old` was left out
            return [(self._was[new], new)]
        edge = (source for node in self.added(new) for source in node.all_input_nodes)
        return list(dict.fromkeys((self._was[node], node) for node in edge if node in self._was))

    def pairs(self) -> list[NodePair]:
        found: dict[NodePair, None] = {}
        pending = [self.ends]
        while pending:
            if (pair := pending.pop()) not in found:
                found[pair] = None
                pending += self.behind(pair)
        return list(found)

    def first_wrong(self, wrong: Callable[[NodePair], bool]) -> NodePair | None:
        """Back from the outputs through wrong values only, past what a later node made good."""
        pair = self.ends
        while earlier := [each for each in self.behind(pair) if wrong(each)]:
            pair = min(earlier, key=lambda each: each[0])
        if all(node.target is operator.getitem for node in pair):
            pair = pair[0].all_input_nodes[0], pair[1].all_input_nodes[0]
        return None if pair == self.ends else pair

    def added(self, node: fx.Node) -> list[fx.Node]:
        """The node, and the new ones that lead to it."""
        return sorted(_reach(node, lambda other: other not in self._was))

    def removed(self, node: fx.Node) -> list[fx.Node]:
        return sorted(_reach(node, lambda other: other not in self._survivors))

    def is_new(self, pair: NodePair) -> bool:
        return self._was.get(pair[1]) in (None, pair[0])


def _reach(start: fx.Node, enters: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    seen, pending = {start}, [start]
    while pending:
        yield (node := pending.pop())
        fresh = [other for other in node.all_input_nodes if other not in seen and enters(other)]
        seen.update(fresh)
        pending += fresh


def spelled(node: fx.Node) -> str:
    """As the graph's code would have it."""
    if not node.op.startswith("call"):
        return node.name
    target = node.target
    name = str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))
    arguments = [*map(repr, node.args), *(f"{k}={v!r}" for k, v in node.kwargs.items())]
    return f"{node.name} = {name}({', '.join(arguments)})"
