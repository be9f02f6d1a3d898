"""`opdiff profile`, and the manual's page on it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from forking import forked_command
from support import ROOT, call_cli, command

MODEL = """\
import torch

def build():
    print("построено")
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), (torch.ones(4, 8),)

def broken():
    return lambda x: x.view(5), (torch.ones(4),)
"""


@pytest.fixture
def cli(capfd, monkeypatch):
    Path("model.py").write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    return lambda line: call_cli(capfd, monkeypatch, "profile", *shlex.split(line))


def test_memory_prints_a_table_and_writes_json(cli):
    done = cli("memory model.py:build --sort name --no-children --json memory.json")
    assert done.returncode == 0
    assert re.search(r"\n0 +Linear +(<0.001 +){3}[\d.]+ +1 +4x8 -> 4x8\n", done.stdout)
    rows = json.loads(Path("memory.json").read_text())["modules"]
    assert [row["activation_bytes"] for row in rows] == [0, 128, 128]
    piped = json.loads(cli("memory model.py:build --no-grad --json -").stdout)
    assert piped["totals"]["activation_bytes"] == 0


def test_kernels_of_two_targets(cli):
    done = cli(
        "kernels model.py:build --target cpu --target cpu+aot_eager --skip tanh "
        "--chrome-trace t.json --json kernels.json"
    )
    assert re.search(r"\naten::addmm +1 +1 +[\d.]+ +[\d.]+ +0 +1\n", done.stdout)
    sides = json.loads(Path("kernels.json").read_text())["targets"]
    assert [side["totals"]["compiled_count_share"] for side in sides] == [0, 1]
    assert [side["chrome_trace"] for side in sides] == ["t.1.json", "t.2.json"]
    assert json.loads(Path("t.2.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("memory model.py", "needs FILE.py:FUNCTION"),
        ("memory model.py:broken", "is invalid for input of size 4 (model.py:8)"),
        ("memory model.py:build --method decode", "Sequential has no method 'decode'"),
        ("memory model.py:build --repeats 0", "repeats must be a whole number, 1 or more"),
        ("memory model.py:build --json model.py", "--json would overwrite model.py"),
        ("memory model.py:build --target cpu --target cuda:99", "cuda:99 is not available"),
        ("kernels model.py:build --target cpu+nothing", "Unknown modifier 'nothing'"),
        ("kernels model.py:build" + " --target cpu" * 3, "one target or two, not 3"),
        ("kernels model.py:build --backward --no-grad", "--no-grad contradicts --backward"),
        ("kernels model.py:build --chrome-trace no/t.json", "there is no folder no"),
    ],
)
def test_bad_input(cli, line, complaint):
    done = cli(line)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_device_without_a_profiler_or_statistics_says_so(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"), prepend=":")
    options = "model.py:build", "--target", "npu", "--import", "simulated_npu", "--json", "-"
    memory = json.loads(command("profile", "memory", *options).stdout)
    assert (memory["totals"]["activation_bytes"], memory["totals"]["peak_bytes"]) == (256, None)
    kernels = json.loads(command("profile", "kernels", *options).stdout)
    assert kernels["totals"]["count"] == 2 and "no profiler for npu" in kernels["notes"][0]


@pytest.mark.slow
def test_the_manual_shows_real_output(inductor):
    def words(output):
        return set(re.findall(r"[A-Za-z][\w:]*[a-z]\b", re.sub(r"cpp_fused\S+", "", output)))

    shutil.copytree(ROOT / "examples", "examples")
    page = (ROOT / "docs/profiles.md").read_text()
    for line, shown in re.findall(r"(?m)^\$ opdiff (.*)\n([^$`]*)", page):
        done = forked_command(*shlex.split(line))
        assert (done.returncode, done.stderr) == (0, "")
        assert words(shown) <= words(done.stdout)
