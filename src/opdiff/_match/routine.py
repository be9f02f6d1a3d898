"""Links the rows of an alignment that need no look of their own, by columns.

Such a row has the same plain call on both sides, with right kernels and one measured output. It is
linked if earlier rows vouch for its inputs: those that wrote them, or that read the same before.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opdiff._check.kernels import Checks
from opdiff._evidence.constants import argument_differences
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import SIDES, Side
from opdiff._findings.figures import are_known
from opdiff._findings.packed import TABLED, Kind
from opdiff._graph.edges import with_own_inputs
from opdiff._match.errors import Errors
from opdiff._match.identical import is_ordinary
from opdiff._match.links import Links
from opdiff._match.listing import Listing, usual_budget
from opdiff._match.pairs import Pair
from opdiff._ops import traits
from opdiff._thresholds import RELATED
from opdiff._trace.columns import digest
from opdiff._trace.schema import NONE, PHASES, Table

_INPUTS = 4  # at most
_FEWEST = 4  # pairs of two forms, for which working out their template pays


class _Template(NamedTuple):
    """What all pairs of two forms share. `reads` are positions among the inputs."""

    reads: list[int]
    budget: float
    kind: Kind


class Block(NamedTuple):
    """The routine ones among some rows.

    Attributes:
        needs: for each input, a position in `Routine.facts` that must be true.
        inputs: for each side and input, its serial, or `NONE`.
        drifts: the gaps that count as rounding in a forward pass.
    """

    table: Table
    needs: Table
    inputs: Table
    drifts: Table


class Routine:
    """`facts` has two flags for each of the candidate's ops: that it is linked, and that all its
    inputs are as well. The last is always true, and the one before it never."""

    def __init__(
        self,
        links: Links,
        checks: Mapping[Side, Checks],
        tolerance: Tolerance,
        errors: Errors,
        listing: Listing,
    ) -> None:
        self._links, self._checks, self._tolerance = links, checks, tolerance
        self._errors, self._listing = errors, listing
        self._columns = [trace.columns for trace in links.traces]
        self.facts = np.zeros(2 * len(links.identical) + 2, bool)
        self.facts[-1] = True
        self._is_lone = np.zeros(len(links.identical) + 1, bool)  # one output, which is compared
        self._numbers: dict[int, int] = {}  # of templates, by both forms
        self._templates: list[_Template] = []
        self._shapes: dict[tuple[tuple[int, ...], ...], int] = {}
        self._geometry = functools.cache(self._read_geometry)

    def block(self, start: int, stop: int, figures: Table, are_equal: Table) -> Block:
        rows = self._links.rows
        at = np.flatnonzero(are_known(figures[start:stop]) | are_equal[start:stop]) + start
        for columns, own in zip(self._columns, (rows.reference, rows.candidate), strict=True):
            at = at[columns.ops["outputs"][own[at]] == 1]
        self._is_lone[rows.candidate[at]] = True
        at = at[self._are_sound(at, figures[at])]
        kinds = self._kinds(rows.reference[at], rows.candidate[at])
        table = np.zeros((kinds != NONE).sum(), TABLED)
        table["row"], table["kind"] = (at := at[kinds != NONE]), kinds[kinds != NONE]
        table["reference"], table["candidate"] = rows.reference[at], rows.candidate[at]
        table["figures"] = figures[at]
        ops, gaps = self._columns[1].ops[table["candidate"]], table["figures"]["relative_l2"]
        table["step"] = ops["step"]
        outputs = self._columns[1].operands[ops["operands"].astype(np.int64) + ops["inputs"]]
        storages = self._columns[1].values["storage"][outputs]
        self._errors.measured_lone(storages, table["candidate"], gaps)
        inputs = self._inputs(table)
        is_drift = (ops["phase"] == PHASES.index("forward")) & (gaps < RELATED)
        return Block(table, self._needs(table, inputs), inputs, gaps * is_drift)

    def _are_sound(self, rows: Table, figures: Table) -> Table:
        found: Table = figures["max_abs_error"] > 0
        if self._tolerance.is_given:
            found &= figures["share_off"] == 0
        for side in () if self._tolerance.is_given else SIDES:
            found &= self._checks[side].scores[getattr(self._links.rows, side)[rows]] <= 1
        return found

    def _kinds(self, reference: Table, candidate: Table) -> Table:
        left, right = self._columns
        both = left.forms[reference].astype(np.int64) << 32 | right.forms[candidate]
        forms, which, counts = np.unique(both, return_inverse=True, return_counts=True)
        for form in forms[counts >= _FEWEST].tolist():
            if form not in self._numbers:
                template = self._template(form >> 32, form & 0xFFFFFFFF)
                self._numbers[form] = len(self._templates) if template else NONE
                self._templates += [template] if template else []
        numbers = np.array([self._numbers.get(form, NONE) for form in forms.tolist()], np.int32)
        found: Table = numbers[which]
        return found

    def _template(self, *indices: int) -> _Template | None:
        traces = zip(self._links.traces, indices, strict=True)
        a, b = (with_own_inputs(trace[index]) for trace, index in traces)
        pair = Pair(a, b, True, self._tolerance)
        is_plain = (
            (a.name, a.overload, list(a.arguments)) == (b.name, b.overload, list(b.arguments))
            and all(is_ordinary(op) and op.rng is None for op in pair.ops)
            and not any(map(traits.is_grad_scalers, pair.ops))
            and traits.scalar_arguments(a).keys() == traits.scalar_arguments(b).keys()
            and not argument_differences(a, b, lambda *_: False)
            and not (pair.has_unmatched_inputs or pair.has_other_shapes or pair.overwritten)
            and len(pair.inputs) <= _INPUTS
            and all(left.serial == right.serial for left, right in pair.inputs)
            and all(value.fills_storage for value in pair.outputs[0])
        )
        kind = b.name, b.phase, b.module, b.source, b.output_values[0].shape
        reads = [value.serial for _, value in pair.inputs]
        return _Template(reads, usual_budget(pair), kind) if is_plain else None

    def _inputs(self, table: Table) -> Table:
        padded = [(t.reads + [NONE] * _INPUTS)[:_INPUTS] for t in self._templates]
        places = np.array(padded, np.int64).reshape(-1, _INPUTS)[table["kind"]]
        starts = (c.ops["operands"][table[s]] for s, c in zip(SIDES, self._columns, strict=True))
        found = [
            c.operands[at[:, None] + places] for c, at in zip(self._columns, starts, strict=True)
        ]
        return np.where(places == NONE, NONE, found)

    def _needs(self, table: Table, inputs: Table) -> Table:
        needs = np.full(inputs.shape[1:], -1, np.int64)
        owners, places = np.nonzero((inputs[1] != NONE) & (not self._tolerance.is_given))
        serials = inputs[:, owners, places]
        is_written = self._are_written_alike(serials)
        needs[owners, places] = 2 * self._columns[1].values["writer"][serials[1]].astype(np.int64)
        owners, places, serials = owners[~is_written], places[~is_written], serials[:, ~is_written]
        _, firsts, which = np.unique(self._keys(serials), return_index=True, return_inverse=True)
        readers = owners[firsts][which]
        vouchers = 2 * table["candidate"][readers].astype(np.int64) + 1
        needs[owners, places] = np.where(readers == owners, -2, vouchers)
        return needs

    def _are_written_alike(self, serials: Table) -> Table:
        """As `Links.are_linked` has it for values at one place in the outputs of partners."""
        left, right = (c.values[own] for c, own in zip(self._columns, serials, strict=True))
        found: Table = self._is_lone[right["writer"]]
        found &= self._links.partners["candidate"][right["writer"]] == left["writer"]
        at = np.flatnonzero(found)
        ops = (c.ops[v["writer"][at]] for c, v in zip(self._columns, (left, right), strict=True))
        outputs = np.stack([
            columns.operands[own["operands"].astype(np.int64) + own["inputs"]]
            for columns, own in zip(self._columns, ops, strict=True)
        ])  # fmt: skip
        for columns, values, own in zip(self._columns, (left, right), outputs, strict=True):
            found[at] &= columns.values["storage"][own] == values["storage"][at]
        views = np.flatnonzero((outputs != serials[:, at]).any(0))
        found[at[views]] &= self._lie_alike(outputs[:, views])
        found[at[views]] &= self._lie_alike(serials[:, at[views]])
        return found

    def _lie_alike(self, serials: Table) -> Table:
        found = []
        for side, (columns, own) in enumerate(zip(self._columns, serials, strict=True)):
            values = columns.values[own]
            _, firsts, which = np.unique(values["layout"], return_index=True, return_inverse=True)
            numbers = [self._geometry(side, serial) for serial in own[firsts].tolist()]
            found.append([np.array(numbers, np.int64)[which], values["offset"]])
        alike: Table = (found[0][0] == found[1][0]) & (found[0][1] == found[1][1])
        return alike

    def _read_geometry(self, side: int, serial: int) -> int:
        layout = self._links.traces[side].value(serial).layout
        return self._shapes.setdefault((layout.shape, layout.strides), len(self._shapes))

    def _keys(self, serials: Table) -> Table:
        """Equal for pairs of values that are the same elements."""
        values = [c.values[own] for c, own in zip(self._columns, serials, strict=True)]
        names = "storage", "writer", "layout", "offset"
        return digest(*(own[name] for own in values for name in names))

    def list_differences(self, block: Block, are_taken: Table) -> None:
        table = block.table[are_taken]
        table["own"] = table["inherited"] = table["budget"] = math.nan
        if not self._tolerance.is_given:
            table["inherited"] = self._inherited(block.inputs[:, are_taken], block.needs[are_taken])
            errors, budgets = (
                np.stack([getattr(self._checks[side], name)[table[side]] for side in SIDES])
                for name in ("errors", "budgets")
            )
            worse = np.nan_to_num(errors, nan=-1).argmax(0), np.arange(len(table))
            usual = np.array([each.budget for each in self._templates])[table["kind"]]
            table["own"] = errors[worse]
            table["budget"] = np.where(np.isnan(budgets[worse]), usual, budgets[worse])
        self._links.differences.extend(table, [each.kind for each in self._templates])

    def _inherited(self, inputs: Table, needs: Table) -> Table:
        gaps, is_read_before = np.full(needs.shape, math.nan), (needs % 2 == 1) & (needs > 0)
        is_written = (needs >= 0) & ~is_read_before
        gaps[is_written] = self._errors.of_lone(needs[is_written] // 2)
        serials = inputs[:, is_read_before]
        _, firsts, which = np.unique(self._keys(serials), return_index=True, return_inverse=True)
        reference, candidate = self._links.traces
        found = [
            self._listing.input_gap(reference.value(a), candidate.value(b))
            for a, b in serials[:, firsts].T.tolist()
        ]
        gaps[is_read_before] = np.array(found, np.float64)[which]
        largest: Table = np.fmax.reduce(gaps, 1)
        return largest
