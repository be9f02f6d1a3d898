"""Real msProbe dumps against recordings of the same program."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import assert_match, blamed, trace_of

import opdiff

PROGRAMS = runpy.run_path(str(Path(__file__).with_name("dumped_model.py")))
NO_DEBUGGER = SimpleNamespace(start=lambda **_: None, stop=lambda: None, step=lambda: None)


def recorded(*changes, **options):
    PROGRAMS["train"](NO_DEBUGGER, changes, recording=opdiff.record("run.h5", **options))
    return "run.h5"


@pytest.mark.parametrize(
    ("dump", "change"),
    [("tensor-mix", "bf16"), ("statistics-mix", "noise"), ("tensor-L0", "noise")],
)
def test_rounding_is_a_match(imported, dump, change):
    report = opdiff.compare(imported(dump), recorded(change))
    assert_match(report)
    assert report.coverage.compared > 2 * sum(report.coverage.skipped.values())


def test_calls_that_aten_spells_otherwise_are_found(imported):
    trace = trace_of(PROGRAMS["many_calls"], NO_DEBUGGER, [])
    assert_match(opdiff.compare(imported("tensor-L1-many"), trace))


@pytest.mark.parametrize(
    ("dump", "change", "op", "cause"),
    [
        ("tensor-mix", "swap", "aten.gelu", "kernel"),
        ("tensor-mix", "weight", "aten.linear", "input"),
        ("tensor-mix", "softsign", "aten.tanh", "structure"),
        ("statistics-mix", "eps", "aten.layer_norm", "argument"),
        ("statistics-L1", "tanh", "aten.tanh", "kernel"),
        ("statistics-L0", "gelu_backward", "aten.gelu_backward", "kernel"),
    ],
)
def test_a_fault_of_the_recording_is_named_at_its_own_op(imported, dump, change, op, cause):
    report = opdiff.compare(imported(dump), recorded(change))
    assert (*blamed(report), report.culprit.side) == (op, cause, "candidate")
    with opdiff.open("run.h5") as trace:
        assert trace[report.culprit.index].source == report.culprit.source
    report.write_html("report.html")


def test_a_fault_of_the_dump_is_named_and_reproduced(imported, cli):
    pair = recorded(), imported("tensor-L1-noise-tanh")
    report = opdiff.compare(*pair)
    assert (*blamed(report), report.culprit.side) == ("aten.tanh", "kernel", "candidate")
    assert cli("repro", *pair, "--no-shrink").returncode == 0


@pytest.mark.parametrize("dump", ["tensor-mix", "statistics-L1"])
def test_a_recording_that_lacks_a_step_is_inconclusive(imported, dump):
    report = opdiff.compare(imported(dump), recorded("short"))
    assert report.verdict == "inconclusive"
    assert "dump's step 1" in " ".join(str(report).split())


def test_another_program_is_no_match(imported):
    report = opdiff.compare(imported("tensor-mix"), trace_of(lambda: torch.ones(3).tanh()))
    assert report.verdict == "inconclusive"


def test_sketches_are_refused(imported):
    with pytest.raises(opdiff.OpdiffError, match="level 'full'"):
        opdiff.compare(imported("tensor-mix"), recorded(level="sketch"))
