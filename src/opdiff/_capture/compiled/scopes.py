"""Writes the records of one call of a graph, each at its node's own line and module."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from opdiff._capture.compiled import inductor
from opdiff._capture.compiled.graphs import Graph, all_nodes
from opdiff._capture.compiled.origins import Origin, module_at, origin_of, running_origin
from opdiff._capture.kernels import run_kernel
from opdiff._capture.mode import RecordingMode
from opdiff._capture.modules import ModulePath
from opdiff._capture.places import Position, Scope
from opdiff._capture.quiet import QuietMode, is_tracing, pushed
from opdiff._capture.signatures import signature_of
from opdiff._capture.skipping import skip_reason
from opdiff._capture.wrappers import arrived
from opdiff._errors import OpdiffError
from opdiff._ops.tables import ALLOCATIONS, COLLECTIVE_NAMESPACES
from opdiff._ops.traits import functional_name
from opdiff._trace.model import GRAPH_BUFFER, GRAPH_CALL, GRAPH_OUTPUTS, UNSEEN_GRAPH
from opdiff._trace.schema import NONE

_AROUND_A_GRAPH = ("opdiff.", "torch._dynamo.eval_frame", "torch._dynamo.output_graph")


def _compiled_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_AROUND_A_GRAPH):
        frame = frame.f_back
    return frame


class _TappingMode(QuietMode):
    """Sees the buffers of a backend whose graphs still call aten ops, as `aot_eager`'s do."""

    def __init__(self, listener: Callable[[inductor.Buffer, Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_tracing() or (signature := signature_of(func)) is None:
            return func(*args, **(kwargs or {}))
        result = run_kernel(func, args, kwargs or {})
        if not (signature.views or signature.allocates) and (origin := running_origin()):
            if not origin.target.startswith("aten."):
                origin = origin._replace(target=signature.name)
            buffer = inductor.Buffer(origin.node, origin, signature.name)
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    self._listener(buffer, tensor)
        return result


class CallRecords:
    """Make it inside the forward call. It serves that call's backward passes too."""

    def __init__(self, mode: RecordingMode, graph: Graph) -> None:
        self.recorder, self.thread, self.graph = mode.recorder, mode.thread, graph
        self.parent = NONE
        self._untapped: set[int] = set()
        self._has_twin = False
        frame = _compiled_frame()
        # A node's own stack begins in that frame, if it has one.
        self._callers = self.recorder.stack_at(frame), self.recorder.stack_at(frame.f_back)
        self._positions: dict[Origin, Position] = {}
        self._modules = self._find_modules(frame)

    def _find_modules(self, frame: FrameType) -> dict[tuple[str, ...], ModulePath]:
        """Now, since one graph may serve many blocks of a model, and the frame says which."""
        variables = {"L": frame.f_locals, "G": frame.f_globals}
        nodes = (node for node in all_nodes(self.graph.module) if node.op.startswith("call"))
        found = {}
        for paths in dict.fromkeys([(), *(origin_of(node).modules for node in nodes)]):
            modules = [module_at(path, variables) for path in paths]
            found[paths] = self.recorder.path_inside([m for m in modules if m is not None])
            if paths and "[" not in paths[-1]:  # not traced by Dynamo, and already a plain path
                found[paths] = found[paths]._replace(path=paths[-1])
        return found

    def continued_in(self, mode: RecordingMode) -> "CallRecords":
        """For a backward pass in another recording than its forward pass."""
        return CallRecords(mode, self.graph)

    def _position(self, origin: Origin | None) -> Position | None:
        if origin is not None and origin not in self._positions:
            caller = self._callers[bool(origin.frames)]
            stack = self.recorder.stack_under(caller, origin.frames, origin[:2])
            module = self._modules.get(origin.modules, self._modules[()])
            self._positions[origin] = Position(stack, module)
        return origin and self._positions[origin]

    def _write(self, name: str, arguments: dict[str, Any], *outputs: list[Tensor]) -> int:
        scope = Scope(self.parent, lambda: None)
        return self.recorder.add_compiled(
            name, self.thread, scope, arguments, *map(locals_in, outputs)
        )

    def begin(self, inputs: Sequence[Any], **facts: Any) -> None:
        graph, self.parent, self._has_twin = self.graph, NONE, False
        described = {"graph": graph.number, "backend": graph.name, "options": graph.options}
        self.parent = self._write(GRAPH_CALL, {"inputs": locals_in(inputs), **described, **facts})

    def stand_in(self, copy: Tensor, original: Tensor) -> None:
        self.recorder.stand_in(*locals_in([copy, original]))

    def collective_obstacle(self) -> str | None:
        """Each rank's twin would issue the graph's collectives once more."""
        if self.graph.communicates and not self.recorder.distributed.may_repeat_collectives():
            return "it has collectives, and not every rank was recording this call"
        return None

    def twin_failed(self, error: Exception) -> str:
        """Returns the reason to record. The program itself never asked for this run."""
        self.recorder.gapped_sizes([])
        reason = f"run eagerly, it raised {type(error).__name__}: {error}"[:300]
        if self.collective_obstacle():  # the others' twins would meet this rank's real collectives
            raise OpdiffError(
                f"A compiled graph with collectives failed on this rank alone: {reason}. Record "
                "with --eager, or with --ranks, which does not repeat collectives."
            ) from error
        return reason

    def twin(self, *, is_forward: bool) -> contextlib.AbstractContextManager[None]:
        """Records the eager twin's ops. In backward, autograd knows where each one belongs."""
        position = (lambda: self._position(running_origin())) if is_forward else (lambda: None)
        self.recorder.watch_for_gaps()
        return pushed(RecordingMode(self.recorder, self.thread, Scope(self.parent, position)))

    def spare(self, twins: Sequence[Tensor]) -> None:
        """A buffer as large as one that was partly written in the twin may hold garbage."""
        self._untapped |= self.recorder.gapped_sizes(locals_in(twins))
        self._has_twin = True

    def start_tapping(self) -> inductor.Listener | None:
        """Not a context manager, since no hook runs after an autograd node that raises."""
        outer = inductor.thread.listener
        if self.graph.uses_inductor:
            inductor.thread.listener = self._copy_buffer if self.recorder.level == "full" else None
        elif self.graph.name != "cudagraphs":
            self._tap = _TappingMode(self._buffer)  # held, or torch 2.7 frees it while popping it
            torch._C._push_on_torch_dispatch_stack(self._tap)
        return outer

    def stop_tapping(self, outer: inductor.Listener | None) -> None:
        inductor.thread.listener = outer
        if not self.graph.uses_inductor and self.graph.name != "cudagraphs":
            torch._C._pop_torch_dispatch_stack(None)
            del self._tap

    def _copy_buffer(self, buffer: inductor.Buffer, tensor: Tensor) -> None:
        """It may be a small part of a pool, whose other bytes are garbage."""
        self._buffer(buffer, tensor.detach().clone())

    def _buffer(self, buffer: inductor.Buffer, tensor: Tensor) -> None:
        if (
            skip_reason(tensor)
            or _is_under_way(buffer)
            or not tensor.numel()
            or not self._has_twin
            or tensor.numel() in self._untapped
            or functional_name(buffer.origin.target) in ALLOCATIONS
        ):
            return
        facts = {"name": buffer.name, "op": buffer.origin.target, "kernel": buffer.kernel}
        if buffer.source:
            facts["source"] = self.recorder.note_kernel(buffer.source)
        scope = Scope(self.parent, lambda: self._position(buffer.origin))
        self.recorder.add_compiled(GRAPH_BUFFER, self.thread, scope, facts, [tensor])

    def end(
        self, twins: list[Tensor], results: list[Tensor], kept: list[Tensor], **facts: Any
    ) -> None:
        """Each result against its twin. Those in `kept` are views of inputs that did not change."""
        self._write(GRAPH_OUTPUTS, {"src": locals_in(twins), **facts}, results, kept, twins)

    def end_unseen(
        self, inputs: list[Tensor], results: list[Tensor], kept: list[Tensor], why: str
    ) -> None:
        self._write(UNSEEN_GRAPH, {"inputs": locals_in(inputs), "why": why}, results, kept)


def tensors_in(items: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(items) if isinstance(leaf, torch.Tensor)]


def locals_in(items: Any) -> list[Tensor]:
    return list(map(arrived, tensors_in(items)))


def _is_under_way(buffer: inductor.Buffer) -> bool:
    """What a collective returns is filled only by the time that it is waited for."""
    namespace, _, name = buffer.origin.target.partition(".")
    return namespace in COLLECTIVE_NAMESPACES and not name.startswith("wait")
