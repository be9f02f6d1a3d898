"""Records a call of a compiled graph: its eager twin, on copies, and then the compiled code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_leaves

from opdiff._capture.compiled.backward import BackwardPass, Entries
from opdiff._capture.compiled.dynamo import Compiled
from opdiff._capture.compiled.graphs import Graph
from opdiff._capture.compiled.origins import run_graph
from opdiff._capture.compiled.scopes import CallRecords, locals_in, tensors_in
from opdiff._capture.compiled.state import Copies, RandomState, without_effect
from opdiff._capture.mode import active_mode, muted
from opdiff._capture.quiet import is_tracing
from opdiff._capture.skipping import skip_reason
from opdiff._capture.wrappers import arrived, placements_of
from opdiff._devices.backend import host_bytes


@dataclass(slots=True)
class _Twin:
    copies: Copies
    outputs: list[Any]
    written: set[int]  # the originals' storages
    random_state: RandomState


def _storage(tensor: Tensor) -> int:
    tensor = arrived(tensor)
    return id(tensor) if skip_reason(tensor) else int(tensor.untyped_storage()._cdata)


def _fingerprint(tensor: Tensor) -> object:
    """Compiled code writes without the dispatcher, so only the bytes show that it did."""
    tensor = arrived(tensor)
    size = 0 if skip_reason(tensor) else tensor.untyped_storage().nbytes()
    return size and xxhash.xxh3_128_intdigest(host_bytes(tensor, 0, size).data)


class CallRecorder:
    """The observer of compiled graphs, for whichever recording is active."""

    def is_watching(self) -> bool:
        mode = active_mode()
        return mode is not None and not is_tracing() and mode.recorder.admits_graph()

    def needs(self, graph: Graph) -> bool:
        return True

    def call(self, graph: Graph, compiled: Compiled, arguments: Sequence[Any]) -> Any:
        mode = active_mode()
        assert mode is not None
        locals_in(arguments)  # a collective that delivers one is recorded as it is waited for
        with muted():
            return _ForwardCall(CallRecords(mode, graph), arguments).run(compiled)


class _ForwardCall:
    def __init__(self, records: CallRecords, arguments: Sequence[Any]) -> None:
        self._records, self._graph, self._arguments = records, records.graph, arguments
        self._inputs = tensors_in([arguments, self._graph.state])
        self._before = [_fingerprint(tensor) for tensor in self._inputs]
        self._obstacle = self._graph.obstacle([*arguments, *self._graph.state.values()])

    def run(self, compiled: Compiled) -> Any:
        records, graph = self._records, self._graph
        records.begin(
            self._inputs,
            call=graph.calls - 1,
            dynamic=graph.is_dynamic,
            requires_grad=[t.requires_grad and torch.is_grad_enabled() for t in self._inputs],
        )
        self._obstacle = self._obstacle or records.collective_obstacle()
        twin = None if self._obstacle else self._run_twin()
        entries = Entries(self._inputs)
        outer = records.start_tapping()
        try:
            returned = run_graph(compiled, self._arguments)
        finally:
            records.stop_tapping(outer)
        self._end(twin, tree_leaves(returned), entries)
        return returned

    def _run_twin(self) -> _Twin | None:
        copies, module = Copies(), self._graph.twin
        devices = self._graph.devices | {tensor.device for tensor in self._inputs}
        try:
            for tensor in self._inputs:
                self._records.stand_in(copies(tensor), tensor)
            arguments = copies(self._arguments)
            state = {name: copies(tensor) for name, tensor in self._graph.state.items()}
            with without_effect(devices), _reparametrize_module(module, state):
                with self._records.twin(is_forward=True):
                    locals_in(outputs := run_graph(module.forward, arguments))
                random_state = RandomState(devices)
        except Exception as error:
            self._obstacle = self._records.twin_failed(error)
            return None
        inputs = [copies(tensor) for tensor in self._inputs]
        self._records.spare(tensors_in([inputs, outputs]))
        return _Twin(copies, tree_leaves(outputs), self._written(inputs), random_state)

    def _written(self, tensors: list[Tensor]) -> set[int]:
        states = zip(self._inputs, self._before, tensors, strict=True)
        return {_storage(t) for t, before, now in states if _fingerprint(now) != before}

    def _end(self, twin: _Twin | None, outputs: list[Any], entries: Entries) -> None:
        written = self._written(self._inputs) | (twin.written if twin else set())
        mutated = [tensor for tensor in self._inputs if _storage(tensor) in written]
        unchanged = {_storage(tensor) for tensor in self._inputs} - written
        results = [*tensors_in(outputs), *mutated]
        kept = [tensor for tensor in results if _storage(tensor) in unchanged]
        if twin and _kinds(twin.outputs) != _kinds(outputs):
            twin, self._obstacle = None, "run eagerly, it returns other kinds of things"
        if twin is None:
            self._records.end_unseen(self._inputs, results, kept, str(self._obstacle))
            BackwardPass(self._records, entries, results, None).attach()
            return
        twins = [*tensors_in(twin.outputs), *map(twin.copies, mutated)]
        numbers = [
            [wanted, got]
            for wanted, got in zip(twin.outputs, outputs, strict=True)
            if isinstance(wanted, int) and isinstance(got, int) and wanted != got
        ]
        self._records.end(
            twins,
            results,
            kept,
            same_stream=twin.random_state.is_current(),
            numbers=next(iter(numbers), None),
        )
        leaves = [twin.copies.leaf(tensor) for tensor in self._inputs]
        BackwardPass(self._records, entries, results, (leaves, twins)).attach()


def _kinds(outputs: list[Any]) -> list[object]:
    return [(isinstance(output, Tensor), placements_of(output)) for output in outputs]
