"""Answers questions about all of a trace's ops at once, without making an object for each."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdiff._trace.files import damaged
from opdiff._trace.schema import NONE, Table, Tables

_BATCH = 1 << 16  # operands looked at together
_FORM = "name overload kind flags phase module site arguments outcome inputs outputs"
_ODD = np.uint64(0x9E3779B97F4A7C15)


def narrowed(table: Table) -> Table:
    """With each column in 16 or 32 bits where its numbers fit, which halves a long trace."""

    def least(column: Table) -> Any:
        largest = int(column.max(initial=0))
        fitting = (t for t in (np.int16, np.int32) if largest < np.iinfo(t).max // 2)
        return column.dtype if column.itemsize == 1 else next(fitting, column.dtype)

    if table.dtype.names is None:
        return table.astype(least(table))
    return table.astype([(name, least(table[name])) for name in table.dtype.names])


def digest(*columns: Table) -> Table:
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        total += column.astype(np.uint64) + np.uint64(1)
        total *= _ODD
        total ^= total >> np.uint64(29)
    return total


class Operands(NamedTuple):
    """`owners` counts among the ops that were asked about, and `places` within each op."""

    owners: Table
    places: Table
    serials: Table


class Columns:
    def __init__(self, path: Path, tables: Tables) -> None:
        self.ops, self.values = tables["ops"], tables["values"]
        self._path, self.operands, self._buffers = path, tables["operands"], tables["buffers"]

    @functools.cached_property
    def forms(self) -> Table:
        """For each op, the first one of its form.

        Ops of one form differ only in their step, thread and callers, and in which tensors they
        have: not in name, line or arguments, nor in how those tensors are laid out and stored.
        """
        digests = digest(*(self.ops[name] for name in _FORM.split()))
        for owners, places, serials in self._batches(np.arange(len(self.ops)), outputs_only=False):
            values = self.values[serials]
            is_late = np.maximum(values["writer"], values["producer"]) >= owners
            if len(late := owners[is_late & (places < self.ops["inputs"][owners])]):
                raise damaged(self._path, f"op {late[0]} reads what a later op wrote")
            buffers = self._buffers_of(values)
            stored = buffers["size"], buffers["stored"] > 0, values["writer"] == owners
            np.add.at(digests, owners, digest(places, values["layout"], values["state"], *stored))
        _, firsts, forms = np.unique(digests, return_index=True, return_inverse=True)
        return firsts.astype(np.int32)[forms]

    def by_form(
        self, answer: Callable[[int], Any], dtype: Any, indices: Table | None = None
    ) -> Table:
        """For each of these ops, or of all, the answer for the first op of its form."""
        forms = self.forms if indices is None else self.forms[indices]
        firsts, which = np.unique(forms, return_inverse=True)
        return np.fromiter(map(answer, firsts.tolist()), dtype, len(firsts))[which]

    def outputs(self, indices: Table) -> Iterator[Operands]:
        return self._batches(indices, outputs_only=True)

    def inputs(self) -> Iterator[Operands]:
        """Of every op."""
        for found in self._batches(np.arange(len(self.ops)), outputs_only=False):
            is_input = found.places < self.ops["inputs"][found.owners]
            yield Operands(*(column[is_input] for column in found))

    def operands_of(self, indices: Table) -> Iterator[Operands]:
        return self._batches(indices, outputs_only=False)

    def at(self, indices: Table, place: int) -> Table:
        """The serial of each op's operand at that place. Outputs come after the inputs."""
        found: Table = self.operands[self.ops["operands"][indices].astype(np.int64) + place]
        return found

    def large_inputs(self, indices: Table, least: int) -> Table:
        """For each op, a digest of its inputs whose buffers have at least that many bytes."""
        digests = np.zeros(len(indices), np.uint64)
        if self._buffers["size"].max(initial=0) < least:
            return digests
        for owners, places, serials in self.operands_of(indices):
            values = self.values[serials]
            is_large = self._buffers_of(values)["size"] >= least
            is_large &= places < self.ops["inputs"][indices[owners]]
            found = digest(places[is_large], values["buffer"][is_large])
            np.add.at(digests, owners[is_large], found)
        return digests

    def same_outputs(self, indices: Table, other: "Columns", partners: Table) -> Table:
        """Whether the hashes show equal bytes at equal offsets. Partners have as many outputs."""
        same = np.ones(len(indices), bool)
        for mine, theirs in zip(self.outputs(indices), other.outputs(partners), strict=True):
            left, right = self.values[mine.serials], other.values[theirs.serials]
            a, b = self._buffers_of(left), other._buffers_of(right)
            is_equal = (a["hash_high"] == b["hash_high"]) & (a["hash_low"] == b["hash_low"])
            is_whole = (a["base"] <= NONE) & (b["base"] <= NONE) & (a["stored"] > 0)
            same[mine.owners[~(is_equal & is_whole & (left["offset"] == right["offset"]))]] = False
        return same

    def _batches(self, indices: Table, *, outputs_only: bool) -> Iterator[Operands]:
        starts, inputs, counts = (
            self.ops[name][indices].astype(np.int64) for name in ("operands", "inputs", "outputs")
        )
        if outputs_only:
            starts += inputs
        else:
            counts += inputs
        cuts = (np.flatnonzero(np.diff(counts.cumsum() // _BATCH)) + 1).tolist()
        for first, last in zip([0, *cuts], [*cuts, len(indices)], strict=True):
            sizes = counts[first:last]
            owners = np.arange(first, last).repeat(sizes)
            places = np.arange(len(owners)) - (sizes.cumsum() - sizes).repeat(sizes)
            yield Operands(owners, places, self.operands[starts[owners] + places])

    @functools.cached_property
    def _buffer_rows(self) -> Table:
        """By id, with one more at the end for every id that has no row."""
        rows = np.full(int(self._buffers["id"].max(initial=NONE)) + 2, NONE, np.int32)
        rows[self._buffers["id"]] = np.arange(len(self._buffers))
        return rows

    def _buffers_of(self, values: Table) -> Table:
        """All zeros for a value that has none."""
        ids = values["buffer"].astype(np.int64)
        rows = self._buffer_rows[np.minimum(ids, len(self._buffer_rows) - 1)]
        found = np.zeros(len(rows), self._buffers.dtype)
        found[rows != NONE] = self._buffers[rows[rows != NONE]]
        return found
