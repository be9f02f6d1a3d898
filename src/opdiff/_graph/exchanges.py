"""Reads a collective's record: who took part, and which of their records belong to it."""

from collections.abc import Hashable
from dataclasses import dataclass

from opdiff._ops.collectives import COLLECTIVES, Collective
from opdiff._trace import Op


@dataclass(frozen=True, slots=True)
class Exchange:
    """`key` is the same on every rank. `member` and `peer` are positions in `ranks`."""

    key: Hashable
    collective: Collective
    ranks: tuple[int, ...]
    member: int
    peer: int
    pieces: tuple[int, ...]

    @property
    def senders(self) -> tuple[int, ...]:
        """The ranks whose inputs make this rank's result."""
        pattern = self.collective.pattern
        if pattern in ("broadcast", "scatter", "recv"):
            return (self.ranks[self.peer],)
        is_unused = pattern in ("reduce", "gather") and self.member != self.peer
        return () if is_unused or pattern in ("send", "barrier") else self.ranks

    def share(self, sender: Op, sent: int, received: int) -> range | None:
        """Which of one rank's elements are meant for this one. None if the ranks disagree."""
        pattern, member = self.collective.pattern, self.member
        if pattern == "all_to_all":
            theirs = exchange_of(sender)
            if theirs is None or len(theirs.pieces) <= member or sum(theirs.pieces) > sent:
                return None
            return range(sum(theirs.pieces[:member]), sum(theirs.pieces[: member + 1]))
        if pattern not in ("scatter", "reduce_scatter"):
            return range(sent)
        is_even = sent == received * len(self.ranks)
        return range(member * received, (member + 1) * received) if is_even else None

    def parts(self, op: Op) -> list[slice]:
        """Of the tensors sent and received, those of each collective that the call stands for."""
        count = len(op.output_values) if self.collective.is_coalesced else 0
        return [slice(at, at + 1) for at in range(count)] or [slice(None)]


def _are_counts(items: object) -> bool:
    return isinstance(items, list) and all(type(item) is int and item >= 0 for item in items)


def exchange_of(op: Op) -> Exchange | None:
    """None where the record does not say, as for a receive from any source."""
    collective, given = COLLECTIVES.get(op.name), op.arguments.get("exchange")
    if collective is None or not isinstance(given, dict):
        return None
    ranks, pieces, peer = given.get("ranks"), given.get("pieces", []), op.arguments.get("peer", 0)
    member, number = given.get("member"), given.get("number")
    if not all(map(_are_counts, (ranks, pieces, [member, number, peer]))):
        return None
    assert isinstance(ranks, list) and isinstance(member, int)
    if max(member, peer) >= len(ranks):
        return None
    ends = {"send": (member, peer), "recv": (peer, member)}.get(collective.pattern)
    key = repr(given.get("group")), tuple(ranks), ends, repr(given.get("tag")), number
    return Exchange(key, collective, tuple(ranks), member, peer, tuple(pieces))
