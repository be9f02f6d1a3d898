"""`opdiff show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opdiff._cli.terminal import print_lines, progress_bar
from opdiff._errors import OpdiffError


def show(
    path: Annotated[Path, Argument(metavar="TRACE", help="A trace, or a folder of ranks.")],
    ops: Annotated[bool, Option("--ops", help="List every op.")] = False,
    module: Annotated[
        str | None,
        Option(
            metavar="PATH", help="List the ops in this module and its children. * is a wildcard."
        ),
    ] = None,
    name: Annotated[
        str | None, Option(metavar="TEXT", help="List the ops whose name holds this.")
    ] = None,
    step: Annotated[
        int | None, Option(metavar="N", help="List the ops of this step, from 0.")
    ] = None,
    phase: Annotated[
        str | None, Option(metavar="forward|backward|optimizer", help="List the ops of this phase.")
    ] = None,
    op: Annotated[
        int | None,
        Option(metavar="N", help="Show this op in full, with its stack. -1 is the last."),
    ] = None,
    first_nan: Annotated[
        bool,
        Option(
            "--first-nan",
            help="Show the op with the first NaN, or else the first infinity, in full.",
        ),
    ] = False,
    text: Annotated[
        bool, Option("--text", help="Print every op and its numbers in a stable form, for diffs.")
    ] = False,
) -> None:
    """Show what a trace holds.

    With no option: a summary, the first NaN and infinity, and the environment.

    \b
      opdiff show run.h5 --module blocks.3 --name gelu
      opdiff show run.h5 --op 214
      git config diff.opdiff.textconv "opdiff show --text"
    """
    from opdiff._report import listing
    from opdiff._report.ranks.listing import job_summary
    from opdiff._report.stable_text import stable_text
    from opdiff._trace import Trace
    from opdiff._trace.folders import is_folder, rank_files
    from opdiff._trace.schema import PHASES

    if phase not in (None, *PHASES):
        raise OpdiffError(f"Unknown phase {phase!r}. Choose from {', '.join(PHASES)}.")
    wanted = listing.Filter(module, name, step, phase)
    asks_for_ops = ops or first_nan or op is not None or wanted != listing.Filter()
    if is_folder(path) and (files := rank_files(path)):
        if text or asks_for_ops:
            raise OpdiffError(
                f"{path} is a folder of ranks. To look at ops, name one rank's file, such as "
                f"{next(iter(files.values()))}."
            )
        print_lines(job_summary(path))
        return
    if text and asks_for_ops:
        raise OpdiffError("--text prints the whole trace, and takes no other option.")
    with Trace(path) as trace, progress_bar() as progress:
        trace.require_ops()
        if text:
            lines = stable_text(trace)
        elif op is not None:
            if not -len(trace) <= op < len(trace):
                raise OpdiffError(f"{path} has no op {op}: its ops are 0 to {len(trace) - 1}.")
            lines = list(listing.op_in_full(trace[op]))
        elif first_nan:
            found = listing.first_non_finite(trace, progress)
            first = found.get("NaN") or found.get("infinity")
            lines = list(listing.op_in_full(first.op)) if first else ["No NaN or infinity."]
        elif ops or wanted != listing.Filter():
            lines = listing.op_table(trace, wanted)
        else:
            trace.verify()
            lines = list(listing.summary(trace, progress))
    print_lines(lines)
