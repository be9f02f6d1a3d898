import math
import random
from pathlib import Path

import pytest
import torch
from recording_support import REPOSITORY, all_bits, run_script
from sketch_support import build, record, step
from support import call_cli
from torch.utils._python_dispatch import TorchDispatchMode

import opdiff


def test_sketches_are_those_of_the_tensors_that_a_full_trace_stores():
    def program(model, x):
        step(model, x)
        cache = torch.zeros(8, 20000)
        for row in range(3):
            cache[row, :960].copy_(x[0].flatten() + row)
            cache[: row + 1].sum(0)
        scratch = torch.empty(4, 200)
        scratch[:2], scratch[2:] = 1.0, 2.0
        scratch.t().cumsum(0)
        torch.view_as_complex(x.view(-1, 2)).conj().exp()

    paths = [record(level, program, *build()) for level in ("sketch", "full")]
    assert paths[0].stat().st_size < paths[1].stat().st_size / 4
    with opdiff.open(paths[0]) as sketched, opdiff.open(paths[1]) as full:
        assert (sketched.level, full.level) == ("sketch", "full")
        for a, b in zip(sketched, full, strict=True):
            pairs = (
                zip(a.input_values, b.input_values, strict=True),
                zip(a.output_values, b.output_values, strict=True),
            )
            for mine, theirs in (*pairs[0], *pairs[1]):
                assert (mine.version, mine.state) == (theirs.version, theirs.state)
                if mine.writer == a.index and mine.state == "initialised":
                    assert mine.sketch(), a
                if sketch := mine.stored_sketch:
                    assert sketch.digest == theirs.sketch().digest, a
                    assert sketch.projection.tolist() == theirs.sketch().projection.tolist()


def test_a_scatter_initialises_only_what_it_writes():
    def program():
        scratch = torch.empty(4, 200)
        scratch[torch.arange(2)] = random.random()  # which no earlier test has left there
        scratch[:2].sum(), scratch.sum()

    with opdiff.open(record("sketch", program)) as trace:
        states = [op.input_values[0].state for op in trace if op.name == "aten.sum"]
    assert states == ["initialised", "partly uninitialised"]


def test_small_tensors_are_kept_whole():
    with opdiff.open(record("sketch", lambda: torch.ones(300).sum())) as trace:
        ones, total = trace
        assert ones.outputs[0] is None and ones.output_values[0].skipped == "sketched"
        assert total.outputs[0].item() == 300


def test_sketching_changes_nothing_and_is_not_seen():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **kwargs or {})

    def run(level):
        model, x = build()
        with Counting() as mode, torch.autocast("cpu"):
            record(level, step, model, x) if level else step(model, x)
        x.resize_(9999)
        return mode.calls, all_bits(p.grad for p in model.parameters()), torch.rand(()).item()

    assert run("sketch") == run(None)


def test_a_write_from_outside_the_dispatcher_is_sketched_as_an_op():
    def program(number):
        x = torch.ones(2000)
        x.numpy()[7] = number
        x.sum()

    report = opdiff.compare(record("sketch", program, 1.5), record("sketch", program, 2.5))
    assert (report.culprit.op, report.culprit.cause) == ("opdiff.opaque_write", "tolerance")
    assert "opdiff.opaque," in str(report)


def test_an_unsealed_sketch_trace_holds_its_finished_steps():
    with opdiff.record("run.h5", level="sketch") as recording:
        torch.arange(999.0)
        recording.step()
        with opdiff.open("run.h5") as trace:
            assert trace.ended_early and trace[0].output_values[0].sketch().norm > 0
        assert opdiff.compare("run.h5", "run.h5").verdict == "inconclusive"


@pytest.mark.slow
def test_a_device_sketches_for_itself_only_if_it_does_so_rightly():
    Path("device.py").write_text((REPOSITORY / "tests/capture/toy_device.py").read_text())
    Path("complete.py").write_text((Path(__file__).parent / "complete_device.py").read_text())
    done = run_script("""
        import opdiff, torch, device, complete
        from opdiff._trace.sketches import can_sketch

        def program(x):
            (x * 3)[:4000] * 2

        x = torch.arange(5000.0).sin()
        there = x.to("toy")
        with opdiff.golden("cpu.h5", update=True):
            program(x)
        for complete.sums in ("right", "wrong", "missing"):
            can_sketch.cache_clear()
            complete.copied.clear()
            with opdiff.record("toy.h5", level="sketch", overwrite=True):
                program(there)
            stayed_there = max(complete.copied) < x.nbytes / 10
            print(stayed_there, opdiff.compare("cpu.h5", "toy.h5").verdict)
        with opdiff.golden("cpu.h5"):
            program(there)
    """)
    assert done.stdout == "True match\nFalse match\nFalse match\n", done.stderr
    assert done.returncode == 0, done.stderr


def test_show_reads_sketches(capfd, monkeypatch):
    path = record("sketch", lambda x: (x.log() * 2).t(), torch.arange(-3.0, 597).view(20, 30))
    summary = " ".join(call_cli(capfd, monkeypatch, "show", path).stdout.split())
    assert "sketches" in summary and "First NaN: op 0, aten.log" in summary
    assert "(3 in the output)" in summary and "First infinity: op 0" in summary
    shown = call_cli(capfd, monkeypatch, "show", path, "--op", "2").stdout
    assert "an estimated" in shown and "3 NaN, 1 inf" in shown and "a view of a sketched" in shown
    refused = call_cli(capfd, monkeypatch, "check", path)
    assert refused.returncode == 2 and "holds sketches" in refused.stderr


def test_text_form_changes_with_the_numbers_and_not_with_last_bits(capfd, monkeypatch):
    def text(level, x):
        path = record(level, lambda: (x.exp().sum(), x.tanh()))
        return call_cli(capfd, monkeypatch, "show", "--text", path).stdout.splitlines()[1:]

    x = torch.randn(30, 40)
    lines = text("sketch", x)
    assert lines == text("full", x) == text("sketch", x.nextafter(torch.tensor(math.inf)))
    assert [line.split()[0] for line in lines if line[0] == " "] == [
        "given", "aten.exp()", "aten.sum()", "aten.tanh()"
    ]  # fmt: skip
    assert lines[-1] != text("sketch", x.roll(1, 0))[-1]
