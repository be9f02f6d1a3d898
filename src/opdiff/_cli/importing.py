"""`opdiff import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opdiff._cli import options
from opdiff._cli.terminal import print_lines, progress_bar


def import_(
    dump: Annotated[
        Path, Argument(metavar="DUMP", help="msProbe's dump_path, or a step or rank folder in it.")
    ],
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            metavar="TRACE",
            help="The trace to write: for several ranks, a folder.",
        ),
    ],
    rank: Annotated[int | None, Option(metavar="R", help="Import only this rank.")] = None,
    statistics: Annotated[
        bool, Option("--statistics", help="Read only the statistics, and no tensor file.")
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Turn an msProbe dump, of statistics or tensors, into a trace.

    \b
      opdiff import gpu_dump -o gpu.h5
      opdiff import npu_dump -o npu.h5
      opdiff compare gpu.h5 npu.h5
    """
    from opdiff._import import import_dump
    from opdiff._printable import printable
    from opdiff._report.text import counted, paragraph

    with progress_bar() as progress:
        traces = import_dump(
            dump,
            output,
            rank=rank,
            with_tensors=not statistics,
            overwrite=overwrite,
            progress=progress,
        )
    lines = [
        printable(f"Imported {counted(t.ops, 'op')} in {counted(t.steps, 'step')} to {t.path}")
        for t in traces
    ]
    for remark in dict.fromkeys(remark for trace in traces for remark in trace.remarks):
        lines += paragraph(f"Note: {remark}", hanging="  ")
    print_lines(lines)
