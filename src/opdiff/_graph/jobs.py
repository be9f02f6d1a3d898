"""The traces of one job, and what is missing from them."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from typing_extensions import Self

from opdiff._errors import OpdiffError, TraceError
from opdiff._graph.exchanges import Exchange, exchange_of
from opdiff._trace import Op, Trace
from opdiff._trace.filters import Numbers
from opdiff._trace.folders import MOST_RANKS, collectives, rank_files

_RUNS_LISTED = 8


def listed(ranks: Iterable[int]) -> str:
    """Such as "rank 0 and rank 1", or "ranks 0, 2-5"."""
    if len(ordered := sorted(ranks)) <= 2:
        return " and ".join(f"rank {rank}" for rank in ordered)
    runs: list[str] = []
    for _, members in itertools.groupby(enumerate(ordered), lambda each: each[1] - each[0]):
        first, *rest = (rank for _, rank in members)
        runs += [f"{first}-{rest[-1]}"] if len(rest) > 1 else map(str, (first, *rest))
    more = ", ..." * (len(runs) > _RUNS_LISTED)
    return f"ranks {', '.join(runs[:_RUNS_LISTED])}{more}"


def identity(trace: Trace) -> dict[str, Any]:
    """What the trace says of its rank. It is empty for a single process."""
    for note in trace.notes("rank"):
        match note:
            case {"rank": int(rank), "world_size": int(size)} if 0 <= rank < size <= MOST_RANKS:
                return note
    return {}


def _is_left_out(trace: Trace, rank: int) -> bool:
    match None if len(trace) else trace.environment.get("filter"):
        case {"ranks": str(recorded)}:
            with contextlib.suppress(OpdiffError):
                return rank not in (Numbers.parse(recorded, "ranks") or ())
    return False


class Job:
    """Opens each rank's trace when it is first needed. `path` is the folder."""

    def __init__(self, path: Path, files: dict[int, Path]) -> None:
        self.path, self.files = path, files
        self.unreadable: dict[int, str] = {}
        self.left_out: set[int] = set()
        self._traces: dict[int, Trace | None] = {}
        self._exchanges: dict[int, dict[Hashable, int]] = {}
        self._stack = contextlib.ExitStack()

    @classmethod
    def in_folder(cls, folder: Path) -> "Job":
        if not (files := rank_files(folder)):
            raise TraceError(
                f"{folder} is a folder, but holds no rank's trace, such as rank0.h5. Name a trace "
                "file, or a folder that a job under torchrun recorded to."
            )
        return cls(folder, files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def trace(self, rank: int) -> Trace | None:
        """None if it is missing, unreadable, empty or left out by a filter."""
        if rank in self.files and rank not in self._traces:
            self._traces[rank] = None
            try:
                trace = self._stack.enter_context(Trace(self.files[rank]))
                if (own := identity(trace).get("rank", rank)) != rank:
                    raise TraceError(f"{trace.path} was recorded by rank {own}.")
                if _is_left_out(trace, rank):
                    self.left_out.add(rank)
                else:
                    trace.require_ops()
                    self._traces[rank] = trace
            except TraceError as error:
                self.unreadable[rank] = str(error)
        return self._traces.get(rank)

    @functools.cached_property
    def traces(self) -> dict[int, Trace]:
        found = {rank: self.trace(rank) for rank in self.files}
        return {rank: trace for rank, trace in found.items() if trace is not None}

    @functools.cached_property
    def world_size(self) -> int:
        """Raises `TraceError` if the folder mixes the files of several launches."""
        launches: defaultdict[str, list[int]] = defaultdict(list)
        launchers: defaultdict[str, dict[str, int]] = defaultdict(dict)
        size = max(self.files) + 1
        for rank, trace in self.traces.items():
            if note := identity(trace):
                launches[repr((note["world_size"], note.get("job")))].append(rank)
                launchers[repr(note.get("node"))].setdefault(repr(note.get("launcher")), rank)
                size = max(size, note["world_size"])
        firsts = [[ranks[0] for ranks in launches.values()]]
        firsts += (list(node.values()) for node in launchers.values())
        if mixed := next((ranks for ranks in firsts if len(ranks) > 1), None):
            a, b = (self.files[rank] for rank in mixed[:2])
            raise TraceError(
                f"{a} and {b} come from different launches. Record the job again, to an empty "
                "folder or with --overwrite."
            )
        return size

    @property
    def states_its_size(self) -> bool:
        """Imported dumps do not."""
        return any(map(identity, self.traces.values()))

    def doubts(self, side: str, size: int) -> list[str]:
        missing = [rank for rank in range(size) if rank not in self.files]
        found = [f"The {side} is missing {listed(missing)}, of {size} ranks."] if missing else []
        return found + [
            f"The {side}'s rank {rank} cannot be compared: {why}"
            for rank, why in sorted(self.unreadable.items())
        ]

    def record(self, rank: int, key: Hashable) -> Op | None:
        """That rank's part in a collective."""
        if (trace := self.trace(rank)) is None:
            return None
        if rank not in self._exchanges:
            described = ((exchange_of(op), op.index) for op in collectives(trace))
            self._exchanges[rank] = {each.key: index for each, index in described if each}
        index = self._exchanges[rank].get(key)
        return None if index is None else trace[index]

    def senders(self, exchange: Exchange) -> dict[int, Op | None]:
        """The records that hold what this one received, in the order of the group."""
        return {rank: self.record(rank, exchange.key) for rank in exchange.senders}
