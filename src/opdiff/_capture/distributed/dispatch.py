"""Takes over from the dispatch mode for collectives, DTensors, and ops on a collective's result."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from opdiff._capture.calls import Call
from opdiff._capture.distributed import patches
from opdiff._capture.distributed.agreeing import all_ranks_agree
from opdiff._capture.distributed.describing import Describer, tensors_in, work_in
from opdiff._capture.distributed.dtensors import Placements
from opdiff._capture.distributed.flights import Flight, Flights
from opdiff._capture.kernels import run_kernel
from opdiff._capture.mode import ORDINARY, RecordingMode
from opdiff._capture.naming import named_tensors
from opdiff._capture.quiet import pushed
from opdiff._capture.recorder import Recorder
from opdiff._capture.signatures import Signature
from opdiff._capture.skipping import skip_reason
from opdiff._capture.wrappers import is_wrapper
from opdiff._ops.collectives import COLLECTIVES, WAIT, WRAPPING_NAMESPACES, Collective


class _Own(threading.local):
    unwrapping: Any = None  # the op that is on its way to a subclass
    is_rebuilding = False


class Distributed:
    """Once it `is_in_use` it must see every op, and until then only collectives and subclasses."""

    def __init__(self, recorder: Recorder, stack: contextlib.ExitStack) -> None:
        self.recorder = recorder
        self.flights = Flights(recorder)
        self.is_in_use = False
        self._stack = stack.enter_context(contextlib.ExitStack())
        self._describer = Describer()
        self._placements = Placements(recorder)
        self._from_anyone: dict[Any, dict[str, Any]] = {}
        self._own = _Own()
        self._is_everywhere = not recorder.spares_ranks

    def dispatch(
        self,
        mode: RecordingMode,
        func: Any,
        signature: Signature,
        types: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The op's result, or `ORDINARY` if the mode is to run and record it as any other."""
        if any(map(is_wrapper, types)):
            return self._unwrap(mode, func, signature, args, kwargs)
        if not (self.flights.waiting or self._own.is_rebuilding or signature.kind == "collective"):
            return ORDINARY
        tensors = tensors_in((args, kwargs))
        if signature.name == WAIT:
            result = run_kernel(func, args, kwargs)
            self.flights.after_waiting(tensors, None, mode.thread)
            return result
        if self._is_left_out(signature, tensors, kwargs):
            return run_kernel(func, args, kwargs)
        self.flights.before_use(tensors, mode.thread)
        if signature.kind != "collective":
            return ORDINARY
        self._begin_use()
        if collective := COLLECTIVES.get(signature.name):
            return self._issue(mode, func, signature, collective, args, kwargs)
        with pushed(mode):
            key = torch._C._dispatch_key_for_device(tensors[0].device.type if tensors else "cpu")
            return func._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)

    def may_repeat_collectives(self) -> bool:
        """Only while all ranks record. Once one has not, they are not waited for again."""
        self._is_everywhere = self._is_everywhere and all_ranks_agree()
        return self._is_everywhere

    def _after_wait(self, work: Any, thread: int | None) -> None:
        if described := self._from_anyone.pop(work, None):
            self._describer.count_receipt(described, work._source_rank())
        if thread is not None:
            self.flights.after_waiting([], work, thread)

    def add_results(self, name: str, root: str, outputs: Any, thread: int) -> None:
        """One that a collective has yet to deliver is added when it has."""
        for path, tensor in named_tensors(name, outputs):
            local = self.recorder.shown(tensor)
            add = functools.partial(self.recorder.add_results, path, root, local, thread)
            if self.flights.waiting and (flight := self.flights.holding([local])):
                flight.on_landing.append(add)
            else:
                add()

    def makes_gradient(self, call: Call) -> bool:
        """Of an op in a leaf's node. DDP's hook runs there too, and fills a bucket."""
        leaf = call.where.leaf
        if not self.is_in_use or leaf is None or leaf.grad is None:
            return call.signature.kind != "collective"
        return call.signature.name in ("aten.add_", "aten.add")  # as gradients accumulate

    def label_again(self, module: torch.nn.Module) -> None:
        """While a module runs, FSDP gives it other parameters than those that it has at rest."""
        if self.is_in_use and (place := self.recorder.modules.outside(0)):
            self.recorder.label(list(module.named_parameters(place.path, recurse=False)))

    @contextlib.contextmanager
    def _leaving_out_integers(self) -> Iterator[None]:
        """DDP tells the ranks in which order the gradients came, which is no part of the model."""
        self._own.is_rebuilding = True
        try:
            yield
        finally:
            self._own.is_rebuilding = False

    def _begin_use(self) -> None:
        if not self.is_in_use:
            self.is_in_use = True
            recorder, stack = self.recorder, self._stack
            patches.follow_waits(recorder, stack, self._after_wait)
            patches.follow_callbacks(recorder, stack)
            patches.follow_resizes(recorder, stack, self.flights)
            patches.follow_rebuilds(stack, self._leaving_out_integers)
            stack.callback(self._finish)

    def _finish(self) -> None:
        if self.recorder.is_open:
            with torch._C._DisableTorchDispatch():
                self.flights.settle()
            self._placements.flush()

    def _is_left_out(
        self, signature: Signature, tensors: list[torch.Tensor], kwargs: dict[str, Any]
    ) -> bool:
        if self._own.is_rebuilding:
            dtypes = {kwargs.get("dtype"), *(tensor.dtype for tensor in tensors)} - {None}
            return dtypes <= {torch.int32, torch.int64}
        if signature.kind == "collective":
            is_wrapping = signature.name.partition(".")[0] in WRAPPING_NAMESPACES
            return not (is_wrapping or signature.name in COLLECTIVES)
        if not signature.views or any(map(skip_reason, tensors)):  # a packed tensor's view reads it
            return False
        return self.flights.holding(tensors) is not None

    def _unwrap(
        self,
        mode: RecordingMode,
        func: Any,
        signature: Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Dispatches the op again and declines it then, which shows the result's placements."""
        if self._own.unwrapping is func:
            self._own.unwrapping = None
            return NotImplemented
        self._begin_use()
        if signature.name == "aten.detach":  # in torch 2.7, dispatching it again never ends
            return NotImplemented
        first, self._own.unwrapping = self.recorder.next_index, func
        try:
            with pushed(mode):
                result = func(*args, **kwargs)
        finally:
            self._own.unwrapping = None
        if self.recorder.next_index > first and not signature.views:
            arguments = signature.bind(args, kwargs)
            outputs = tensors_in(result) or tensors_in([arguments[n] for n in signature.writes])
            self._placements.add(self.recorder.next_index - 1, signature.name, outputs)
        return result

    def _issue(
        self,
        mode: RecordingMode,
        func: Any,
        signature: Signature,
        collective: Collective,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        described = self._describer.describe(collective, signature.bind(args, kwargs))
        recorded = Signature(signature.name, kind="collective", writes=("out",), may_draw=False)
        call = self.recorder.begin(recorded, described, mode.thread, mode.scope)
        try:
            result = run_kernel(func, args, kwargs)
        except BaseException:
            if call is not None:
                self.recorder.finish(call, None, raised=True)
            raise
        work, filled = work_in(result), described["out"]
        if "number" not in described["exchange"]:
            self._from_anyone[work] = described
        fresh = [] if collective.fills or collective.pattern == "send" else tensors_in(result)
        if call is not None and any(tensor.numel() for tensor in filled + fresh):
            only_sends = collective.pattern == "broadcast" and bool(described["input"])
            self.flights.add(Flight(call, filled, fresh, work, only_sends), mode.thread)
        elif call is not None:
            self.recorder.finish(call, fresh or filled)
        return result
