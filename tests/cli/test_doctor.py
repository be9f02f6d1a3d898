import importlib.util
import os
import re
from pathlib import Path

import pytest
from support import ROOT, command

CRASH_IN_DROPOUT = """
import os, signal, torch
forward = torch.nn.Dropout.forward
def crash(self, x):
    return os.kill(os.getpid(), signal.SIGKILL) if self.p else forward(self, x)
torch.nn.Dropout.forward = crash
"""


def table(done):
    return dict(re.findall(r"(?m)^\| (.+?) \| (ok|skipped|FAILED) \|", done.stdout))


def test_a_crash_fails_one_check_and_the_others_still_run():
    Path("device.py").write_text(CRASH_IN_DROPOUT)
    done = command("doctor", "cpu", "--import", "device.py")
    words = list(table(done).values())
    assert (done.returncode, words[:7], len(words)) == (1, ["ok"] * 6 + ["FAILED"], 12), done
    assert "the process died (Killed" in done.stdout and "; torch 2." in done.stdout


def test_a_device_that_is_not_there_is_an_error():
    done = command("doctor", "cuda:99")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cuda:99 is not available" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", ["npu", "npu+autocast-bf16", "cpu+bf16", "cpu+aot_eager"])
def test_a_sound_device_passes(target, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"), prepend=os.pathsep)
    done = command("doctor", target, *["--import", "simulated_npu"] * target.startswith("npu"))
    assert done.returncode == 0, done.stdout
    assert list(table(done).values()).count("ok") == 7 + ("aot_eager" in target)


@pytest.mark.slow
def test_it_shows_that_lazy_never_updates_running_statistics():
    done = command("doctor", "lazy")
    assert table(done)["Training matches the CPU"] == "FAILED"
    assert table(done)["A planted fault is named"] == "ok"
    assert "aten.native_batch_norm  in batch_norm" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")
def test_it_launches_a_triton_kernel(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert table(command("doctor"))["A wrong Triton kernel is named"] == "ok"
