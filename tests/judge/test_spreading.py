"""Workers, torchrun, an accelerator and `--first`."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from distributed_support import torchrun
from faults import planted, scaled
from support import assert_match, blamed, call_cli, command, trace_of
from torch.nn import functional as F

import opdiff
from opdiff._check import accelerating
from opdiff._compare import examining
from opdiff._compare.workers import Local

linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")


def layers(dtype, eps=1e-5):
    x, weight = torch.randn(96, 400).to(dtype), (torch.randn(400, 400) / 20).to(dtype)
    x = F.layer_norm(x, [400], eps=eps)
    for _ in range(12):
        x = F.gelu(x @ weight) + x.mean(0) / 8
    x.exp()


@pytest.fixture
def traces(monkeypatch):
    monkeypatch.setattr(examining, "_TASK", 1 << 19)
    with planted("exp", scaled(1e-3)), planted("gelu", scaled(1e-3), call=2):
        candidate = trace_of(layers, torch.float32)
    return trace_of(layers, torch.float64), candidate


@linux
def test_the_report_is_the_same_however_the_work_is_spread(traces):
    def written(name, report):
        Path(name).write_text(json.dumps(report.to_dict()))
        return Path(name).read_bytes()

    alone = opdiff.compare(*traces, workers=1)
    assert [each.op for each in alone.findings] == ["aten.gelu", "aten.exp"]
    assert written("forked", opdiff.compare(*traces, workers=3)) == written("alone", alone)
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    threaded = command("compare", *traces, "--json", "a.json", "--workers", 1, env=environment)
    launched = torchrun(2, "-m", "opdiff", "compare", *traces, "--json", "b.json")
    assert launched.stdout == threaded.stdout and threaded.returncode == 1
    assert Path("a.json").read_bytes() == Path("b.json").read_bytes()
    assert json.loads(Path("a.json").read_text()) == alone.to_dict()


@linux
def test_tasks_run_in_other_processes_and_a_killed_one_loses_none():
    parent = os.getpid()
    assert parent not in Local(2).map(lambda task: os.getpid(), [1] * 6)

    def work(task):
        if task == 3 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return task

    assert list(Local(2).map(work, [1] * 8)) == list(range(8))


@linux
def test_workers_drop_their_tasks_when_no_more_answers_are_wanted():
    def work(number):
        if number:
            threading.Event().wait(30)
            Path("finished").touch()

    others = set(multiprocessing.active_children())
    answers = Local(2).map(work, [1] * 6)
    next(answers)
    answers.close()
    assert set(multiprocessing.active_children()) <= others and not Path("finished").exists()


@linux
def test_a_worker_reports_damage(traces):
    data = bytearray(traces[1].read_bytes())
    data[len(data) // 2] ^= 1
    traces[1].write_bytes(data)
    with pytest.raises(opdiff.TraceError, match="fail their checksum"):
        opdiff.compare(*traces, workers=2)


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 5e-4, "atol": 1e-4}])
def test_first_names_the_same_culprit_and_judges_no_further(traces, tolerance):
    whole, first = (opdiff.compare(*traces, first=each, **tolerance) for each in (False, True))
    assert blamed(first)[0] == "aten.gelu" and len(first.findings) == 1
    assert first.to_dict()["culprit"] == whole.to_dict()["culprit"] | {"count": 1}
    assert first.to_dict()["coverage"]["skipped"]["after the first finding"] > 20


def test_first_does_not_stop_at_a_kernel_after_the_programs_have_parted(traces):
    report = opdiff.compare(trace_of(layers, torch.float64, eps=0.1), traces[1], first=True)
    assert blamed(report) == ("aten.native_layer_norm", "argument")
    assert_match(opdiff.compare(traces[0], trace_of(layers, torch.float32), first=True))


def test_the_culprit_is_announced_while_much_is_left(traces, capfd, monkeypatch):
    assert not call_cli(capfd, monkeypatch, "compare", *traces).stderr
    monkeypatch.setattr(examining, "A_SECOND", 1)
    done = call_cli(capfd, monkeypatch, "compare", *traces)
    assert (
        done.stderr.startswith("opdiff: The culprit is aten.gelu at") and "aten.exp" in done.stdout
    )


def test_judging_on_another_device_gives_the_same_findings(traces):
    done = command("compare", *traces, "--judge-on", "lazy", "--json", "-")
    assert json.loads(done.stdout)["findings"] == opdiff.compare(*traces).to_dict()["findings"]


def test_a_device_that_rounds_to_float32_may_not_judge():
    accelerating.self_test(torch.device("cpu"))
    second_call = planted("_softmax", lambda out: out.copy_(out.float()), call=1)
    with second_call, pytest.raises(opdiff.OpdiffError, match="a softmax is off by"):
        accelerating.self_test(torch.device("cpu"))


def test_what_an_accelerator_blames_is_put_to_the_cpu(monkeypatch):
    from opdiff._check import replay
    from opdiff._compare.workers import Means
    from opdiff._report.comparing import compare_files, no_progress

    sent, real = [], replay._accelerated

    def wrongly(op, bound):
        found = real(op, bound)
        sent.extend(found)
        return [tensor * 1.01 for tensor in found]

    monkeypatch.setattr(replay, "_accelerated", wrongly)
    monkeypatch.setattr(accelerating, "_LEAST", 1)
    x = torch.randn(20, 20)
    paths = trace_of(lambda: (x @ x.T).T), trace_of(lambda: (x * 3) @ (x.T / 3))
    means = Means(Local(1), torch.device("cpu"))
    assert_match(compare_files(*paths, examining.Tolerance(), no_progress, means))
    assert sent


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("compare absent.h5 model.py", "absent.h5 does not exist"),
        ("compare model.py model.py --rtol -1", "rtol must be"),
        ("compare model.py model.py --json absent/report.json", "there is no folder"),
        ("compare model.py model.py --workers 0", "--workers"),
        ("run model.py:build --reference cpu --candidate cpu+fp17", "Did you mean fp16?"),
        ("diff model.py:build model.py:model", "no function 'model'. It has: build."),
        ("record -o run.h5 absent.py", "absent.py does not exist"),
    ],
)
def test_a_bad_argument_is_refused_before_torch_is_imported(arguments, complaint):
    Path("model.py").write_text("def build():\n    model = 1\n")
    code = "import sys; from opdiff._cli import main\n"
    code += "try: main()\nfinally: assert 'torch' not in sys.modules"
    line = [sys.executable, "-c", code, *arguments.split()]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and complaint in done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "from os import getcwd as f",
        "from os.path import *",
        "if True:\n    class f: pass",
        "def make():\n    global f\n    f = len\nmake()",
        "globals()['f'] = len",
        "def __getattr__(name): return len",
    ],
)
def test_a_function_may_be_defined_in_any_way(source):
    from opdiff._sources import named_function

    Path("model.py").write_text(source)
    assert named_function("model.py:f") == ("model.py", "f")
