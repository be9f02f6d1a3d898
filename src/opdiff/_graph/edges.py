"""What every op reads, writes and overwrites, as columns, and what follows from that alone."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opdiff._graph.parts import parts_of
from opdiff._graph.versions import Versions
from opdiff._ops import traits
from opdiff._trace import Op, Trace
from opdiff._trace.schema import Table

_READS, _WRITES, _OVERWRITES = 1, 2, 4


class Edges(NamedTuple):
    """From ops, in order, to the numbers of versions."""

    ops: Table
    versions: Table

    def of(self, index: int) -> Table:
        start, stop = self.ops.searchsorted(np.array([index, index + 1], self.ops.dtype))
        return self.versions[start:stop]

    def by(self, is_chosen: Table) -> Table:
        """The versions at the ends of the chosen ops' edges."""
        found: Table = self.versions[is_chosen[self.ops]]
        return found

    def tally(self, is_marked: Table, ops: int) -> Table:
        """For each op, how many of its edges end at a marked version."""
        return np.bincount(self.ops[is_marked[self.versions]], minlength=ops)


def with_own_inputs(op: Op) -> Op:
    """Each input's serial is its position. Whether one is passed twice is no part of a form."""
    inputs = tuple(dataclasses.replace(v, serial=at) for at, v in enumerate(op.input_values))
    return dataclasses.replace(op, input_values=inputs)


def _wiring(op: Op) -> Table:
    """What the op does with each of its operands."""
    found = np.zeros(len(op.input_values) + len(op.output_values), np.uint8)
    if traits.role(op) not in ("view", "allocation"):
        parts = parts_of(with_own_inputs(op))
        found[[value.serial for part in parts for value in part.dependencies]] |= _READS
        found[[len(op.input_values) + at for part in parts for at in part.outputs]] |= _WRITES
        found[list(op.written)] |= _OVERWRITES
    return found


class Flow:
    """Attributes:
    storages, writers: of each version, by its number.
    is_dead: by op, whether all that it wrote is overwritten or dropped before it can matter.
    is_consumed: by version, whether a later op computes with it, itself or through a copy.
    """

    def __init__(self, trace: Trace, roles: Table, is_disposable: Callable[[Op], bool]) -> None:
        self._trace, values = trace, trace.columns.values
        order = np.lexsort((values["storage"], values["writer"]))
        storages, writers = values["storage"][order], values["writer"][order]
        is_new = np.ones(len(order), bool)
        is_new[1:] = (storages[1:] != storages[:-1]) | (writers[1:] != writers[:-1])
        self.storages, self.writers = storages[is_new], writers[is_new]
        self._numbers = np.empty(len(order), np.int32)
        self._numbers[order] = is_new.cumsum() - 1
        self.reads, self.writes, self.overwrites = self._edges()
        is_silent = np.isin(roles, [traits.ROLES.index(r) for r in ("view", "allocation")])
        self.is_dead = self._dead(~is_silent, is_disposable)
        self.is_consumed = self._consumed(roles)

    def marked(self, numbers: Table) -> Table:
        found = np.zeros(len(self.writers), bool)
        found[numbers] = True
        return found

    def as_set(self, is_marked: Table) -> Versions:
        return Versions.of(self.storages[is_marked], self.writers[is_marked])

    def _edges(self) -> list[Edges]:
        columns = self._trace.columns
        forms, which = np.unique(columns.forms, return_inverse=True)
        wirings = [_wiring(self._trace[form]) for form in forms.tolist()]
        starts = np.cumsum([0, *map(len, wirings)])
        table = np.concatenate([*wirings, np.zeros(0, np.uint8)])
        found: dict[int, list[Edges]] = {kind: [] for kind in (_READS, _WRITES, _OVERWRITES)}
        for owners, places, serials in columns.operands_of(np.arange(len(self._trace))):
            uses = table[starts[which[owners]] + places]
            for kind, pieces in found.items():
                at = np.flatnonzero(uses & kind)
                pieces.append(Edges(owners[at].astype(np.int32), self._numbers[serials[at]]))
        return [Edges(*map(np.concatenate, zip(*own, strict=True))) for own in found.values()]

    def _dead(self, acts: Table, is_disposable: Callable[[Op], bool]) -> Table:
        trace, count = self._trace, len(self._trace)
        wanted = np.bincount(self.reads.versions, minlength=len(self.writers))
        wanted[self._numbers[[result.value.serial for result in trace.results]]] += 1
        is_discarded, is_dead = self.marked(self.overwrites.versions), np.zeros(count, bool)
        stacks, known = trace.columns.ops["stack"], dict[int, bool]()
        pending = np.flatnonzero(acts & (self.writes.tally(wanted > 0, count) == 0)).tolist()
        while pending:
            outputs = self.writes.of(index := pending.pop())
            if is_dead[index] or wanted[outputs].any():
                continue
            if (stack := int(stacks[index])) not in known:
                known[stack] = is_disposable(trace[index])
            if known[stack] or (len(outputs) and is_discarded[outputs].all()):
                is_dead[index] = is_discarded[inputs := self.reads.of(index)] = True
                np.subtract.at(wanted, inputs, 1)
                pending += (at for at in self.writers[inputs].tolist() if at >= 0 and acts[at])
        return is_dead

    def _consumed(self, roles: Table) -> Table:
        computes, moves = (roles == traits.ROLES.index(role) for role in ("compute", "move"))
        found = self.marked(self.reads.by(computes & ~self.is_dead))
        for index in np.flatnonzero(moves & ~self.is_dead)[::-1].tolist():
            if found[self.writes.of(index)].any():
                found[self.reads.of(index)] = True
        return found
