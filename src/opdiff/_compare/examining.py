"""The work that is in proportion to the tensors: checks, measurements and checksums.

It is cut into tasks by the traces alone, so the answers are the same whoever does them.
"""

import contextlib
from collections.abc import Callable, Generator, Mapping
from typing import Any

import numpy as np

from opdiff._check.kernels import Check, Checks, check_ops
from opdiff._compare.workers import A_SECOND, Executor
from opdiff._evidence.metrics import Tolerance
from opdiff._findings import Progress, Side
from opdiff._findings.figures import FIGURES
from opdiff._graph.batches import Batch, batches_of
from opdiff._graph.graph import Graph
from opdiff._match.measuring import measure_pairs
from opdiff._trace import Op
from opdiff._trace.cores import one_thread
from opdiff._trace.reader import heap_of
from opdiff._trace.schema import KINDS, NONE, Table

_TASK = 1 << 23  # in elements, which is some 50 ms
_VERIFIED = 1 << 27  # bytes in one task
_BYTES_PER_COST = 64


class Examination:
    """Of the chosen rows. `columns` has each side's op in each row, or `NONE`.

    Attributes:
        figures: by row, how the first outputs differ.
        suspect: the first row with a wrong kernel, or with an element past a given tolerance.
        has_much_left: whether what is still to do will take seconds.
    """

    def __init__(
        self,
        graphs: Mapping[Side, Graph],
        columns: Mapping[Side, Table],
        are_chosen: Table,
        tolerance: Tolerance,
        check: Callable[[Op], Check] | None = None,
    ) -> None:
        self.checks = {side: Checks(len(graph.trace)) for side, graph in graphs.items()}
        self.figures = np.zeros(len(are_chosen) * (len(graphs) == 2), FIGURES)
        self.suspect = self._count = len(are_chosen)
        self.has_much_left = False
        self._graphs, self._columns = graphs, columns
        self._tolerance, self._check = tolerance, check
        self._traces = [graph.trace for graph in graphs.values()]
        self._is_checked = {side: _is_checked(graph) for side, graph in graphs.items()}
        acts = (
            graph.have_role("compute", "move")[columns[side]] & (columns[side] != NONE)
            for side, graph in graphs.items()
        )
        rows = np.flatnonzero(are_chosen & np.logical_or.reduce(list(acts))).astype(np.int32)
        batches = batches_of(self._traces, [columns[side][rows] for side in graphs])
        self._tasks = _in_tasks([batch._replace(rows=rows[batch.rows]) for batch in batches])
        heaps = map(heap_of, self._traces)
        self._shares = [(heap, share) for heap in heaps for share in heap.shares(_VERIFIED)]

    def run(self, executor: Executor, progress: Progress) -> Generator[int, None, None]:
        """Yields, from time to time, the row before which all have been examined."""
        costs = [sum(batch.cost for batch in task) for task in self._tasks]
        costs += [_VERIFIED // _BYTES_PER_COST] * len(self._shares)
        done, total = 0, sum(costs)
        progress("Checking ops", done, total)
        with contextlib.closing(executor.map(self._work, costs)) as answers:
            for number, answer in enumerate(answers):
                progress("Checking ops", done := done + costs[number], total)
                self.has_much_left = total - done >= A_SECOND
                if number >= len(self._tasks):
                    heap, share = self._shares[number - len(self._tasks)]
                    heap.trust(share)
                    continue
                if _has_failed(answer):  # as autograd may in a fork, so it is tried here too
                    answer = self._work(number)
                for batch, (checked, figures) in zip(self._tasks[number], answer, strict=True):
                    self._note(batch.rows, checked, figures)
                later = self._tasks[number + 1 : number + 2]
                yield int(later[0][0].rows[0]) if later else self._count

    def _work(self, number: int) -> Any:
        if number >= len(self._tasks):
            heap, share = self._shares[number - len(self._tasks)]
            return heap.verify(share)
        with one_thread():
            return [self._examine(batch.rows) for batch in self._tasks[number]]

    def _examine(self, rows: Table) -> tuple[dict[Side, Any], Table | None]:
        indices = {side: own[rows] for side, own in self._columns.items() if own[rows[0]] != NONE}
        checked = {
            side: tuple(check_ops(self._graphs[side], own, self._check))
            for side, own in indices.items()
            if self._is_checked[side][own[0]] and not self._tolerance.is_given
        }
        if len(indices) < 2:
            return checked, None
        return checked, measure_pairs(self._traces, list(indices.values()), self._tolerance)

    def _note(self, rows: Table, checked: Mapping[Side, Any], figures: Table | None) -> None:
        suspects = []
        for side, (scores, remarks) in checked.items():
            indices = self._columns[side][rows]
            self.checks[side].add(indices, scores, remarks)
            suspects += rows[scores[0] > 1][:1].tolist()
        if figures is not None:
            self.figures[rows] = figures
            if self._tolerance.is_given:
                suspects += rows[figures["share_off"] > 0][:1].tolist()
        self.suspect = min([self.suspect, *suspects])


def _has_failed(answer: Any) -> bool:
    remarks = (each for checked, _ in answer for _, own in checked.values() for each in own)
    return any(has_failed for *_, has_failed in remarks)


def _is_checked(graph: Graph) -> Table:
    is_eager = graph.trace.columns.ops["kind"] != KINDS.index("compiled")
    found: Table = graph.have_role("compute", "move") & is_eager
    return found


def _in_tasks(batches: list[Batch]) -> list[list[Batch]]:
    tasks, cost = list[list[Batch]](), _TASK
    for batch in batches:
        if cost + batch.cost > _TASK:
            tasks.append([])
            cost = 0
        tasks[-1].append(batch)
        cost += batch.cost
    return tasks
