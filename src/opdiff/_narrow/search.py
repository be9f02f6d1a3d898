"""Finds the fewest nodes that go wrong when compiled together."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import fx

from opdiff._capture.compiled import inductor
from opdiff._capture.compiled.graphs import Backend, Graph
from opdiff._capture.compiled.pieces import Piece, choosable, cut
from opdiff._narrow.trials import Failure, Symptom, attempt

_RADII = (0, 2, 6, 18)  # in edges, around the nodes of the first wrong buffer
_FEW = 6


class OutOfTime(Exception):
    pass


class Search:
    """`on_trial` hears what is being compiled next. `best` is the smallest failure so far."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[Any],
        symptom: Symptom,
        on_trial: Callable[[str], None],
    ) -> None:
        self.graph, self.symptom = graph, symptom
        self.best: Failure | None = None
        self.nodes: list[str] = []
        self.compiles = 0
        self.deadline = float("inf")
        self._arguments, self._on_trial = arguments, on_trial
        self._tried: set[tuple[str, ...]] = set()

    def attempt(self, piece: Piece, backend: Backend, what: str) -> Failure | None:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        self._on_trial(what)
        self.compiles += 1
        before = inductor.thread.compiled
        failure = attempt(piece, backend, self.symptom)
        self.graph.uses_inductor |= inductor.thread.compiled > before  # under whatever name
        return failure

    def find(self, suspects: Collection[str], likeliest: list[str]) -> None:
        """Raises `OutOfTime`. `best` stays None if not even the whole graph fails on its own."""
        for names in (likeliest, *self._neighbourhoods(suspects)):
            if self._fails(names):
                return

    def shrink(self) -> None:
        """Raises `OutOfTime`."""
        for from_the_end in (False, True):
            self._bisect(from_the_end)
        size = 0
        while size != len(self.nodes):
            size = len(self.nodes)
            for name in list(self.nodes):
                self._fails([other for other in self.nodes if other != name])

    def _bisect(self, from_the_end: bool) -> None:
        nodes = self.nodes
        clean, wrong = 0, len(nodes)
        while wrong - clean > 1 and len(self.nodes) > _FEW:
            middle = (clean + wrong) // 2
            fails = self._fails(nodes[-middle:] if from_the_end else nodes[:middle])
            clean, wrong = (clean, middle) if fails else (middle, wrong)

    def _fails(self, names: list[str]) -> bool:
        if not names or tuple(names) in self._tried:
            return False
        self._tried.add(tuple(names))
        try:
            piece = cut(self.graph, self._arguments, set(names))
            what = f"Compiling {len(names):,} of the graph's nodes"
            failure = self.attempt(piece, self.graph.backend, what)
        except OutOfTime:
            raise
        except Exception:  # a piece that does not compile or run proves nothing
            return False
        if failure:
            self.best, self.nodes = failure, names
        return failure is not None

    def _neighbourhoods(self, suspects: Collection[str]) -> Iterator[list[str]]:
        """Many bugs need a neighbour that writes an input later, or that a result is fused with."""
        everything = choosable(self.graph.module)
        near = _with_links({node for node in everything if node.name in suspects}, everything)
        for radius in range(_RADII[-1] + 1):
            if radius in _RADII:
                yield [node.name for node in everything if node in near]
            neighbours = (other for node in near for other in (*node.all_input_nodes, *node.users))
            near = near | {node for node in neighbours if node.op != "output"}
        yield [node.name for node in everything]


def _with_links(nodes: set[fx.Node], everything: list[fx.Node]) -> set[fx.Node]:
    """With the nodes that lie between them, such as views, which are no ops of a buffer."""
    if not nodes:
        return nodes
    ordered = list(everything[0].graph.nodes)
    after, before = set(nodes), set(nodes)
    for node in ordered:
        if after.intersection(node.all_input_nodes):
            after.add(node)
    for node in reversed(ordered):
        if before.intersection(node.users):
            before.add(node)
    return after & before
