"""The commands that end in a report: `compare`, `run`, `diff`, `check` and `demo`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Option

from opdiff._cli import crashes, options
from opdiff._cli.arguments import check_arguments
from opdiff._cli.memory import prefer_huge_pages
from opdiff._cli.outputs import CsvFile, HtmlFile, Outputs
from opdiff._cli.terminal import print_lines, print_report, progress_bar, remark

if TYPE_CHECKING:
    from opdiff._compare.workers import Means
    from opdiff._findings import Finding, Side
    from opdiff._report import Report
    from opdiff._run.job import Program

_STATUS = {"match": 0, "diverged": 1, "inconclusive": 2}


def compare(
    reference: Annotated[Path, Argument(help="The trace that you trust more.")],
    candidate: Annotated[Path, Argument(help="The trace under suspicion.")],
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    json_file: options.JsonFile = None,
    html_file: HtmlFile = None,
    csv_file: CsvFile = None,
    list_ops: options.ListOps = False,
    first: options.First = False,
    workers: options.Workers = None,
    judge_on: options.JudgeOn = None,
    verbose: options.Verbose = False,
    imports: options.Imports = None,
) -> None:
    """Compare two traces, and name the first wrong op.

    With no tolerance, each op that differs is replayed in float64 from its own inputs, which tells
    a wrong op from rounding noise, and says which side is wrong.

    \b
      opdiff compare cuda.h5 npu.h5
      opdiff compare cuda.h5 npu.h5 --html report.html
      opdiff compare before.h5 after.h5 --rtol 1e-3 --atol 1e-5
    """
    check_arguments(traces=[reference, candidate], rtol=rtol, atol=atol)
    outputs = Outputs(json=json_file, html=html_file, csv=csv_file)
    prefer_huge_pages()
    from opdiff._evidence.metrics import Tolerance
    from opdiff._report.comparing import compare_as_command

    _load(imports)
    tolerance, means = Tolerance(rtol, atol), _means(workers, judge_on, first)
    with crashes.reported():
        with progress_bar() as progress:
            report = compare_as_command(reference, candidate, tolerance, progress, means)
        _conclude(report, outputs, list_ops, verbose)


def run(
    program: Annotated[
        str,
        Argument(
            metavar="FILE.py:FUNCTION",
            help="Returns (model, args) or (model, args, kwargs). A plain script works too.",
        ),
    ],
    reference: Annotated[str, Option(metavar="TARGET", help="The side that you trust more.")],
    candidate: Annotated[str, Option(metavar="TARGET", help="The side under suspicion.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS...]", help="Passed to a script.")
    ] = None,
    backward: options.Backward = False,
    cotangent: options.Cotangent = None,
    confirm: Annotated[
        bool,
        Option(
            "--confirm",
            help="Rerun with only the culprit corrected, to see if the divergence goes.",
        ),
    ] = False,
    sync_rng: options.SyncRng = False,
    compile_mode: options.CompileMode = None,
    dynamic: options.Dynamic = False,
    narrow_seconds: options.NarrowSeconds = 120,
    zoom: options.Zoom = False,
    steps: options.Steps = None,
    modules: options.Modules = None,
    ops: options.OpNames = None,
    phases: options.Phases = None,
    max_size: options.MaxSize = None,
    keep: options.Keep = None,
    overwrite: options.Overwrite = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    json_file: options.JsonFile = None,
    html_file: HtmlFile = None,
    csv_file: CsvFile = None,
    list_ops: options.ListOps = False,
    first: options.First = False,
    workers: options.Workers = None,
    judge_on: options.JudgeOn = None,
    verbose: options.Verbose = False,
    imports: options.Imports = None,
) -> None:
    """Record one model on two targets, and compare.

    \b
      opdiff run model.py:build --reference cpu+fp64 --candidate cuda --backward
      opdiff run model.py:build --reference cpu --candidate cpu+inductor
    """
    check_arguments(programs=[program], targets=[reference, candidate], rtol=rtol, atol=atol)
    outputs = Outputs(keep, json=json_file, html=html_file, csv=csv_file)
    prefer_huge_pages()
    from opdiff._capture.extent import Extent
    from opdiff._evidence.metrics import Tolerance
    from opdiff._run.compiling import Compiling
    from opdiff._run.pair import Options, find_program, run_program
    from opdiff._trace.filters import Filter

    found = find_program(program, arguments or ())
    _load(imports)
    settings = backward, cotangent, Tolerance(rtol, atol), keep, overwrite, confirm
    compiling = Compiling(compile_mode, dynamic or None)
    extent = Extent.parse(
        "sketch" if zoom else "full", Filter.parse(steps, modules, ops, phases), max_size
    )
    more = compiling, narrow_seconds, sync_rng, extent, _means(workers, judge_on, first)
    chosen = Options(*settings, tuple(imports or ()), *more)
    with progress_bar() as progress:
        report = run_program(found, reference, candidate, chosen, progress)
    _conclude(report, outputs, list_ops, verbose, _kept(report))


run.__doc__ = f"{run.__doc__}\n" + "\n".join(f"    {line}" for line in options.TARGETS.splitlines())


def diff(
    reference: Annotated[
        str, Argument(metavar="FILE.py:REFERENCE", help="The function that you trust more.")
    ],
    candidate: Annotated[
        str, Argument(metavar="FILE.py:CANDIDATE", help="The function under suspicion.")
    ],
    reference_target: Annotated[
        str, Option("--reference", metavar="TARGET", help="Where the reference runs.")
    ] = "cpu",
    candidate_target: Annotated[
        str, Option("--candidate", metavar="TARGET", help="Where the candidate runs.")
    ] = "cpu",
    backward: Annotated[
        bool, Option("--backward", help="Also compare the gradients of the results.")
    ] = False,
    sync_rng: options.SyncRng = False,
    keep: options.Keep = None,
    overwrite: options.Overwrite = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    json_file: options.JsonFile = None,
    html_file: HtmlFile = None,
    csv_file: CsvFile = None,
    list_ops: options.ListOps = False,
    first: options.First = False,
    workers: options.Workers = None,
    judge_on: options.JudgeOn = None,
    verbose: options.Verbose = False,
    imports: options.Imports = None,
) -> None:
    """Compare two implementations, down to the line where they part.

    Each function takes no arguments, and runs in a fresh process under seed 0. What they return
    are the results. They need share no code.

    \b
      opdiff diff port.py:original port.py:mine
      opdiff diff model.py:full model.py:cached --candidate cuda+autocast-bf16
    """
    targets = reference_target, candidate_target
    check_arguments(programs=[reference, candidate], targets=targets, rtol=rtol, atol=atol)
    outputs = Outputs(keep, json=json_file, html=html_file, csv=csv_file)
    prefer_huge_pages()
    from opdiff._evidence.metrics import Tolerance
    from opdiff._run.calling import find_call
    from opdiff._run.pair import Options, run_programs

    calls: dict[Side, Program] = {
        "reference": find_call(reference),
        "candidate": find_call(candidate),
    }
    _load(imports)
    settings = backward, None, Tolerance(rtol, atol), keep, overwrite
    means = _means(workers, judge_on, first)
    chosen = Options(*settings, imports=tuple(imports or ()), sync_rng=sync_rng, means=means)
    with progress_bar() as progress:
        report = run_programs(calls, reference_target, candidate_target, chosen, progress)
    _conclude(report, outputs, list_ops, verbose, _kept(report))


def check(
    trace: Annotated[Path, Argument(help="The trace to judge.")],
    on: Annotated[
        str | None,
        Option(
            metavar="TARGET", help="Run each op there, from its recorded inputs, and judge that."
        ),
    ] = None,
    json_file: options.JsonFile = None,
    html_file: HtmlFile = None,
    csv_file: CsvFile = None,
    workers: options.Workers = None,
    judge_on: options.JudgeOn = None,
    verbose: options.Verbose = False,
    imports: options.Imports = None,
) -> None:
    """Judge one trace: each op against float64.

    \b
      opdiff check npu.h5
      opdiff check cpu.h5 --on cuda      test a device without the model's code
    """
    check_arguments(traces=[trace], targets=[on])
    outputs = Outputs(json=json_file, html=html_file, csv=csv_file)
    prefer_huge_pages()
    from opdiff._report.comparing import check_file

    _load(imports)
    with crashes.reported():
        with progress_bar() as progress:
            report = check_file(trace, on, progress, _means(workers, judge_on))
        _conclude(report, outputs, list_ops=False, verbose=verbose)


def demo() -> None:
    """Find a real float16 bug in a built-in model."""
    print_lines([
        "A small language model gives wrong logits in float16, with no NaN to point the way.",
        "This does the same as: opdiff run model.py:build --reference cpu --candidate cpu+fp16",
        "",
    ])  # fmt: skip
    from opdiff._run.loading import Function
    from opdiff._run.pair import Options, run_program

    with progress_bar() as progress:
        report = run_program(
            Function("opdiff._demo.model", "build"), "cpu", "cpu+fp16", Options(), progress
        )
    print_report(str(report))


def _load(imports: list[str] | None) -> None:
    for name in imports or ():
        from opdiff._run.loading import load

        load(name)


def _means(workers: int | None, judge_on: str | None, first: bool = False) -> "Means":
    from opdiff._report.comparing import means_of

    return dataclasses.replace(means_of(workers, judge_on, first), announce=_announce)


def _announce(culprit: "Finding") -> None:
    where = f" at {culprit.source}" if culprit.source else ""
    remark(
        f"The culprit is {culprit.op}{where} ({culprit.cause}). Looking for more findings, "
        "which --first would skip."
    )


def _kept(report: "Report") -> list[str]:
    paths = ", ".join(map(str, report.traces.values()))
    return [f"  Traces kept: {paths}"] if paths else []


def _conclude(
    report: "Report",
    outputs: Outputs,
    list_ops: bool,
    verbose: bool,
    closing: list[str] | None = None,
) -> NoReturn:
    from opdiff._report.screen import difference_table, estimate_table

    if not outputs.takes_standard_output:
        data = report.to_dict() if list_ops else {}
        if "estimates" in data:
            print_lines([*estimate_table(data["estimates"]), ""])
        elif list_ops:
            print_lines([*difference_table(data["differences"]), ""])
        print_report("\n".join([report.to_text(verbose=verbose), *(closing or ())]))
    outputs.write(report)
    sys.exit(_STATUS[report.verdict])
