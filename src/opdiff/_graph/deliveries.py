"""Which elements of which ranks' tensors a collective brings to one rank."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opdiff._graph.exchanges import exchange_of
from opdiff._graph.jobs import Job
from opdiff._ops.collectives import REDUCTIONS, Stretch
from opdiff._trace import Op, Value


class Held(NamedTuple):
    rank: int
    value: Value


class Delivery(NamedTuple):
    """The flat result is the `terms`, reduced. Each is its stretches of `sent`, end to end."""

    sent: list[Held]
    terms: list[list[Stretch]]
    reduce_op: str | None


def delivery_of(job: Job, op: Op) -> Delivery | None:
    """None where the traces do not say. One without terms brings this rank nothing."""
    exchange, reduce_op = exchange_of(op), op.arguments.get("reduce_op")
    if exchange is None or op.raised or exchange.collective.pattern == "other":
        return None
    if not (exchange.senders and any(value.numel for value in op.output_values)):
        return Delivery([], [], None)
    sent: list[Held] = []
    stretches: list[list[list[Stretch]]] = []  # by sender, and then by part
    for rank, sender in job.senders(exchange).items():
        if sender is None or sender.raised or sender.arguments.get("reduce_op") != reduce_op:
            return None
        stretches.append([])
        for part in exchange.parts(op):
            values = sender.values_of("input")[part]
            share = exchange.share(sender, _count(values), _count(op.output_values[part]))
            if share is None:
                return None
            stretches[-1].append([])
            for value, start, stop in _within(values, share):
                stretches[-1][-1].append((len(sent), start, stop))
                sent.append(Held(rank, value))
    if reduce_op is None:
        terms = [[each for part in zip(*stretches, strict=True) for own in part for each in own]]
    else:
        terms = [[each for part in own for each in part] for own in stretches]
    sizes = {sum(stop - start for _, start, stop in term) for term in terms}
    dtypes = {value.dtype for value in (*op.output_values, *(each.value for each in sent))}
    is_known = reduce_op in (None, *REDUCTIONS) and len(dtypes) == 1
    fits = is_known and sizes == {_count(op.output_values)}
    return Delivery(sent, terms, reduce_op) if fits else None


def _count(values: Sequence[Value]) -> int:
    return sum(value.numel for value in values)


def _within(values: Sequence[Value], share: range) -> Iterator[tuple[Value, int, int]]:
    """Each value's part in a range of all their elements."""
    passed = 0
    for value in values:
        start, stop = max(share.start - passed, 0), min(share.stop - passed, value.numel)
        if start < stop:
            yield value, start, stop
        passed += value.numel
