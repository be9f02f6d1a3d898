"""Writes one record per op: what it read, where it ran, and what it wrote."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import xxhash

from opdiff._capture.calls import Call, Correction, Distribution
from opdiff._capture.following import Follower
from opdiff._capture.forms import Forms
from opdiff._capture.gaps import uses
from opdiff._capture.kernels import run_kernel
from opdiff._capture.mirrors import Mirrors
from opdiff._capture.modules import OUTSIDE, ModulePath, Modules
from opdiff._capture.naming import named_tensors
from opdiff._capture.packed_values import PackedValues
from opdiff._capture.places import Places, Scope, Whereabouts
from opdiff._capture.sieve import Sieve
from opdiff._capture.signatures import Signature
from opdiff._capture.stacks import Stack
from opdiff._capture.storing import Storing, warn
from opdiff._capture.syncing import SyncedRandomness
from opdiff._capture.wrappers import local_of
from opdiff._devices.backend import GRAPH_DEVICES
from opdiff._devices.environment import describe_environment
from opdiff._devices.switches import switched_on
from opdiff._ops.traits import functional_name
from opdiff._trace import schema
from opdiff._trace.arguments import encode
from opdiff._trace.filters import Filter
from opdiff._trace.model import GRADIENT_OF, GRAPH_BUFFER, GRAPH_CALL, UNNAMED_LEAF, UNSEEN_GRAPH
from opdiff._trace.schema import FOLLOWED, LAUNCH
from opdiff._trace.writer import Place, TraceWriter

_COPIES = ("aten.clone", "aten._to_copy", "aten.contiguous", "aten.to")
_UNFUSED = (
    "On {}, reading each op's result made that op run alone. Nothing was fused, so a fault or a "
    "rounding that only fusion brings about is not in this trace"
)


class Recorder:
    """Shared by all recorded threads. Once `is_open` is false, it does nothing."""

    distributed: Distribution  # set with the hooks

    def __init__(self, writer: TraceWriter, storing: Storing, chosen: Filter) -> None:
        self.is_open = True
        self.failure: str | None = None
        self._last_gradient = schema.NONE
        self.graph_calls = 0
        self.expects_graphs = False
        self.intervenes = False
        self.takes_short_cuts = True
        self.is_filtered, self.spares_ranks = chosen != Filter(), chosen.ranks is not None
        self.correction: Correction | None = None
        self.synced: SyncedRandomness | None = None
        self.follower: Follower | None = None
        self.modules = Modules()
        self.mirrors = Mirrors(self._note_copy)
        self._writer, self._storing = writer, storing
        self._graph_devices: set[str] = set()
        self._lock = threading.RLock()
        self._forms = Forms(writer)
        self._values = PackedValues(writer, storing)
        self._places = Places(writer, self.modules)
        self._sieve = Sieve(chosen, self._places.steps) if self.is_filtered else None
        self._last_place: dict[int, Place] = {}
        self._kernels: set[str] = set()
        self._environment: dict[str, Any] = {}
        self._switches: dict[str, Any] = {}

    @property
    def next_index(self) -> int:
        return self._writer.op_count

    @property
    def level(self) -> str:
        return self._storing.level

    def begin(
        self,
        signature: Signature,
        kwargs: dict[str, Any],
        thread: int,
        scope: Scope | None,
        args: tuple[Any, ...] = (),
    ) -> Call | None:
        """None for an op that gets no record. Neither this nor `finish` uses `_bookkeeping`,
        which would take a tenth of their time."""
        if scope is None and self.leaves_out(signature):
            return None
        with self._lock, torch._C.DisableTorchFunction():
            try:
                return self._begin(signature, args, kwargs, thread, scope) if self.is_open else None
            except BaseException as error:
                self._stop(error)
                return None

    def finish(self, call: Call | None, result: Any, *, raised: bool = False) -> None:
        with self._lock, torch._C.DisableTorchFunction():
            try:
                if call is not None and self.is_open:
                    self._finish(call, result, raised)
            except BaseException as error:
                self._stop(error)

    def run_ordinary(
        self, func: Any, signature: Signature, args: Any, kwargs: dict[str, Any], thread: int
    ) -> tuple[Call | None, Any]:
        """`begin`, the kernel and mostly `finish` too, by the shortest way, for an ordinary op.

        Its tensors are on the CPU. Returns the call if it has yet to be finished, and the result.
        """
        values, inputs = self._values, None
        where: Any
        with self._lock:
            try:
                if self.is_open and (where := self._locate(signature, thread, None)):
                    place = where.place
                    form, tensors = self._forms.of(signature, args, kwargs)
                    if signature.multiplies:
                        self._note_switches(signature, tensors)
                    if (familiar := values.read_familiar(tensors)) is None:
                        inputs = self._read(signature, args, kwargs, tensors, place)
                    else:
                        inputs = familiar
            except BaseException as error:
                self._stop(error)
        if inputs is None:
            return None, run_kernel(func, args, kwargs)
        try:
            is_plain = signature.is_self_contained and not values.has_complex
            result = func._op(*args, **kwargs) if is_plain else run_kernel(func, args, kwargs)
        except BaseException:
            self.finish(Call(signature, where, form, tensors, inputs), None, raised=True)
            raise
        with self._lock:
            try:
                has_gaps = signature.name in _COPIES and values.unfinished(tensors[0])
                if type(result) is not torch.Tensor or not self.is_open or has_gaps:
                    serial = None
                elif not signature.views:
                    serial = values.output_fresh(result, place, signature.name, args)
                else:
                    serial = values.output(result, place, False, True) if familiar else None
                if serial is None:
                    return Call(signature, where, form, tensors, inputs), result
                outcome, writer = self._forms.one_tensor, self._writer
                if where.leaf is not None or where.ends_step or self._storing.zoom:
                    call = Call(signature, where, form, tensors, inputs)
                    self._write(call, outcome, [serial], False)
                    return None, result
                self._places.claim_nodes(where, writer.op_count, signature.name, tensors, ())
                if writer.op(form.identity, place, form.arguments, outcome, inputs, [serial]):
                    self._mind_the_limit()
            except BaseException as error:
                self._stop(error)
        return None, result

    def leaves_out(self, signature: Signature) -> bool:
        """Whether a filter rules out the whole step, and has now counted this op."""
        if self._sieve is None or not self._sieve.rules_out_step():
            return False
        self._leave_out(signature)
        return True

    def admits_graph(self) -> bool:
        """A call of a compiled graph is recorded whole, if its step is."""
        if self._sieve is None:
            return True
        with self._bookkeeping():
            if self._sieve.admits_step(self._places.steps.admit("forward")):
                return True
        self.graph_calls += 1
        return False

    def finish_opaque(self, call: Call, made: list[torch.Tensor]) -> None:
        """`made` are the tensors that ops gave while the code ran, which it may have filled."""
        with self._bookkeeping():
            if not self.is_open:
                return
            values, place = self._values, call.where.place
            written, fresh = values.filled_from_outside(call.tensors, made)
            results = [*(call.tensors[at] for at in written), *fresh]
            outputs = values.observe(results, place, is_sure=False)
            returned = encode(results[0] if len(results) == 1 else results, [])
            pairs = [[at, position] for position, at in enumerate(written)]
            self._write(call, self._forms.outcome(returned, pairs), outputs, False)

    def finish_launch(self, call: Call | None, raised: bool) -> None:
        """A kernel declares no outputs. They are the arguments whose bytes it has changed."""
        with self._bookkeeping():
            if call is not None and self.is_open:
                written, call.pending = self._values.written_by_launch(call.tensors)
                call.form = call.form._replace(written=written)
                self._finish(call, None, raised)

    def follow(self, call: Call, arguments: dict[str, Any], result: Any) -> Any:
        """What the program gets from an op that has just made a choice."""
        if self.follower is None:
            return result
        with self._bookkeeping():
            source = self._places.stacks.source_of(call.where.place.site)
            module = (self.modules.outside(0) or OUTSIDE).path
            forced = self.follower.instead_of(
                call.signature.name, module, source, arguments, result
            )
        if forced is None:
            return result
        signature = Signature(FOLLOWED, kind="opaque", may_draw=False)
        if record := self.begin(
            signature, {"self": arguments["self"]}, call.where.place.thread, None
        ):
            self.finish(record, forced)
        return forced

    def end_step(self) -> None:
        with self._bookkeeping():
            if self.is_open:
                self._places.steps.end()
                self._writer.flush()
                self._mind_the_limit()

    def note(self, topic: str, content: dict[str, Any]) -> None:
        with self._bookkeeping():
            if self.is_open:
                self._writer.note(topic, content)

    def label(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        with self._bookkeeping():
            for name, tensor in tensors:
                self._values.label(self.mirrors.of_weight(local_of(tensor)), name)

    def shown(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that is recorded for one that the program holds."""
        return self.mirrors.of(local_of(tensor))

    def _note_copy(self, copy: torch.Tensor, device: str) -> None:
        with self._bookkeeping():
            self._values.take_as_copy(copy, device)
            kind = device.partition(":")[0]
            if kind in GRAPH_DEVICES and kind not in self._graph_devices:
                self._graph_devices.add(kind)
                self.note("remark", {"text": _UNFUSED.format(kind)})

    def has_run(self, thread: int) -> bool:
        return thread in self._last_place

    def add_results(self, name: str, root: str, outputs: Any, thread: int) -> None:
        # No op is being dispatched now, so the copy from a device must be hidden from the mode.
        with self._bookkeeping(), torch._C._DisableTorchDispatch():
            if self.is_open and (place := self._last_place.get(thread)):
                for path, tensor in named_tensors(name, outputs):
                    if self._sieve and not self._values.is_recorded(tensor):
                        continue
                    value = self._values.read(tensor, place)
                    if self._values.prove(tensor, place):
                        value = self._values.read(tensor, place)
                    self._writer.result(path, self._writer.string(root), value, thread)

    def add_compiled(
        self,
        name: str,
        thread: int,
        scope: Scope,
        arguments: dict[str, Any],
        results: Sequence[torch.Tensor] = (),
        kept: Sequence[torch.Tensor] = (),
        twins: Sequence[torch.Tensor] = (),
    ) -> int:
        """A record of compiled code, which wrote all `results` but `kept`. Returns its index."""
        with self._bookkeeping():
            if not self.is_open:
                return schema.NONE
            self.graph_calls += name == GRAPH_CALL
            signature = Signature(name, kind="compiled", may_draw=False)
            call = self._begin(signature, (), arguments, thread, scope)
            assert call is not None
            outputs = self._values.observe(
                results, call.where.place, kept=kept, twins=twins, is_sure=name != UNSEEN_GRAPH
            )
            self._write(call, self._forms.outcome(encode(results, []), []), outputs, False)
            return self._writer.op_count - 1

    def stand_in(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        with self._bookkeeping():
            self._values.stand_in(copy, original)

    def note_inside(self, signature: Signature, result: torch.Tensor) -> None:
        with self._bookkeeping():
            if self.is_open:
                self._values.note_inside(result, signature.allocates)

    def watch_for_gaps(self) -> None:
        self._values.gaps.watch()

    def gapped_sizes(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        with self._bookkeeping():
            found = ((tensor, self._values.unfinished(tensor)) for tensor in tensors)
            return self._values.gaps.sizes((t, memory) for t, memory in found if memory)
        return set()

    def note_kernel(self, source: str) -> str:
        """Store generated code once. Returns its key."""
        key = xxhash.xxh3_64_hexdigest(source.encode(errors="replace"))
        if key not in self._kernels:
            self._kernels.add(key)
            self.note("kernel", {"key": key, "source": source})
        return key

    def anchored(self) -> contextlib.AbstractContextManager[None]:
        return self._places.stacks.anchored()

    def stack_at(self, frame: FrameType | None) -> Stack:
        with self._bookkeeping():
            return self._places.stacks.at(frame)

    def stack_under(
        self, caller: Stack, lines: Sequence[tuple[str, int, str]], node: tuple[str, str] | None
    ) -> Stack:
        with self._bookkeeping():
            return self._places.stacks.under(caller, lines, node)

    def path_inside(self, modules: list[torch.nn.Module]) -> ModulePath:
        """As if these, whose hooks a compiled graph does not run, had called each other."""
        for module in modules:
            self.label(self.modules.enter(module))
        path = self.modules.outside(0) or OUTSIDE
        for module in reversed(modules):
            self.modules.leave(module)
        return path

    def close(self, error: str | None) -> None:
        with self._bookkeeping():
            if self.is_open:
                self._note_environment()
                if self.follower:
                    self._writer.note("remark", {"text": self.follower.summary()})
                if self._sieve:
                    error = error or self._note_filtered(self._sieve)
                self._writer.finish(error)
                self.is_open = False

    def disown(self) -> None:
        """Stop without writing. The lock may have been held by a thread that a fork left behind."""
        self.is_open = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        with self._lock, torch._C.DisableTorchFunction():
            try:
                yield
            except BaseException as error:
                self._stop(error)

    def _stop(self, error: BaseException) -> None:
        """A failure may leave half a record, so the trace stops at its last whole block."""
        self.is_open = False
        self._writer.abandon()
        self.failure = f"{type(error).__name__} was raised while an op was being stored"
        if isinstance(error, OSError):
            self.failure = error.strerror or str(error)
        warn(f"opdiff stopped recording: {self.failure}. The finished steps are readable.")
        if not isinstance(error, OSError):
            raise error

    def _begin(
        self,
        signature: Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        thread: int,
        scope: Scope | None,
    ) -> Call | None:
        if (where := self._locate(signature, thread, scope)) is None:
            return None
        if signature.name.startswith(LAUNCH):
            where = self._places.at_own_line(where)
        place = where.place
        form, tensors = self._forms.of(signature, args, kwargs)
        chosen = None
        if signature.scatters:
            name = functional_name(signature.name)
            chosen = self._values.before_scatter(name, signature.bind(args, kwargs))
        if signature.kind == "opaque":
            self._values.offer_again(tensors)
        call = Call(
            signature, where, form, tensors, self._read(signature, args, kwargs, tensors, place)
        )
        if form.written:
            written = [tensors[at] for at in form.written]
            call.pending = self._values.prepare(
                written, signature.scatters, chosen, not signature.is_custom
            )
        if signature.may_draw:
            call.note_generator(signature.bind(args, kwargs))
        if signature.multiplies:
            self._note_switches(signature, tensors)
        return call

    def _read(
        self,
        signature: Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        place: Place,
    ) -> list[int]:
        values = self._values
        inputs = [values.read(tensor, place, signature.views) for tensor in tensors]
        if (
            values.gaps.has_unproven
            and not signature.views
            and any(map(values.unfinished, tensors))
        ):
            used = uses(signature, signature.bind(args, kwargs))
            if sum(values.prove(tensor, place, is_read) for tensor, is_read in used):
                return [values.read(tensor, place) for tensor in tensors]
        return inputs

    def _locate(self, signature: Signature, thread: int, scope: Scope | None) -> Whereabouts | None:
        """None for an op that the filter leaves out."""
        if not self._environment:
            self._note_environment()
        where = self._places.locate(thread, scope)
        if self._sieve and scope is None and not self._admits(self._sieve, signature, where):
            self._leave_out(signature)
            return None
        self._last_place[thread] = where.place
        return where

    def _note_switches(self, signature: Signature, tensors: list[torch.Tensor]) -> None:
        switches = switched_on(signature.name, tensors)
        if switches and switches.keys() - self._switches.keys():
            self._switches |= switches
            self._writer.note("environment", switches)

    def _admits(self, sieve: Sieve, signature: Signature, where: Whereabouts) -> bool:
        """An op that is left out still gives its backward ops their place, and may end a step."""
        place = where.place
        module, phase = self._writer.text(place.module), schema.PHASES[place.phase]
        if sieve.admits(place.step, module, signature.name, phase):
            return True
        if signature.kind != "collective":
            self._places.claim_nodes(where, schema.NONE, signature.name, [], [])
        if where.ends_step:
            self.end_step()
        return False

    def _leave_out(self, signature: Signature) -> None:
        assert self._sieve is not None
        self._sieve.left_out += not signature.views
        self._values.filtered_at = self._writer.op_count

    def _finish(self, call: Call, result: Any, raised: bool) -> None:
        signature, place, values = call.signature, call.where.place, self._values
        tensors, outcome = self._forms.outputs(call.form, call.tensors, result)
        if self.correction and not raised:
            self.correction.after(tensors)
        allocates, views = signature.allocates, signature.views
        if views and values.shows_outside_write(call.tensors, tensors):
            call.inputs = [values.read(tensor, place) for tensor in call.tensors]
        for write in call.pending:
            values.commit(write, place, raised)
        if signature.name in _COPIES and len(tensors) == len(call.tensors) == 1:
            values.inherit_gaps(tensors[0], call.tensors[0], place)
        outputs = values.outputs_beside_packed(call, tensors) if values.has_packed else None
        if outputs is None:
            outputs = [values.output(tensor, place, allocates, views) for tensor in tensors]
        self._write(call, outcome, outputs, raised)

    def _write(self, call: Call, outcome: int, outputs: list[int], raised: bool) -> None:
        signature, where, form, writer = call.signature, call.where, call.form, self._writer
        if signature.kind != "collective":  # recorded later, perhaps inside another op
            index = writer.op_count
            self._places.claim_nodes(where, index, signature.name, call.tensors, form.written)
        flags = schema.RAISED if raised else 0
        if signature.may_draw and call.drew_random():
            flags |= schema.DREW_RANDOM
        row = where.place, form.arguments, outcome, call.inputs, outputs, flags, call.rng or 0
        ended_a_block = writer.op(form.identity, *row)
        if self._storing.zoom and signature.name != GRAPH_BUFFER:
            self._storing.count_op()
        if where.leaf is not None and outputs and self.distributed.makes_gradient(call):
            if signature.views:  # autograd has taken it as it is, and it is now a result
                self._values.prove(call.tensors[0], where.place)
            # torch 2.7 detaches a gradient twice.
            if signature.name != "aten.detach" or call.inputs != [self._last_gradient]:
                self._add_gradient(self.shown(where.leaf), outputs[0], where.place)
            self._last_gradient = outputs[0]
        if where.ends_step:
            self.end_step()
        elif ended_a_block:
            self._mind_the_limit()

    def _add_gradient(self, leaf: torch.Tensor, value: int, place: Place) -> None:
        label = self._values.label_of(leaf)
        storage = None if label else self._values.storage_of(leaf)
        name = GRADIENT_OF + (label or UNNAMED_LEAF)
        self._writer.result(name, place.root, value, place.thread, storage)

    def _mind_the_limit(self) -> None:
        if self._storing.is_exhausted():
            self.close(f"it reached {self._storing.limit}")
            warn(f"opdiff stopped recording at {self._storing.limit}. The program runs on.")

    def _note_filtered(self, sieve: Sieve) -> str | None:
        """Returns why the trace is empty, if that is a surprise."""
        self._writer.note("filtered", {"ops": sieve.left_out})
        if self._writer.op_count or not sieve.wants_rank:
            return None
        why = sieve.why_empty(self.modules.children())
        warn(f"opdiff recorded nothing, since {why}.")
        return why

    def _note_environment(self) -> None:
        """At the first op and again at the end, since a script sets its flags as it goes."""
        if (environment := describe_environment()) != self._environment:
            self._environment = environment
            self._writer.note("environment", environment)
