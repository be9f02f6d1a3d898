"""What `show` says of a folder of ranks."""

import shlex
from pathlib import Path

from opdiff._graph.jobs import Job, listed
from opdiff._printable import printable
from opdiff._report.text import counted, paragraph, table
from opdiff._trace.folders import collectives


def job_summary(folder: Path) -> list[str]:
    with Job.in_folder(folder) as job:
        size, rows = job.world_size, [["file", "ops", "steps", "collectives", ""]]
        for trace in job.traces.values():
            counts = (f"{count:,}" for count in (len(trace), trace.steps, len(collectives(trace))))
            rows.append([trace.path.name, *counts, "ended early" * bool(trace.ended_early)])
        caveats = job.doubts("job", size)
        caveats += [f"A filter left out {listed(job.left_out)}."] if job.left_out else []
        first = job.files[next(iter(job.traces or job.files))]
    return [
        printable(f"{folder}: a job of {counted(size, 'rank')}"),
        "",
        *table(rows, "  "),
        "",
        *(line for caveat in caveats for line in paragraph(caveat, hanging="  ")),
        printable(f"  Next: opdiff show {shlex.quote(str(first))}"),
    ]
