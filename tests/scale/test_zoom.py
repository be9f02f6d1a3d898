import functools
import shlex
import textwrap
from pathlib import Path

import pytest
import torch
from faults import one_element, planted, scaled
from scale_support import trace
from support import ROOT, assert_match, blamed, call_cli

import opdiff
from opdiff._trace.filters import Numbers

DEEP = {"width": 64, "depth": 4, "count": 1}


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch):
    monkeypatch.setattr("opdiff._compare.zooming._SMALLEST_BUDGET", 100_000)


def zoomed(reference, candidate):
    """Each side is a function of `record`'s options."""
    first = opdiff.compare(reference(level="sketch"), candidate(level="sketch"))
    windows = first.to_dict()["zoom"]
    paths = reference(zoom=windows["reference"]), candidate(zoom=windows["candidate"])
    return first, opdiff.compare(*paths), paths


@pytest.mark.parametrize(
    ("name", "spoil", "fused"),
    [
        ("gelu", scaled(1e-3), False),
        ("addmm", one_element(), False),
        ("native_layer_norm_backward", scaled(1e-2), False),
        ("_softmax", scaled(1e-2), True),
    ],
)
def test_zooming_names_the_culprit_of_full_traces(name, spoil, fused):
    def reference(**options):
        return trace(torch.float64, fused=fused, **DEEP, **options)

    def candidate(**options):
        return trace(fault=planted(name, spoil, call=2), **DEEP, **options)

    full = candidate()
    expected = opdiff.compare(reference(), full).culprit
    first, second, paths = zoomed(reference, candidate)
    assert first.culprit.cause != "kernel"
    assert "opdiff.record(" in str(first)
    assert blamed(second) == (f"aten.{name}", "kernel")
    assert (second.culprit.index, second.culprit.side) == (expected.index, expected.side)
    assert paths[1].stat().st_size < full.stat().st_size / 2
    assert "To replay" not in str(second)


def test_what_was_zoomed_in_on_can_be_checked_alone_and_reproduced(capfd, monkeypatch):
    _, _, paths = zoomed(
        lambda **options: trace(**DEEP, **options),
        lambda **options: trace(fault=planted("gelu", scaled(1e-3), call=2), **DEEP, **options),
    )
    alone = opdiff.check(paths[1])
    assert blamed(alone) == ("aten.gelu", "kernel")
    assert alone.coverage.skipped["sketched"] > alone.coverage.compared / 4
    done = call_cli(capfd, monkeypatch, "repro", *paths, "-o", "repro.py")
    assert done.returncode == 0, done.stderr
    assert "gelu" in Path("repro.py").read_text()


def test_a_clean_pair_still_matches_with_some_ops_stored():
    first, second, _ = zoomed(
        lambda **options: trace(**DEEP, **options),
        lambda **options: trace(torch.bfloat16, fused=True, **DEEP, **options),
    )
    assert_match(first)
    assert_match(second)


def test_a_finding_that_zooming_cannot_settle_asks_for_no_second_zoom(monkeypatch):
    monkeypatch.setattr("opdiff._compare.zooming._SMALLEST_BUDGET", 1 << 23)

    def program(name, activation, dtype, **options):
        torch.manual_seed(0)
        x, *weights = (torch.randn(3, 64, 64) / 8).to(dtype)
        with opdiff.record(name, overwrite=True, **options):
            for _ in range(40):
                x = (x @ weights[0]).tanh() * 2
            (activation(x) @ weights[1]).sum()
        return name

    first, second, _ = zoomed(
        functools.partial(program, "a.h5", torch.exp, torch.float64),
        functools.partial(program, "b.h5", torch.sin, torch.float32),
    )
    assert first.culprit.cause == second.culprit.cause == "structure"
    assert "To replay" in str(first) and "To replay" not in str(second)


def test_advice_to_replace_a_zoomed_trace_says_to_overwrite_it():
    paths = trace(**DEEP, level="sketch"), trace(torch.bfloat16, **DEEP, level="sketch")
    assert "overwrite" not in str(opdiff.compare(*paths))
    paths[0].rename("a.zoom.h5")
    assert str(opdiff.compare("a.zoom.h5", paths[1])).count("overwrite=True") == 1


def test_a_window_stores_what_earlier_ops_only_sketched_and_what_it_writes_in_part():
    def program(**options):
        with opdiff.record("run.h5", overwrite=True, **options):
            cache = torch.arange(5000.0)
            cache[:100].add_(1)
            cache[100:200].mul_(2)
            cache[200:300].add_(3)
            cache.sum()
        with opdiff.open("run.h5") as recorded:
            return [(op.name, list(op.inputs), list(op.outputs)) for op in recorded]

    whole, part = program(), program(zoom="4,7")
    for at in (4, 7):
        torch.testing.assert_close(part[at][1:], whole[at][1:], rtol=0, atol=0)
    assert part[2][2] == part[6][2] == [None]


@pytest.fixture
def script():
    source = f"""
        import sys
        sys.path.append({str(ROOT / "tools")!r})
        import torch
        from faults import planted, scaled

        torch.manual_seed(0)
        x = torch.randn(64, 64)
        is_faulty = "--faulty" in sys.argv or torch.backends.mkldnn.enabled is False
        with planted("tanh", scaled(1e-3 * is_faulty)):
            (x @ x).tanh().sum()
    """
    Path("my model.py").write_text(textwrap.dedent(source))
    return "my model.py"


def test_the_printed_commands_record_the_second_pass(capfd, monkeypatch, script):
    def opdiff_(*words):
        return call_cli(capfd, monkeypatch, *words)

    secrets = "--hf-token", "hf_abc", "--api_key=xyz", "db://me:pw@host"
    opdiff_("record", "-o", "a.h5", "--level", "sketch", script, *secrets)
    opdiff_("record", "-o", "b.h5", "--level", "sketch", script, "--faulty")
    screen = opdiff_("compare", "a.h5", "b.h5").stdout
    commands = [shlex.split(line, True) for line in screen.splitlines() if "opdiff record" in line]
    assert commands[0][-4:] == ["--hf-token", "SECRET", "--api_key=SECRET", "db://SECRET@host"]
    for command in commands:
        assert opdiff_(*command[1:]).returncode == 0
    assert blamed(opdiff.compare("a.zoom.h5", "b.zoom.h5")) == ("aten.tanh", "kernel")


@pytest.mark.slow
def test_run_zooms_by_itself(script):
    report = opdiff.run(script, "cpu", "cpu+no-mkldnn", zoom=True)
    assert blamed(report) == ("aten.tanh", "kernel")
    with opdiff.open(report.traces["candidate"]) as kept:
        assert kept.level == "sketch"


def adam(dtype, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(5))).to(dtype)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(32, 64).to(dtype)
    with opdiff.record(path := f"{dtype}.h5", overwrite=True, **options):
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return path


def test_adam_in_float16_is_blamed_where_its_moment_underflows():
    culprit = opdiff.compare(adam(torch.float32), adam(torch.float16)).culprit
    assert (culprit.op, culprit.cause, culprit.step) == ("aten.addcmul_", "precision", 0)
    assert culprit.details["how"] == "underflow"


def test_zooming_settles_a_right_kernel_that_gives_infinities():
    dtypes, options, stored = (torch.float32, torch.float16), [{"level": "sketch"}] * 2, set()
    for _ in range(4):
        report = opdiff.compare(*(adam(d, **own) for d, own in zip(dtypes, options, strict=True)))
        if report.culprit.cause != "tolerance":
            break
        options = [{"zoom": ops} for ops in report.to_dict()["zoom"].values()]
        stored.add(report.culprit.index)
        assert all(index in Numbers.parse(options[1]["zoom"], "") for index in stored)
    assert blamed(report) == ("aten.addcdiv_", "precision") and report.culprit.side == "candidate"
    assert "zoom=" not in str(report)
