"""Reruns a program up to its wrong graph call, in a fresh process, and narrows that graph there."""

import dataclasses
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from opdiff._capture.compiled import dynamo
from opdiff._capture.compiled.graphs import Graph
from opdiff._findings import Progress
from opdiff._narrow.conclusion import Conclusion, Lead, conclude
from opdiff._narrow.search import Search
from opdiff._run.job import Job
from opdiff._run.processes import start_worker
from opdiff._run.sending import pack

_GRACE = 20  # seconds for the compile that is under way when time runs out
_POLL = 0.2


@dataclass(frozen=True, slots=True)
class NarrowingJob:
    """Runs in the worker, and observes its graphs. It reports by replacing the file `status`."""

    job: Job
    lead: Lead
    seconds: float
    status: Path

    def record(self) -> None:
        with dynamo.watching(self):
            self.job.run_unrecorded()

    def is_watching(self) -> bool:
        return True

    def needs(self, graph: Graph) -> bool:
        return (graph.number, 0) != (self.lead.graph, self.lead.call)

    def call(self, graph: Graph, compiled: dynamo.Compiled, arguments: Sequence[Any]) -> Any:
        if (graph.number, graph.calls - 1) == (self.lead.graph, self.lead.call):
            self._narrow(graph, arguments)
        return compiled(*arguments)

    def _narrow(self, graph: Graph, arguments: Sequence[Any]) -> NoReturn:
        """Inside the call, so under the program's own autocast, grad mode and settings."""
        status: dict[str, Any] = {}

        def report(**news: Any) -> None:
            status.update(news)
            self.status.with_suffix(".new").write_text(json.dumps(status))
            self.status.with_suffix(".new").replace(self.status)

        def keep(found: Conclusion) -> None:
            report(conclusion=dataclasses.asdict(found))

        search = Search(graph, arguments, self.lead.symptom, lambda what: report(doing=what))
        keep(conclude(search, self.lead, self.seconds, keep))
        os._exit(0)  # the rest of the program is of no use, and might catch an exception


def narrow(job: Job, lead: Lead, seconds: float, progress: Progress) -> Conclusion:
    with start_worker() as (process, complaint):
        path = complaint.with_name("status.json")
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(pack(NarrowingJob(job, lead, seconds, path), job.program))
        status: dict[str, Any] = {}
        start = time.monotonic()
        while (spent := time.monotonic() - start) < seconds + _GRACE:
            is_over = process.poll() is not None
            if path.exists():
                status = json.loads(path.read_text())
            else:
                start = time.monotonic()  # the budget is for the search alone
            if is_over:
                return Conclusion(**status.get("conclusion", {}))
            doing = status.get("doing", "Rerunning up to the wrong graph")
            progress(doing, int(min(spent, seconds)), int(seconds) + 1)
            time.sleep(_POLL)
    return Conclusion(**status.get("conclusion", {"is_out_of_time": True}))
