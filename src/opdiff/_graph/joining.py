"""Writes a job's traces as one, in which each collective is a pure op on what the ranks sent."""

import dataclasses
import functools
import itertools
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from opdiff._graph.deliveries import Delivery, Held, delivery_of
from opdiff._graph.jobs import Job
from opdiff._ops import traits
from opdiff._ops.collectives import RECEIVED, REDUCED, reduced
from opdiff._trace import Layout, Op, Result, Value, Version
from opdiff._trace.arguments import positions
from opdiff._trace.rewriting import Copier, notes_of
from opdiff._trace.schema import INITIALISED, KINDS, NONE
from opdiff._trace.writer import Place, TraceWriter


class Whole(NamedTuple):
    """One tensor made of the ranks' shares: joined along a dimension, or by a reduce op."""

    shares: Sequence[Held]
    by: int | str = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Gathering:
    """Results that are given as `wholes`, with the name of `like`, once the ranks are `after`."""

    like: Result
    wholes: Sequence[Whole]
    after: Mapping[int, int]


class Joined(NamedTuple):
    """Attributes:
    origins: each op's rank, and its index there.
    added: the ops that no rank ran. Each has the origin of the one that it follows from.
    unfollowed: collectives that are left as they were recorded.
    """

    origins: list[tuple[int, int]]
    added: list[int]
    unfollowed: list[tuple[int, Op]]


class Plan(NamedTuple):
    """The results of the new trace, and settings for its environment.

    Each rank's `copies` are not to count among the results, since another rank has them too.
    """

    gatherings: Sequence[Gathering]
    copies: Mapping[int, Collection[Version]]
    settings: dict[str, Any]


def join(job: Job, plan: Plan, path: Path) -> Joined:
    writer = TraceWriter(path, overwrite=False)
    try:
        joiner = _Joiner(job, writer, plan)
        joiner.run()
        notes = (note for trace in job.traces.values() for note in notes_of(trace))
        for topic, content in {repr(note): note for note in notes if note[0] != "rank"}.values():
            writer.note(topic, content)
        writer.note("environment", plan.settings)
        ends = (f"On rank {r}: {t.ended_early}" for r, t in job.traces.items() if t.ended_early)
        writer.finish(next(ends, None))
    finally:
        writer.abandon()
    return joiner.joined


class _Joiner:
    def __init__(self, job: Job, writer: TraceWriter, plan: Plan) -> None:
        self.joined, self._copies, gatherings = Joined([], [], []), plan.copies, plan.gatherings
        self._job, self._writer, self._storages = job, writer, itertools.count()
        self._done = dict.fromkeys(job.traces, 0)
        self._indices: dict[int, dict[int, int]] = {rank: {} for rank in job.traces}
        self._latest: dict[int, dict[int, Value]] = {rank: {} for rank in job.traces}
        self._copiers = {
            rank: Copier(trace, writer, "full", self._indices[rank], self._storages)
            for rank, trace in job.traces.items()
        }
        self._delivery = functools.lru_cache(2 * len(job.traces))(lambda op: delivery_of(job, op))
        self._awaited = Counter({each: len(each.after) for each in gatherings})
        self._due = {
            rank: deque(
                sorted((g for g in gatherings if rank in g.after), key=lambda g: g.after[rank])
            )
            for rank in job.traces
        }

    def run(self) -> None:
        """The ranks go in step, so that the first fault of any rank is the first in the trace."""
        traces = self._job.traces
        while left := {r: traces[r][at] for r, at in self._done.items() if at < len(traces[r])}:
            step = min(op.step for op in left.values())
            behind = [rank for rank, op in left.items() if op.step == step]
            if not (sum(map(self._take_turn, behind)) or any(map(self._take_turn, left))):
                # Ranks that wait for each other have records that do not belong together.
                self._write(*next(iter(left.items())), None)

    def _take_turn(self, rank: int) -> bool:
        """Up to its next op that computes, or to the end of a compiled call. False if it waits."""
        trace, start = self._job.traces[rank], self._done[rank]
        for op in map(trace.__getitem__, range(start, len(trace))):
            delivery = self._delivery(op) if op.kind == "collective" else None
            if delivery and not all(map(self._exists, delivery.sent)):
                break
            self._write(rank, op, delivery)
            if traits.role(op) == "compute" and op.parent is None:
                break
        return self._done[rank] > start

    def _exists(self, held: Held) -> bool:
        makers = held.value.writer, held.value.producer
        return all(at is None or at < self._done[held.rank] for at in makers)

    def _write(self, rank: int, op: Op, delivery: Delivery | None) -> None:
        if delivery is None or delivery.terms:  # a send is part of its receiver's op
            self._copy(rank, op, delivery)
        self._done[rank] += 1
        while self._due[rank] and self._due[rank][0].after[rank] <= self._done[rank]:
            self._awaited[gathering := self._due[rank].popleft()] -= 1
            for whole in () if self._awaited[gathering] else gathering.wholes:
                self._copiers[whole.shares[0].rank].result(gathering.like, self._assembled(whole))

    def _copy(self, rank: int, op: Op, delivery: Delivery | None) -> None:
        self._indices[rank][op.index] = self._writer.op_count
        self.joined.origins.append((rank, op.index))
        if delivery:
            self._deliver(rank, op, delivery)
        else:
            self._copiers[rank].op(op)
            self.joined.unfollowed.extend([(rank, op)] * (op.kind == "collective"))
        for value in (each for each in op.output_values if each.writer == op.index):
            if op.written:
                self._latest[rank][value.storage] = value
            if op.parent is None and value.version in self._copies[rank]:
                self._absorb(Held(rank, value))

    def _deliver(self, rank: int, op: Op, delivery: Delivery) -> None:
        targets = [at for at in positions(op.arguments.get("out")) if at in op.written]
        # It was given its targets when it was issued. Others may have written beside them since.
        given, latest = (op.input_values[at] for at in targets), self._latest[rank]
        filled = [Held(rank, latest.get(value.storage, value)) for value in given]
        count = len(delivery.sent)
        arguments = _arguments_of(delivery) | {"out": _slots(count, count + len(targets))}
        written = {place: op.written[at] for place, at in enumerate(targets, count)}
        name = REDUCED if delivery.reduce_op else RECEIVED
        inputs = self._serials([*delivery.sent, *filled])
        outputs = self._serials([Held(rank, value) for value in op.output_values])
        self._op(name, self._copiers[rank].place(op), arguments, inputs, outputs, written)

    def _absorb(self, copy: Held) -> None:
        """What an op reads and overwrites is no result. Nor is its own output, which is empty."""
        arguments = _arguments_of(Delivery([copy], [[(0, 0, 0)]], None)) | {"out": _slots(1, 2)}
        nothing = torch.empty(0, dtype=copy.value.dtype)
        self._add(RECEIVED, arguments, [copy, copy], nothing, {1: 0})

    def _assembled(self, whole: Whole) -> int:
        shares = whole.shares
        if len(shares) == 1:
            return self._serials(shares)[0]
        first, tensors = shares[0].value, [share.value.peek() for share in shares]
        if isinstance(whole.by, int):
            arguments = {"tensors": _slots(0, len(shares)), "dim": whole.by}
            return self._add("aten.cat", arguments, shares, torch.cat(tensors, whole.by), {})
        terms = [[(at, 0, first.numel)] for at in range(len(shares))]
        wide = [each.double() if each.is_floating_point() else each for each in tensors]
        arguments = _arguments_of(Delivery(list(shares), terms, whole.by))
        return self._add(REDUCED, arguments, shares, reduced(wide, whole.by).to(first.dtype), {})

    def _add(
        self,
        name: str,
        arguments: dict[str, Any],
        inputs: Sequence[Held],
        output: torch.Tensor,
        written: Mapping[int, int],
    ) -> int:
        """An op that no rank ran, at the line that made its first input. Returns its output."""
        (rank, first), serials = inputs[0], self._serials(inputs)
        maker = self._job.traces[rank][first.writer or 0]
        self.joined.added.append(self._writer.op_count)
        self.joined.origins.append((rank, maker.index))
        place = self._copiers[rank].place(maker)._replace(parent=NONE)
        self._op(
            name, place, arguments, serials, [serial := self._new_value(output, first)], written
        )
        return serial

    def _new_value(self, tensor: torch.Tensor, like: Value) -> int:
        """The output of the next op."""
        writer, flat = self._writer, tensor.flatten().contiguous()
        strides = torch.empty(tensor.shape, device="meta").stride()
        layout = writer.layout(Layout(tensor.dtype, tuple(tensor.shape), strides, like.device))
        data = flat.view(torch.uint8).numpy()
        buffer = writer.buffer(data, xxhash.xxh3_128_intdigest(data.data)) if len(data) else NONE
        index = writer.op_count
        return writer.value(layout, 0, buffer, next(self._storages), index, index, 0, INITIALISED)

    def _serials(self, values: Sequence[Held]) -> list[int]:
        return [self._copiers[rank].value(value, is_used=True) for rank, value in values]

    def _op(
        self,
        name: str,
        place: Place,
        arguments: dict[str, Any],
        inputs: list[int],
        outputs: list[int],
        written: Mapping[int, int],
    ) -> None:
        writer = self._writer
        identity = writer.string(name), writer.string("default"), KINDS.index("op")
        outcome = writer.json({"returned": _slots(0, len(outputs)), "written": [*written.items()]})
        writer.op(identity, place, writer.json(arguments), outcome, inputs, outputs)


def _slots(start: int, stop: int) -> list[dict[str, int]]:
    return [{"tensor": position} for position in range(start, stop)]


def _arguments_of(delivery: Delivery) -> dict[str, Any]:
    how = {"reduce_op": delivery.reduce_op} if delivery.reduce_op else {}
    return {"input": _slots(0, len(delivery.sent)), "terms": delivery.terms, **how}
