"""`opdiff.golden`, which the pytest fixture is built on."""

import importlib.util
import os
import socket
import time
from pathlib import Path

import pytest
import torch
from faults import planted, scaled
from sketch_support import build, by_hand, fused, last_bits, step
from torch import nn

import opdiff

GOLDEN = Path("golden/model.h5")


def check(program=step, *args, **options):
    args = args or build()
    with opdiff.golden(GOLDEN, **options) as golden:
        program(*args)
    return golden


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_a_missing_golden_fails_and_writes_nothing():
    assert "does not exist.\nTo make this run the golden, pass update=True" in failure()
    assert not any(Path().iterdir())


@pytest.mark.parametrize("level", ["sketch", "full"])
def test_a_golden_is_one_file_that_passes_and_then_names_a_fault(level):
    assert check(update=True, level=level).status == "written"
    assert check(level=level).report.verdict == "match"
    assert files() == [str(GOLDEN)]
    with planted("gelu", scaled(0.01), call=2):
        message = failure(level=level, keep="failed")
    assert message.startswith("The golden golden/model.h5 does not match: aten.gelu in 2.act at ")
    assert "DIVERGED" in message and "kept in failed/model.h5" in message
    assert opdiff.compare(GOLDEN, "failed/model.h5").culprit.op == "aten.gelu"
    check(level=level, keep="failed")
    assert not Path("failed/model.h5").exists()


def test_an_update_leaves_a_golden_that_still_matches_alone():
    check(update=True)
    before = GOLDEN.read_bytes(), GOLDEN.stat().st_mtime_ns
    with planted("addmm", last_bits):
        assert check(update=True).status == "matched"
    assert (GOLDEN.read_bytes(), GOLDEN.stat().st_mtime_ns) == before
    assert check(step, *build(eps=0.1), update=True).status == "written"
    assert check(step, *build(fused, eps=0.1), update=True).status == "written"


def test_one_run_gives_the_same_bytes_at_any_time():
    written = set()
    for pause in (1.1, 0):
        check(update=True)
        written.add(GOLDEN.read_bytes())
        GOLDEN.unlink()
        time.sleep(pause)  # HDF5's timestamps count seconds
    assert len(written) == 1


def test_a_block_that_raises_writes_nothing_and_keeps_its_error():
    with pytest.raises(ZeroDivisionError):
        check(lambda model, x: (model(x), 1 / 0), update=True)
    assert not files()


def test_a_write_that_fails_leaves_the_old_golden(monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    check(update=True)
    before = GOLDEN.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(opdiff.OpdiffError, match="cannot be written: No space left"):
        check(step, *build(eps=0.1), update=True)
    assert GOLDEN.read_bytes() == before and files() == [str(GOLDEN)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"version https://git-lfs", "git lfs pull"), (b"<<<<<<< HEAD", "not an")],
)
def test_an_unreadable_golden_fails_with_the_cause_until_it_is_updated(content, cause):
    GOLDEN.parent.mkdir()
    GOLDEN.write_bytes(content)
    assert cause in failure()
    assert check(update=True).status == "written"


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda *_: None, "No torch op ran"),
        (lambda _, x: x.t_, "No torch op"),
        (lambda _, x: x.mT, "would check nothing"),
    ],
)
def test_a_block_that_computes_nothing_makes_no_golden(program, cause):
    assert cause in failure(program, update=True)
    assert not files()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"level": "tiny"}, "Unknown level"),
        ({"rtol": -1}, "rtol must"),
        ({"modules": 3}, "modules must"),
        ({"keep": "golden"}, "own folder"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(opdiff.OpdiffError, match=cause):
        check(update=True, **options)


def test_a_tolerance_replaces_the_rounding_budget():
    check(update=True)
    with planted("gelu", scaled(1e-3)):
        check(rtol=0.05, atol=1e-4)
        assert "(tolerance)" in failure(rtol=1e-4, atol=0)


def test_a_module_filter_keeps_only_those_ops_and_notices_what_enters():
    check(update=True)
    whole = GOLDEN.stat().st_size
    check(update=True, modules="1")
    with opdiff.open(GOLDEN) as trace:
        assert {op.module.partition(".")[0] for op in trace} == {"1"}
    assert GOLDEN.stat().st_size < 0.6 * whole
    with planted("addmm", last_bits):
        check(modules=["1"])
    with planted("gelu_backward", scaled(0.01), call=2):  # in block 0, which comes last
        check(modules="1")
    with planted("gelu", scaled(0.01), call=1):
        assert "aten.gelu in 1.act" in failure(modules="1")
    with planted("gelu", scaled(0.01), call=0):
        assert "the output of aten.add in 0" in failure(modules="1")
    assert "was made with modules=['1'], not None" in failure()
    assert "No op ran in a module that fits 'head'" in failure(update=True, modules="head")


@pytest.mark.parametrize("level", ["sketch", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (step, lambda model, x: model(x)),
        (lambda model, x: model(x), step),
        (lambda model, x: model(x), lambda model, x: (model(x), model(x + 1))),
        (lambda _, x: x.exp().sin(), lambda _, x: x.exp()),
        (lambda _, x: x.exp(), lambda _, x: x.exp().sin()),
    ],
    ids=["no backward", "a backward", "another call", "an op less", "an op more"],
)
def test_a_run_that_gives_more_or_less_than_its_golden_fails(level, before, after):
    check(before, update=True, level=level)
    assert "(structure)" in failure(after, level=level)


def test_checks_and_logging_may_be_added():
    def logged(model, x):
        output = model(x)
        assert output.isfinite().all() and output.abs().mean().item() > 0

    check(lambda model, x: model(x), update=True)
    assert check(logged).report.coverage.skipped["unpaired"] > 0


SOURCE = """
import torch
class {Net}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.{first} = torch.nn.Linear(40, 40)
    def forward(self, x):
        return {activate}(self.{first}(x))
def {activate}({h}):
    return torch.tanh({h}) * {h}
"""


def load(path, source):
    path.parent.mkdir()
    path.write_text(source)
    specification = importlib.util.spec_from_file_location("net", path.absolute())
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    torch.manual_seed(0)
    (net,) = (item for item in vars(module).values() if isinstance(item, type))
    return net(), torch.randn(30, 40)


def test_a_golden_survives_moved_lines_renaming_and_another_folder():
    old = SOURCE.format(Net="Net", first="first", activate="activate", h="h")
    new = "\n" * 9 + SOURCE.format(Net="Model", first="layer", activate="gate", h="hidden")
    check(step, *load(Path("old/net.py"), old), update=True)
    moved = load(Path("new/model.py"), new)
    with planted("addmm", last_bits):
        assert not check(step, *moved).report.coverage.skipped
    with planted("tanh", scaled(0.01)):
        assert "aten.tanh at new/model.py:19" in failure(step, *moved)


def test_a_golden_holds_no_path_host_or_time(tmp_path):
    check(update=True)
    with opdiff.open(GOLDEN) as trace:
        text = trace._tables["text"].tobytes().decode()
        names = {frame.file for op in trace for frame in (*op.stack, *op.site)}
    assert {name for name in names if not name.startswith("torch/")} == {
        "test_checking.py", "sketch_support.py"
    }  # fmt: skip
    assert str(tmp_path) not in text and str(Path(__file__).parent) not in text
    assert socket.gethostname() not in text or len(socket.gethostname()) < 6


def test_steps_can_be_ended_by_hand():
    with opdiff.golden(GOLDEN, update=True) as golden:
        for _ in range(2):
            nn.Tanh()(torch.ones(3))
            golden.step()
    with opdiff.open(GOLDEN) as trace:
        assert trace.steps == 2


class Backend:
    """Runs a graph as it is, and scales its outputs."""

    def __init__(self):
        self.factor = 1.0

    def __call__(self, graph, inputs):
        return lambda *args: [out * self.factor for out in graph(*args)]


@pytest.mark.parametrize("modules", [None, pytest.param("1", marks=pytest.mark.slow)])
def test_a_golden_fails_when_only_the_compiled_outputs_change(modules):
    torch._dynamo.reset()
    model, x = build(by_hand)
    compiled = torch.compile(model, backend=(backend := Backend()))
    check(step, compiled, x, update=True, modules=modules)
    backend.factor = 1 + 2**-23
    check(step, compiled, x, modules=modules)
    backend.factor = 1.001
    assert "(compiler)" in failure(step, compiled, x, modules=modules)
    check(step, compiled, x, update=True, modules=modules)
    check(step, compiled, x, modules=modules)
    backend.factor = 1.0
    assert "(compiler)" in failure(step, compiled, x, modules=modules)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["sketch", "full"])
def test_compiled_code_is_held_to_an_eager_sketch(level):
    def verdict(**tolerance):
        with opdiff.record("run.h5", level=level, overwrite=True):
            step(compiled, x)
        report = opdiff.compare(GOLDEN, "run.h5", **tolerance)
        return report.culprit.cause if report.culprit else report.verdict

    torch._dynamo.reset()
    model, x = build()
    compiled = torch.compile(model, backend=(backend := Backend()))
    check(update=True)
    assert verdict() == "match"
    backend.factor = 1.01
    assert verdict() == "compiler"
    assert verdict(rtol=1e-3) in ("compiler", "tolerance") and verdict(rtol=0.1) == "match"


def test_a_new_golden_is_made_without_storing_the_run_in_full():
    x = torch.randn(1 << 20)
    with opdiff.golden(GOLDEN, update=True) as golden:
        x.tanh()
        golden.step()
        assert 0 < golden._recording.path.stat().st_size < x.nbytes / 10
    assert check(torch.tanh, x).status == "matched"


def test_gradients_may_be_zeroed_instead_of_dropped():
    def train(set_to_none):
        torch.manual_seed(0)
        model = nn.Linear(32, 32)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.randn(8, 32)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    check(train, True, update=True)
    assert check(train, False).status == "matched"
