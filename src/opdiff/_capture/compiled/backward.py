"""Records a compiled graph's backward pass, and its eager twin's from the same gradients.

AOTAutograd makes one autograd node of a graph, and a few more for outputs that are views. Hooks on
them leave the order of every sum as it is. A backend without AOTAutograd leaves ordinary nodes,
whose ops are recorded like any others.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opdiff._capture import autograd
from opdiff._capture.compiled.inductor import Listener
from opdiff._capture.compiled.scopes import CallRecords, locals_in, tensors_in
from opdiff._capture.compiled.state import Copies, RandomState, without_effect
from opdiff._capture.mode import active_mode, muted, swap_for_this_node
from opdiff._capture.quiet import QuietMode
from opdiff._capture.wrappers import placements_of

Edge = tuple[int, int]  # a node's sequence number, and which of its inputs
Gradients = Sequence[Tensor | None]

_COMPILED_NODE = "CompiledFunctionBackward"
_ADDITIONS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


def _hook(method: Callable[..., None], *bound: Any) -> Callable[..., None]:
    """`backward()` may be called inside a compiled function, where Dynamo traces every frame."""
    return functools.partial(torch.compiler.disable(method), *bound)


class Entries:
    """Where autograd stands before a call, which may write to its inputs."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self._inputs = inputs
        self._edges = [(tensor.grad_fn, tensor.output_nr) for tensor in inputs]
        self._first = autograd.next_node_number()

    def input_at(self, node: Any, slot: int) -> int | None:
        leaf = autograd.accumulated_leaf(node)
        pairs = enumerate(zip(self._inputs, self._edges, strict=True))
        return next((at for at, (t, edge) in pairs if t is leaf or edge == (node, slot)), None)

    def nodes_behind(self, results: list[Tensor]) -> list[Any]:
        """Those that the call made, in the order of making."""
        found, last = {}, autograd.next_node_number()
        pending: list[Any] = [result.grad_fn for result in results]
        while pending:
            if (node := pending.pop()) is None or any(node is edge[0] for edge in self._edges):
                continue
            if self._first <= (number := node._sequence_nr()) < last and number not in found:
                found[number] = node
                pending += (behind for behind, _ in node.next_functions)
        return [found[number] for number in sorted(found)]


def _or_zeros(gradient: Any, like: Any) -> Any:
    return torch.zeros_like(like) if gradient is None else gradient


class _AdditionMode(QuietMode):
    """Sees autograd add what a node returns to the gradient that is already waiting."""

    def __init__(self, listener: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _ADDITIONS:
            self._listener(*args[:2])
        return func(*args, **(kwargs or {}))


class BackwardPass:
    """`twin` is the twin's leaves, one per input, and its results. The nodes own this object."""

    def __init__(
        self,
        records: CallRecords,
        entries: Entries,
        results: list[Tensor],
        twin: tuple[list[Tensor], list[Tensor]] | None,
    ) -> None:
        self._records, self._forward = records, records.parent
        self._nodes = entries.nodes_behind(results)
        self._obstacle = None if twin else "its forward pass has no eager twin"
        compiled = [node for node in self._nodes if node.name() == _COMPILED_NODE]
        if len(compiled) > 1:
            self._obstacle = "the backend split it into several graphs"
        leaves, twins = twin or ([], [])
        self._twin_at: dict[Edge, Tensor] = {}
        for result, twin_result in zip(results, twins, strict=False):
            if result.grad_fn is not None:
                edge = result.grad_fn._sequence_nr(), result.output_nr
                self._twin_at.setdefault(edge, twin_result)
        self._leaves: list[Tensor | None] = []
        for node, slot in compiled[0].next_functions if compiled and twin else ():
            at = None if node is None else entries.input_at(node, slot)
            self._leaves.append(None if at is None else leaves[at])
            if node is not None and at is None:
                self._obstacle = "it writes to inputs that share memory and need gradients"
        self._from_outside: dict[Edge, Tensor] = {}
        self._from_inside: set[Edge] = set()
        self._being_added: dict[int, Edge] = {}
        self._mode: QuietMode | None = None
        self._outer_listener: Listener | None = None
        self._twin_gradients: Gradients | None = None
        self._random_state: RandomState | None = None

    def attach(self) -> None:
        nodes, self._nodes = self._nodes, []  # holding them would make a cycle
        leading = set()
        for node in nodes:
            number = node._sequence_nr()
            edges = [n and (n._sequence_nr(), slot) for n, slot in node.next_functions]
            if node.name() == _COMPILED_NODE:
                node.register_prehook(_hook(self._before_graph, number))
                node.register_hook(_hook(self._after_graph))
                leading.add(number)
            elif not self._obstacle and any(edge and edge[0] in leading for edge in edges):
                node.register_prehook(_hook(self._before_view, number))
                node.register_hook(_hook(self._after_view, edges))
                leading.add(number)

    def _arrive(self, number: int, gradients: Gradients) -> None:
        for slot, gradient in enumerate(gradients):
            if gradient is not None and (number, slot) not in self._from_inside:
                self._from_outside[number, slot] = gradient

    def _before_view(self, number: int, gradients: Gradients) -> None:
        if self._is_recording():
            self._arrive(number, gradients)
            self._being_added = {}
            swap_for_this_node(_AdditionMode(self._note_addition))

    def _after_view(self, edges: list[Edge | None], passed: Gradients, _: Gradients) -> None:
        for edge, gradient in zip(edges, passed, strict=True):
            if edge and gradient is not None and edge not in self._from_inside:
                self._from_inside.add(edge)
                self._being_added[gradient._cdata] = edge

    def _note_addition(self, left: Tensor, right: Tensor) -> None:
        for waiting, passed in ((left, right), (right, left)):
            if edge := self._being_added.pop(passed._cdata, None):
                self._from_outside[edge] = waiting

    def _is_recording(self) -> bool:
        """A later recording has nothing of this graph's forward pass."""
        return active_mode(self._records.recorder) is not None

    def _before_graph(self, number: int, gradients: Gradients) -> None:
        self._twin_gradients = None
        if (mode := active_mode()) is None:
            return
        if not self._is_recording():
            self._records = self._records.continued_in(mode)
            self._obstacle = "its forward pass ran before the recording began"
        self._arrive(number, gradients)
        arrived, self._from_outside, self._from_inside = self._from_outside, {}, set()
        if not self._obstacle and arrived.keys() - self._twin_at.keys():
            self._obstacle = "an output that is a view was written to afterwards"
        self._obstacle = self._obstacle or self._records.collective_obstacle()
        locals_in(gradients)  # a collective that delivers one is recorded as it is waited for
        self._mode = mode
        swap_for_this_node(None)
        self._records.begin(list(arrived.values()), forward=self._forward)
        self._twin_gradients = () if self._obstacle else self._run_twin(arrived)
        self._outer_listener = self._records.start_tapping()

    def _run_twin(self, arrived: dict[Edge, Tensor]) -> Gradients:
        copies, records = Copies(), self._records
        ends = {e: g for e, g in arrived.items() if self._twin_at[e].requires_grad}
        leaves = [leaf for leaf in self._leaves if leaf is not None]
        try:
            for gradient in ends.values():
                records.stand_in(copies(gradient), gradient)
            outputs, cotangents = [self._twin_at[e] for e in ends], copies(list(ends.values()))
            with without_effect(records.graph.devices):
                with records.twin(is_forward=False):
                    found = torch.autograd.grad(
                        outputs, leaves, cotangents, retain_graph=True, allow_unused=True
                    )
                    locals_in(found)
                self._random_state = RandomState(records.graph.devices)
        except Exception as error:
            self._obstacle = self._records.twin_failed(error)
            return ()
        records.spare(tensors_in(found))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._twin_at = {}  # which frees what the twin saved
        in_order = iter(found)
        return [None if leaf is None else next(in_order) for leaf in self._leaves]

    def _after_graph(self, gradients: Gradients, cotangents: Gradients) -> None:
        twins, self._twin_gradients = self._twin_gradients, None
        if twins is None:
            return
        self._records.stop_tapping(self._outer_listener)
        swap_for_this_node(self._mode)  # to record how autograd passes the gradients on
        with muted():
            both = zip(twins, gradients, strict=False)
            if any(
                a is not None and b is not None and placements_of(a) != placements_of(b)
                for a, b in both
            ):
                self._obstacle = "run eagerly, it places its gradients in another way"
            if self._obstacle:
                inputs, results = tensors_in(cotangents), tensors_in(gradients)
                self._records.end_unseen(inputs, results, [], self._obstacle)
                return
            # No gradient counts as zeros, which AOTAutograd gives where eager gives none.
            pairs = [
                (_or_zeros(twin, got), _or_zeros(got, twin))
                for twin, got in zip(twins, gradients, strict=True)
                if not (twin is None and got is None)
            ]
            assert self._random_state is not None
            self._records.end(
                [twin for twin, _ in pairs],
                [got for _, got in pairs],
                [],
                same_stream=self._random_state.is_current(),
            )
