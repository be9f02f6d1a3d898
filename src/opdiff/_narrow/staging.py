"""Finds the stage of the compiler at which a piece goes wrong."""

import bisect
import math
from typing import NamedTuple

from opdiff._capture.compiled.graphs import Backend
from opdiff._capture.compiled.stages import Passes, early_stages
from opdiff._narrow.search import OutOfTime, Search
from opdiff._narrow.trials import Failure
from opdiff._ops import traits


class Stage(NamedTuple):
    name: str
    pass_name: str | None = None


def find_stage(search: Search, failure: Failure) -> Stage | None:
    """Raises `OutOfTime`. None where the piece compiles only with every stage in place."""
    graph = search.graph
    if not (graph.uses_inductor or graph.name.startswith("aot_")):
        return Stage("backend")

    def fails(backend: Backend, what: str) -> Failure | None:
        try:
            return search.attempt(failure.piece, backend, f"Trying {what}")
        except OutOfTime:
            raise
        except Exception:  # Inductor's own ops may not run eagerly
            return None

    for name, backend in early_stages(graph.uses_inductor).items():
        if early := fails(backend, name):
            is_gone = traits.functional_name(early.culprit.name) not in early.dispatched
            is_decomposed = is_gone and len(search.nodes) == 1 and len(early.dispatched) > 1
            return Stage("decomposition" if name == "tracing" and is_decomposed else name)
    return _among_passes(search, failure) if graph.uses_inductor else Stage("backend")


def _among_passes(search: Search, failure: Failure) -> Stage | None:
    def fails(passes: Passes) -> bool:
        with passes.applied():
            return bool(search.attempt(failure.piece, search.graph.backend, "Trying passes"))

    try:
        if fails(Passes(0)):
            return Stage("code generation")
        if not fails(every := Passes(math.inf)) or not every.changing:
            return None
        numbers = list(every.changing)
        first = bisect.bisect_left(numbers[:-1], True, key=lambda last: fails(Passes(last)))
    except OutOfTime:
        raise
    except Exception:
        return None
    return Stage("pass", every.changing[numbers[first]])
