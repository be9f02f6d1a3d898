"""`opdiff profile memory` and `opdiff profile kernels`."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from opdiff._cli import options
from opdiff._cli.terminal import print_lines
from opdiff._errors import OpdiffError

if TYPE_CHECKING:
    from opdiff._profile.calls import Call
    from opdiff._profile.results import Profile

app = Typer(no_args_is_help=True, help="Measure a model's memory or kernels, on one target or two.")

Program = Annotated[
    str,
    Argument(metavar="FILE.py:FUNCTION", help="Returns (model, args) or (model, args, kwargs)."),
]
Targets = Annotated[
    list[str] | None,
    Option(
        "--target",
        "--reference",
        "--candidate",
        metavar="TARGET",
        help="Where and how to run it, cpu by default. Give two to see them side by side.",
    ),
]
Method = Annotated[str, Option(metavar="NAME", help="The model's method to call.")]
NoGrad = Annotated[bool, Option("--no-grad", help="Run it as for inference.")]
Warmup = Annotated[int, Option(metavar="N", help="Calls before anything is measured.")]


@app.command(epilog=options.TARGETS)
def memory(
    program: Program,
    targets: Targets = None,
    method: Method = "forward",
    children: Annotated[
        bool, Option(help="Whether a module's figures include its children's.")
    ] = True,
    sort: Annotated[
        str, Option(metavar="ORDER", help="model, name, parameter, activation, peak or time.")
    ] = "model",
    depth: Annotated[int | None, Option(metavar="N", help="Leave out deeper modules.")] = None,
    no_grad: NoGrad = False,
    warmup: Warmup = 1,
    repeats: Annotated[int, Option(metavar="N", help="Timed calls. The median is shown.")] = 3,
    json_file: options.JsonFile = None,
    imports: options.Imports = None,
) -> None:
    """Show parameters, activations, peak memory and time by module.

    \b
      opdiff profile memory model.py:build --sort activation
      opdiff profile memory model.py:build --target cuda --target cuda+autocast-bf16
    """
    from opdiff._profile.memory import Options, profile

    chosen = Options(children, sort, depth, warmup, repeats)
    calls = _calls(program, targets, method, no_grad, imports)
    _conclude(lambda: profile(calls, chosen), json_file)


@app.command(epilog=options.TARGETS)
def kernels(
    program: Program,
    targets: Targets = None,
    method: Method = "forward",
    backward: options.Backward = False,
    no_grad: NoGrad = False,
    skip: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Leave these out too. * stands for anything. May be repeated."),
    ] = None,
    keep_trivial: Annotated[
        bool, Option("--keep-trivial", help="Count views and allocations too.")
    ] = False,
    sort: Annotated[str, Option(metavar="ORDER", help="time, count or name.")] = "time",
    warmup: Warmup = 3,
    chrome_trace: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the timeline, for Perfetto or Chrome.")
    ] = None,
    json_file: options.JsonFile = None,
    imports: options.Imports = None,
) -> None:
    """Count and time the kernels of one call.

    \b
      opdiff profile kernels model.py:build --target cpu --target cpu+inductor
      opdiff profile kernels model.py:build --target cuda --backward --chrome-trace timeline.json
    """
    if backward and no_grad:
        raise OpdiffError("--no-grad contradicts --backward.")
    if chrome_trace and json_file and chrome_trace.absolute() == json_file.absolute():
        raise OpdiffError(f"--json and --chrome-trace would both write {json_file}.")
    from opdiff._profile.kernels import Options, profile

    chosen = Options(backward, tuple(skip or ()), keep_trivial, sort, warmup, chrome_trace)
    calls = _calls(program, targets, method, no_grad, imports)
    _conclude(lambda: profile(calls, chosen, is_pair=len(targets or ()) > 1), json_file)


def _calls(
    program: str, targets: list[str] | None, method: str, no_grad: bool, imports: list[str] | None
) -> Iterator["Call"]:
    """Each target builds the model anew, once the one before has been measured."""
    from opdiff._profile.calls import Call, parse_targets
    from opdiff._run.loading import as_function, load
    from opdiff._run.models import build_for

    parsed = parse_targets(targets or "cpu")
    if (function := as_function(program)) is None:
        raise OpdiffError(
            f"A profile needs FILE.py:FUNCTION, which returns (model, args), not {program}."
        )
    for name in imports or ():
        load(name)
    build = function.resolve()
    for target, _ in parsed:
        target.device()
        target.check_backend()
    for target, compiling in parsed:
        yield Call(build_for(build, target), target, method, compiling, no_grad)


def _conclude(measure: Callable[[], "Profile"], json_file: Path | None) -> None:
    from opdiff._destinations import check_destination, write_text
    from opdiff._run.loading import describe_error

    is_piped = json_file == Path("-")
    if json_file and not is_piped:
        check_destination(json_file, "json")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            profile = measure()
    except OpdiffError:
        raise
    except (Exception, SystemExit) as error:
        raise OpdiffError(f"The model raised {describe_error(error)}") from None
    text = json.dumps(profile.to_dict(), indent=1, allow_nan=False)
    print_lines([text if is_piped else str(profile)])
    if json_file and not is_piped:
        write_text(json_file, "json", [text, "\n"])
