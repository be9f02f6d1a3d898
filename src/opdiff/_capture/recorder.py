"""Writes one record per op: what it read, where it ran, and what it wrote."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

import torch
import xxhash

from opdiff._capture.distributed.dtensors import local_of
from opdiff._capture.following import FOLLOWED, Follower
from opdiff._capture.modules import OUTSIDE, ModulePath, Modules
from opdiff._capture.places import Places, Scope, Whereabouts
from opdiff._capture.signatures import Signature
from opdiff._capture.stacks import Stack
from opdiff._capture.syncing import SyncedRandomness
from opdiff._capture.values import PendingWrite, Values
from opdiff._devices.backend import rng_fingerprint
from opdiff._devices.environment import describe_environment
from opdiff._devices.switches import switched_on
from opdiff._trace import schema
from opdiff._trace.arguments import encode
from opdiff._trace.model import GRADIENT_OF, GRAPH_CALL, UNNAMED_LEAF
from opdiff._trace.writer import Place, TraceWriter

if TYPE_CHECKING:
    from opdiff._capture.distributed.dispatch import Distributed


@dataclass(slots=True)
class Call:
    """An op whose inputs are recorded and which has yet to finish."""

    signature: Signature
    where: Whereabouts
    arguments: int
    tensors: list[torch.Tensor]
    inputs: list[int]
    written: list[int]
    pending: list[PendingWrite]
    random_source: tuple[torch.device, torch.Generator | None] | None
    rng: int | None


class Correction(Protocol):
    """Changes ops of a rerun, which it knows by their index in the first run's trace."""

    def before(self, index: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments to use instead."""

    def after(self, outputs: list[torch.Tensor]) -> None:
        """May overwrite the outputs."""


class Recorder:
    """Shared by all recorded threads. Once `is_open` is false, it does nothing."""

    distributed: "Distributed"  # set with the hooks

    def __init__(self, writer: TraceWriter, correction: Correction | None, level: str) -> None:
        self.is_open = True
        self.correction = correction
        self.failure: str | None = None
        self.level = level
        self.graph_calls = 0
        self.expects_graphs = False
        self.synced: SyncedRandomness | None = None
        self.follower: Follower | None = None
        self.modules = Modules()
        self._writer = writer
        self._lock = threading.RLock()
        self._values = Values(writer, level)
        self._places = Places(writer, self.modules)
        self._last_place: dict[int, Place] = {}
        self._json: dict[str, int] = {}
        self._kernels: set[str] = set()
        self._environment: dict[str, Any] = {}
        self._switches: dict[str, Any] = {}

    @property
    def next_index(self) -> int:
        return self._writer.op_count

    def begin(
        self, signature: Signature, arguments: dict[str, Any], thread: int, scope: Scope | None
    ) -> Call | None:
        with self._bookkeeping():
            if self.is_open:
                return self._begin(signature, arguments, thread, scope)
        return None

    def finish(self, call: Call, result: Any, *, raised: bool = False) -> None:
        with self._bookkeeping():
            if self.is_open:
                self._finish(call, result, raised)

    def finish_opaque(self, call: Call, made: list[torch.Tensor]) -> None:
        """`made` are the tensors that ops gave while the code ran, which it may have filled."""
        with self._bookkeeping():
            if not self.is_open:
                return
            values, place = self._values, call.where.place
            written, fresh = values.filled_from_outside(call.tensors, made)
            results = [*(call.tensors[at] for at in written), *fresh]
            outputs = [values.observe(tensor, place, is_new=True) for tensor in results]
            returned = encode(results[0] if len(results) == 1 else results, [])
            pairs = [[at, position] for position, at in enumerate(written)]
            self._write(call, {"returned": returned, "written": pairs}, outputs, False)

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

    def note(self, topic: str, content: dict[str, Any]) -> None:
        with self._bookkeeping():
            if self.is_open:
                self._writer.note(topic, content)

    def label(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        with self._bookkeeping():
            for name, tensor in tensors:
                self._values.label(local_of(tensor), name)

    def add_results(self, name: str, root: str, outputs: Any, thread: int) -> None:
        # No op is being dispatched now, so the copy from a device must be hidden from the mode.
        with self._bookkeeping(), torch._C._DisableTorchDispatch():
            if self.is_open and (place := self._last_place.get(thread)):
                for path, tensor in named_tensors(name, outputs):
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
    ) -> int:
        """A record of compiled code, which wrote all `results` but `kept`. Returns its index."""
        with self._bookkeeping():
            if not self.is_open:
                return schema.NONE
            self.graph_calls += name == GRAPH_CALL
            signature = Signature(name, kind="compiled", may_draw=False)
            call = self._begin(signature, arguments, thread, scope)
            old = set(map(id, kept))
            place = call.where.place
            outputs = [self._values.observe(t, place, is_new=id(t) not in old) for t in results]
            self._write(call, {"returned": encode(results, []), "written": []}, outputs, False)
            return self._writer.op_count - 1

    def stand_in(self, copy: torch.Tensor, original: torch.Tensor) -> None:
        with self._bookkeeping():
            self._values.stand_in(copy, original)

    def note_kernel(self, source: str) -> str:
        """Store generated code once. Returns its key."""
        key = xxhash.xxh3_64_hexdigest(source.encode(errors="replace"))
        if key not in self._kernels:
            self._kernels.add(key)
            self.note("kernel", {"key": key, "source": source})
        return key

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
                self._writer.finish(error)
                self.is_open = False

    def disown(self) -> None:
        """Stop without writing. The lock may have been held by a thread that a fork left behind."""
        self.is_open = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """A failure here may leave half a record, so the trace stops at its last whole block."""
        with self._lock, torch._C.DisableTorchFunction():
            try:
                yield
            except BaseException as error:
                self.is_open = False
                self._writer.abandon()
                if not isinstance(error, OSError):
                    self.failure = f"{type(error).__name__} was raised while an op was being stored"
                    raise
                self.failure = error.strerror or str(error)
                warnings.warn(
                    f"opdiff stopped recording: {self.failure}. The finished steps are readable.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _begin(
        self, signature: Signature, arguments: dict[str, Any], thread: int, scope: Scope | None
    ) -> Call:
        if not self._environment:
            self._note_environment()
        where = self._places.locate(thread, scope)
        place = self._last_place[thread] = where.place
        tensors: list[torch.Tensor] = []
        written: list[int] = []
        encoded = {}
        written_names = signature.written_names(arguments)
        for name, argument in arguments.items():
            first = len(tensors)
            encoded[name] = encode(argument, tensors)
            if name in written_names:
                written += range(first, len(tensors))
        inputs = [self._values.read(t, place, for_view=signature.views) for t in tensors]
        if (switches := switched_on(signature.name, tensors)).keys() - self._switches.keys():
            self._switches |= switches
            self._writer.note("environment", switches)
        random_source = _random_source(arguments, tensors) if signature.may_draw else None
        return Call(
            signature=signature,
            where=where,
            arguments=self._intern(encoded),
            tensors=tensors,
            inputs=inputs,
            written=written,
            pending=self._values.prepare([tensors[at] for at in written], signature.scatters),
            random_source=random_source,
            rng=rng_fingerprint(*random_source) if random_source else None,
        )

    def _finish(self, call: Call, result: Any, raised: bool) -> None:
        signature, place = call.signature, call.where.place
        tensors, outcome = _outcome(call, result)
        if self.correction and not raised:
            self.correction.after(tensors)
        if signature.views and self._values.shows_outside_write(call.tensors, tensors):
            call.inputs = [self._values.read(tensor, place) for tensor in call.tensors]
        for write in call.pending:
            self._values.commit(write, place, signature.scatters)
        outputs = [
            self._values.output(t, place, allocates=signature.allocates, views=signature.views)
            for t in tensors
        ]
        self._write(call, outcome, outputs, raised)

    def _write(self, call: Call, outcome: dict[str, Any], outputs: list[int], raised: bool) -> None:
        signature, place, writer = call.signature, call.where.place, self._writer
        if signature.kind != "collective":  # recorded later, perhaps inside another op
            self._places.claim_nodes(call.where, signature.name, call.tensors, call.written)
        identity = writer.string(signature.name), writer.string(signature.overload)
        writer.op(
            (*identity, schema.KINDS.index(signature.kind)),
            place,
            call.arguments,
            self._intern(outcome),
            call.inputs,
            outputs,
            schema.RAISED * raised | schema.DREW_RANDOM * _drew_random(call),
            call.rng or 0,
        )
        if call.where.leaf is not None and outputs:
            name = GRADIENT_OF + (self._values.label_of(local_of(call.where.leaf)) or UNNAMED_LEAF)
            writer.result(name, place.root, outputs[0], place.thread)
        if call.where.ends_step:
            self.end_step()

    def _intern(self, data: Any) -> int:
        key = repr(data)  # several times quicker than making the JSON
        if (number := self._json.get(key)) is None:
            number = self._json[key] = self._writer.json(data)
        return number

    def _note_environment(self) -> None:
        """At the first op and again at the end, since a script sets its flags as it goes."""
        if (environment := describe_environment()) != self._environment:
            self._environment = environment
            self._writer.note("environment", environment)


def _outcome(call: Call, result: Any) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """The outputs: what the op returned, then any other argument that it wrote."""
    tensors: list[torch.Tensor] = []
    returned = encode(result, tensors)
    position_of = {id(tensor): position for position, tensor in enumerate(tensors)}
    written = []
    for at in call.written:
        if id(call.tensors[at]) not in position_of:
            position_of[id(call.tensors[at])] = len(tensors)
            tensors.append(call.tensors[at])
        written.append([at, position_of[id(call.tensors[at])]])
    return tensors, {"returned": returned, "written": written}


def _random_source(
    arguments: dict[str, Any], tensors: list[torch.Tensor]
) -> tuple[torch.device, torch.Generator | None]:
    device = arguments.get("device")
    if not isinstance(device, torch.device):
        device = tensors[0].device if tensors else torch.device("cpu")
    generator = arguments.get("generator")
    return device, generator if isinstance(generator, torch.Generator) else None


def _drew_random(call: Call) -> bool:
    """Attention without dropout is tagged as random, and a custom op that draws is not."""
    if call.random_source is None or call.rng is None:
        return call.signature.seeded
    return rng_fingerprint(*call.random_source) != call.rng


def named_tensors(name: str, item: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    members: Any = ()
    if isinstance(item, torch.Tensor):
        yield name, item
    elif isinstance(item, Mapping):
        members = ((f"{name}.{key}", member) for key, member in item.items())
    elif isinstance(item, list | tuple):
        members = ((f"{name}[{place}]", member) for place, member in enumerate(item))
    elif dataclasses.is_dataclass(item):
        members = (
            (f"{name}.{f.name}", getattr(item, f.name, None)) for f in dataclasses.fields(item)
        )
    for path, member in members if depth < 6 else ():
        yield from named_tensors(path, member, depth + 1)
