"""Walks the aligned rows once, in order: by hashes, by columns, and the rest one by one."""

from collections.abc import Callable

import numpy as np

from opdiff._findings import SIDES
from opdiff._findings.alignment import COMPARED, IDENTICAL
from opdiff._findings.figures import are_known
from opdiff._match import identical
from opdiff._match.linking import Linker
from opdiff._match.links import Links
from opdiff._trace.schema import NONE, Table

_BLOCK = 1 << 16  # rows


class Walk:
    """`are_equal` says which rows have outputs with equal hashes."""

    def __init__(self, links: Links, linker: Linker, are_equal: Table) -> None:
        self._links, self._linker, self._done = links, linker, 0
        self._are_equal, self._are_settled = are_equal, identical.stretches(are_equal)

    def on_to(self, stop: int, figures: Table, progress: Callable[[int], None]) -> None:
        """`figures` holds, by row, what has been measured ahead."""
        while self._done < stop:
            start, self._done = self._done, min(self._done + _BLOCK, stop)
            self._walk_block(start, self._done, figures, progress)

    def _walk_block(
        self, start: int, stop: int, figures: Table, progress: Callable[[int], None]
    ) -> None:
        links, routine, rows = self._links, self._linker.routine, self._links.rows
        settled = np.flatnonzero(self._are_settled[start:stop]) + start
        self._link_rows(settled, IDENTICAL)
        links.identical[rows.candidate[settled]] = True
        routine.facts[2 * rows.candidate[settled].astype(np.int64)] = True
        linker, is_routine = self._linker, self._linker.has_routine_rows
        end = stop if is_routine else start
        block = routine.block(start, end, figures, self._are_equal)
        numbers = np.full(stop - start, NONE)
        numbers[block.table["row"] - start] = np.arange(len(block.table))
        at_hand = np.flatnonzero(~self._are_settled[start:stop]) + start
        needs, drifts, taken = block.needs.tolist(), block.drifts.tolist(), []
        facts, linked = routine.facts.data, [links.linked[side].data for side in SIDES]
        columns = (
            at_hand,
            numbers[at_hand - start],
            rows.reference[at_hand],
            rows.candidate[at_hand],
        )
        for at, number, left, right in zip(*(column.tolist() for column in columns), strict=True):
            if number != NONE and is_routine:
                a, b, c, d = needs[number]
                if facts[a] and facts[b] and facts[c] and facts[d]:
                    linked[0][left] = linked[1][right] = True
                    facts[2 * right] = facts[2 * right + 1] = True
                    linker.drift = max(linker.drift, drifts[number])
                    taken.append(number)
                    continue
            progress(at)
            known = figures[at] if are_known(figures[at]) else None
            links.alignment.settle(at, linker.step(at, known))
            is_routine = linker.has_routine_rows
            if right != NONE:
                facts[2 * right] = linked[1][right]
        if taken:
            self._link_rows(block.table["row"][taken], COMPARED)
            routine.list_differences(block, np.array(taken))
            links.leaves.first_gap = min(links.leaves.first_gap, block.table["step"][taken].min())

    def _link_rows(self, rows: Table, state: str) -> None:
        for side in SIDES:
            self._links.linked[side][getattr(self._links.rows, side)[rows]] = True
        self._links.alignment.settle(rows, state)
