"""Shared by the tests of aligning, judging and the command line."""

import contextlib
import inspect
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opdiff
from opdiff._cli import main
from opdiff._devices.targets import parse_target
from opdiff._run.job import Job

ROOT = Path(__file__).resolve().parent.parent
_numbers = itertools.count()


def trace_of(program, *args, fault=None, seed=0, **kwargs):
    path = Path(f"trace{next(_numbers)}.h5")
    torch.manual_seed(seed)
    with fault or contextlib.nullcontext(), opdiff.record(path):
        program(*args, **kwargs)
    return path


def compare_runs(program, reference, candidate, **tolerance):
    """Compare `program(reference)` with `program(candidate)`."""
    return opdiff.compare(trace_of(program, reference), trace_of(program, candidate), **tolerance)


def trace_on(build, target, *, backward=False, fault=None):
    path = Path(f"trace{next(_numbers)}.h5")
    with fault or contextlib.nullcontext():
        Job(build, parse_target(target), path, backward=backward).record()
    return path


def line_of(code, text):
    """The number of the one line of a function or class that holds `text`."""
    lines, first = inspect.getsourcelines(code)
    (number,) = (first + offset for offset, line in enumerate(lines) if text in line)
    return number


def blamed(report):
    assert report.verdict == "diverged", report
    return report.culprit.op, report.culprit.cause


def assert_match(report):
    assert report.verdict == "match", report


def command(*args, **options):
    """Run the command line in a real process."""
    line = [sys.executable, "-m", "opdiff", *map(str, args)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, check=False, **options)


def call_cli(capfd, monkeypatch, *args):
    """The same in this process, which saves importing torch."""
    monkeypatch.setattr(sys, "argv", ["opdiff", *map(str, args)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    capfd.readouterr()
    try:
        main()
    except SystemExit as request:
        return subprocess.CompletedProcess(args, request.code or 0, *capfd.readouterr())
    raise AssertionError("the command did not exit")


def needs_torch(version, why):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before torch {version}, {why}")
