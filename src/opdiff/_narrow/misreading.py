"""Where a rewrite replaces several nodes at once, finds the one that it got wrong.

If one small change to one node makes eager give the compiled answer, that node was misread.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten

from opdiff._capture.compiled.pieces import choosable
from opdiff._capture.compiled.scopes import tensors_in
from opdiff._capture.compiled.state import without_effect
from opdiff._evidence.metrics import differences, gap
from opdiff._narrow.trials import Failure

_EXPLAINED = 0.1  # of the distance between eager and compiled
_MOST_ORDERS = 120
_FITTING_STEPS = 6
_LEFT_OUT, _WIDENED = "were left out", "gave its result in a wider dtype"
_OTHER_VALUES: dict[type, Any] = {bool: (False, True), int: range(-2, 4), float: (0.0, 1.0)}

Edit = dict[int, Any] | str  # other values for some leaves of the arguments, or one of the above


class Misreading(NamedTuple):
    node: str
    how: str


class _Edited(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, node: fx.Node, changes: Edit):
        super().__init__(module)
        self._node, self._changes = node, changes

    def run_node(self, n: fx.Node) -> Any:
        if n is not self._node:
            return super().run_node(n)
        if self._changes == _LEFT_OUT:
            return self.env[n.all_input_nodes[0]]
        if isinstance(self._changes, str):
            result = super().run_node(n)
            return result.double() if result.is_floating_point() else result.long()
        leaves, spec = tree_flatten((n.args, dict(n.kwargs)))
        edited = spec.unflatten([self._changes.get(at, leaf) for at, leaf in enumerate(leaves)])
        args, kwargs = fx.node.map_arg(edited, self.env.__getitem__)
        return getattr(self, n.op)(n.target, args, kwargs)


def _against_compiled(
    failure: Failure, node: fx.Node, changes: Edit
) -> list[tuple[Tensor, Tensor]]:
    inputs = failure.piece.fresh_inputs()
    with without_effect({tensor.device for tensor in tensors_in(inputs)}):
        outputs = _Edited(failure.piece.module, node, changes).run(*inputs)
    pairs = zip(tensors_in([outputs, inputs]), tensors_in(failure.results), strict=False)
    return [(edited.detach(), compiled.detach()) for edited, compiled in pairs]


def _distance(failure: Failure, node: fx.Node, changes: Edit) -> float:
    with contextlib.suppress(Exception):  # most edits are no valid calls
        pairs = _against_compiled(failure, node, changes)
        if all(a.shape == b.shape for a, b in pairs):
            return max(gap(a.cpu(), b.cpu()) for a, b in pairs)
    return math.inf


def _fitted(failure: Failure, node: fx.Node, at: int, start: float) -> float:
    """The value of a float argument that brings eager nearest to compiled, by Gauss-Newton."""

    def residual(value: float) -> Tensor:
        pairs = _against_compiled(failure, node, {at: value})
        errors = [differences(got.cpu(), want.cpu())[2].flatten().real for want, got in pairs]
        return torch.cat(errors)

    value = start
    with contextlib.suppress(Exception):
        for _ in range(_FITTING_STEPS):
            here, step = residual(value), 0.05 * (abs(value) or 1)
            slope = (residual(value + step) - here) / step
            value -= float(slope @ here / (slope @ slope))
    return value


def _edits(failure: Failure, node: fx.Node) -> Iterator[Edit]:
    leaves = tree_flatten((node.args, dict(node.kwargs)))[0]
    yield from (_LEFT_OUT, _WIDENED)
    places = [at for at, leaf in enumerate(leaves) if type(leaf) is int]
    orders = itertools.permutations(leaves[at] for at in places)
    yield from (
        dict(zip(places, o, strict=True)) for o in itertools.islice(orders, 1, _MOST_ORDERS)
    )
    for at, leaf in enumerate(leaves):
        yield from ({at: other} for other in _OTHER_VALUES.get(type(leaf), ()))
        if type(leaf) is float and math.isfinite(leaf):
            yield {at: _fitted(failure, node, at, leaf)}


def _describe(node: fx.Node, changes: Edit) -> str:
    if isinstance(changes, str):
        return changes
    leaves = tree_flatten((node.args, dict(node.kwargs)))[0]
    before, after = ([leaves[at] for at in changes], list(changes.values()))
    shown = [
        ", ".join(f"{x:.4g}" if type(x) is float else str(x) for x in xs) for xs in (after, before)
    ]
    return f"were given {shown[0]} instead of {shown[1]}"


def misreadings(failure: Failure, deadline: float) -> list[Misreading]:
    nodes = choosable(failure.piece.module)
    unedited = _distance(failure, nodes[0], {})
    found = []
    for node in nodes if 0 < unedited < math.inf else ():
        for changes in _edits(failure, node):
            if time.monotonic() > deadline:
                return []
            if _distance(failure, node, changes) < _EXPLAINED * unedited:
                found.append(Misreading(node.name, _describe(node, changes)))
                break
    return found
