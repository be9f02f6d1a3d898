"""The `repro` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opdiff._cli import crashes, options
from opdiff._cli.terminal import print_lines, progress_bar


def repro(
    reference: Annotated[Path, Argument(help="The trace that you trust more.")],
    candidate: Annotated[Path, Argument(help="The trace under suspicion.")],
    output: Annotated[
        Path,
        Option("-o", "--output", metavar="FILE.py", help="The script. Its data goes to FILE.npz."),
    ] = Path("repro.py"),
    no_shrink: Annotated[bool, Option("--no-shrink", help="Keep the inputs whole.")] = False,
    overwrite: options.Overwrite = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    imports: options.Imports = None,
) -> None:
    """Write a script that shows the culprit's failure.

    It needs only torch and numpy, and keeps dtypes and strides, on inputs shrunk while the failure
    remains. It exits with 1 while the failure is there, and with 0 once it is fixed.

    Given folders of ranks, it follows the culprit's rank.

    \b
      opdiff repro cuda.h5 npu.h5 -o repro.py
    """
    from opdiff._evidence.metrics import Tolerance
    from opdiff._printable import printable
    from opdiff._report.reproducer import SHRINK_SECONDS, write_reproducer
    from opdiff._report.text import paragraph
    from opdiff._run.loading import load

    for name in imports or ():
        load(name)
    with crashes.reported(), progress_bar() as progress:
        written = write_reproducer(
            reference,
            candidate,
            output,
            tolerance=Tolerance(rtol, atol),
            overwrite=overwrite,
            imports=imports or (),
            shrink_seconds=0 if no_shrink else SHRINK_SECONDS,
            progress=progress,
        )
    size = written.data.stat().st_size
    print_lines([
        printable(f"Wrote {written.script} and {written.data} ({size:,} bytes)."),
        "",
        *paragraph(written.summary[0]),
        *paragraph(written.summary[-1]),
        "",
        "  The data holds values from your model, and the script one line of its source.",
        printable(f"  Next: python {shlex.quote(str(written.script))}"),
    ])  # fmt: skip
