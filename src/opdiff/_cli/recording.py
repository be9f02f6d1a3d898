"""`opdiff record`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opdiff._cli import options
from opdiff._cli.arguments import check_arguments
from opdiff._errors import OpdiffError


def record(
    program: Annotated[
        str,
        Argument(
            metavar="SCRIPT", help="A script, a module with -m, or FILE.py:FUNCTION with --target."
        ),
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="TRACE", help="The trace to write. Required.")
    ] = None,
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="Passed to the script.")
    ] = None,
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    target: Annotated[
        str | None,
        Option(
            "--target", metavar="TARGET", help="Where and how to run it. See `opdiff run --help`."
        ),
    ] = None,
    eager: Annotated[
        bool, Option("--eager", help="Run the script's torch.compile calls eagerly.")
    ] = False,
    compile_mode: options.CompileMode = None,
    dynamic: options.Dynamic = False,
    backward: options.Backward = False,
    cotangent: options.Cotangent = None,
    level: Annotated[
        str, Option(metavar="full|sketch", help="Store every tensor, or a small sketch of each.")
    ] = "full",
    steps: options.Steps = None,
    modules: options.Modules = None,
    ops: options.OpNames = None,
    phases: options.Phases = None,
    ranks: options.Ranks = None,
    max_size: options.MaxSize = None,
    zoom: Annotated[
        str | None,
        Option(
            metavar="OPS",
            help="Sketch every op, but store these in full. `compare` prints their numbers.",
        ),
    ] = None,
    sync_rng: options.SyncRng = False,
    follow: Annotated[
        Path | None,
        Option(
            metavar="REFERENCE",
            help="Give the program that trace's choices: argmax, top-k and sampling.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    imports: options.Imports = None,
) -> None:
    """Run an unmodified script, and record its ops.

    Everything after SCRIPT is the script's, and the exit status is the script's too.

    \b
      opdiff record -o run.h5 train.py --epochs 3
      opdiff record -o eager.h5 --eager train.py --epochs 3
      opdiff record -o late.h5 --steps 100-101 --modules 'blocks.3' train.py
      opdiff record -o run.h5 -m package.train
      torchrun --nproc-per-node 2 -m opdiff record -o folder train.py
      opdiff record -o cuda.h5 --target cuda --backward model.py:build
    """
    if output is None:
        raise OpdiffError(
            f"Give -o TRACE, and put it before {program}: what follows is the script's."
        )
    check_arguments(programs=[] if module else [program], targets=[target])

    from opdiff._capture.distributed.launch import own_file, own_trace
    from opdiff._capture.extent import Extent
    from opdiff._devices.targets import parse_target
    from opdiff._run.compiling import Compiling
    from opdiff._run.job import Job
    from opdiff._run.pair import check_program, find_program
    from opdiff._run.scripts import Script
    from opdiff._trace.filters import Filter
    from opdiff._trace.writer import check_destination

    extent = Extent.parse(level, Filter.parse(steps, modules, ops, phases, ranks), max_size, zoom)
    given = tuple(arguments or ())
    found = Script(program, given, is_module=True) if module else find_program(program, given)
    where = None if target is None and isinstance(found, Script) else parse_target(target or "cpu")
    check_program(found, where, backward, cotangent)
    compiling = Compiling(compile_mode, dynamic or None, eager)
    compiling.check([where], isinstance(found, Script))
    if output.suffix == ".py":
        raise OpdiffError(
            f"{output} looks like a script. Give -o the name of a trace, such as run.h5."
        )
    if follow and follow.resolve() == output.resolve():
        raise OpdiffError(f"{output} is the trace to follow. Give -o another name.")
    output, follow = own_file(output, overwrite, may_be_own=False), follow and own_trace(follow)
    check_destination(output, overwrite)
    settings = overwrite, backward, cotangent, tuple(imports or ())
    job = Job(
        found,
        where,
        output,
        *settings,
        extent=extent,
        sync_rng=sync_rng,
        follow=follow,
        compiling=compiling,
    )
    process = os.getpid()
    status = job.record()
    if sys.stderr.isatty() and os.getpid() == process:
        print(f"opdiff: recorded {output}", file=sys.stderr)
    sys.exit(status)
