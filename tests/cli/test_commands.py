import functools
import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from faults import planted, scaled
from support import call_cli, command, trace_of

import opdiff
from opdiff._cli import app

SCRIPT = """\
import sys
import torch
from helper import SCALE

assert __name__ == "__main__"
print(sys.argv[1:])
y = (torch.ones(3) * SCALE).tanh()
if "--fail" in sys.argv:
    y @ torch.ones(2)
sys.exit(int(sys.argv[-1]) if sys.argv[-1].isdigit() else None)
"""


@pytest.fixture
def cli(capfd, monkeypatch):
    yield functools.partial(call_cli, capfd, monkeypatch)
    sys.modules.pop("helper", None)


@pytest.fixture
def script():
    folder = Path("my project + é")
    folder.mkdir()
    (folder / "helper.py").write_text("SCALE = 2\n")
    (folder / "train.py").write_text(SCRIPT)
    return folder / "train.py"


def model(x):
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    net(x).log().sum().backward()


@pytest.fixture
def traces():
    x = torch.randn(8, 4)
    return trace_of(model, x), trace_of(model, x, fault=planted("tanh", scaled(1e-3)))


def refused(done, *words):
    assert done.returncode == 2, done
    assert "Traceback" not in done.stderr
    for word in words:
        assert word in done.stderr


def test_help_does_not_import_torch():
    code = "import sys\nfrom opdiff._cli import main\n"
    code += "try: main()\nfinally: assert 'torch' not in sys.modules"
    for words in ([], ["run"], ["record"]):
        done = subprocess.run(
            [sys.executable, "-c", code, *words, "--help"], capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        assert "Usage: opdiff" in done.stdout


def test_compare_does_not_import_dynamo(traces):
    code = "import sys\nfrom opdiff._cli import main\n"
    code += "try: main()\nfinally: assert 'torch._dynamo' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", code, "compare", *traces], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert "aten.tanh" in done.stdout


def test_script_gets_its_arguments_and_keeps_its_exit_status(cli, script):
    done = command("record", "-o", "out/é + 1.h5", script, "-o", "--help", "7")
    assert (done.returncode, done.stdout, done.stderr) == (7, "['-o', '--help', '7']\n", "")
    with opdiff.open("out/é + 1.h5") as trace:
        assert [op.name for op in trace] == ["aten.ones", "aten.mul", "aten.tanh"]
        assert (trace[2].source.file, trace[2].source.line) == (script.as_posix(), 7)
    stack = cli("show", "out/é + 1.h5", "--op", 0).stdout.partition("innermost last\n")[2]
    assert "train.py" in stack.splitlines()[0]  # and not the frames that launched it


def test_failing_script_prints_its_own_traceback_and_leaves_a_trace(cli, script):
    done = cli("record", "-o", "t.h5", script, "--fail")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1].endswith('train.py", line 9, in <module>')
    assert "The last op is aten.dot" in " ".join(cli("show", "t.h5").stdout.split())
    assert cli("compare", "t.h5", "t.h5", "--json", "r.json").returncode == 2
    assert json.loads(Path("r.json").read_text())["verdict"] == "inconclusive"


def test_module_is_recorded(cli, script, monkeypatch):
    monkeypatch.chdir(script.parent)
    done = cli("record", "-o", "t.h5", "-m", "train", "--flag")
    assert (done.returncode, done.stdout) == (0, "['--flag']\n")
    refused(cli("record", "-o", "u.h5", "-m", "trian"), "no module named 'trian'")


def test_a_command_line_in_the_wrong_order_says_what_to_move(cli, script):
    refused(cli("record", script, "-o", "t.h5"), "put it before")
    refused(cli("record", "-o", "t.h5", "python3", script), "Leave out `python3`")


def test_script_with_a_byte_order_mark_and_windows_line_ends(cli):
    Path("s.py").write_bytes(
        "import torch\r\nß = torch.ones(2) * 2  # größer\r\n".encode("utf-8-sig")
    )
    assert cli("record", "-o", "t.h5", "s.py").returncode == 0
    assert "s.py:2   ß = torch.ones(2) * 2  # größer\n" in cli("show", "t.h5", "--op", 1).stdout


def test_nothing_is_lost_to_a_refused_recording(cli, script):
    Path("t.h5").write_text("precious")
    Path("broken.py").write_text("def (")
    refused(cli("record", "-o", "t.h5", script), "t.h5 already exists", "--overwrite")
    refused(cli("record", "-o", "t.h5", "--overwrite", "absent.py"), "absent.py does not exist")
    refused(cli("record", "-o", "t.h5", "--overwrite", "broken.py"), "not valid Python", "line 1")
    refused(cli("record", "-o", "t.h5", "--overwrite", "--target", "cuda:9", script), "cuda:9")
    refused(cli("record", "-o", script, "--overwrite", script), "looks like a script")
    assert Path("t.h5").read_text() == "precious"
    assert cli("record", "-o", "t.h5", "--overwrite", script).returncode == 0


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("cpu+bf61", "Did you mean bf16?"),
        ("cpu+float16", "Did you mean fp16?"),
        ("cpu+autocast_bf16", "Did you mean autocast-bf16?"),
        ("cuad", "Did you mean cuda?"),
        ("fp64", "Did you mean cpu+fp64?"),
        ("cuda:63", "cuda:63 is not available"),
        ("cpu+fp16+bf16", "both bf16 and fp16"),
        ("cpu+inductor+aot_eager", "both inductor and aot_eager"),
    ],
)
def test_bad_target_is_refused(cli, target, words):
    Path("net.py").write_text("import torch\ndef build(): return torch.sin, (torch.ones(2),)\n")
    refused(cli("record", "-o", "t.h5", "--target", target, "net.py:build"), words)
    assert not Path("t.h5").exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def make(): pass", "no function 'build'. It has: make"),
        ("def build(): return 3", "must return (model, args)"),
        ("def build():\n    raise KeyError('x')", "build() raised KeyError: 'x' (net.py:2)"),
        ("from absent_package import build", "ModuleNotFoundError"),
        ("def build(): return (lambda: 1 / 0), ()", "the model raised ZeroDivisionError"),
    ],
)
def test_bad_function_is_refused(cli, source, words):
    Path("net.py").write_text(source)
    sys.modules.pop("net", None)
    refused(cli("record", "-o", "t.h5", "net.py:build"), words)


def test_compare_gives_one_screen_and_the_contracts_json(cli, traces):
    assert cli("compare", traces[0], traces[0]).returncode == 0
    done = cli("compare", *traces, "--json", "r.json")

    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("DIVERGED at op ") and "aten.tanh  in 1" in done.stdout
    assert len(done.stdout.splitlines()) <= 24 and "\x1b" not in done.stdout
    report = json.loads(Path("r.json").read_text(), parse_constant=pytest.fail)
    assert (report["schema"], report["verdict"]) == (1, "diverged")
    assert report["findings"] == [report["culprit"]]
    assert report["culprit"].items() >= {
        "op": "aten.tanh", "overload": "default", "cause": "kernel", "side": "candidate",
        "phase": "forward", "step": 0, "rank": None, "module": "1",
    }.items()  # fmt: skip
    assert report["culprit"]["source"]["code"] == "net(x).log().sum().backward()"
    coverage = report["coverage"]
    assert coverage["ops"] == coverage["compared"] + sum(coverage["skipped"].values())
    assert json.loads(cli("compare", *traces, "--json", "-").stdout) == report


def test_ops_lists_the_errors_of_each_differing_op(cli, traces):
    header, first, *_ = cli("compare", *traces, "--ops").stdout.splitlines()
    assert header.split()[:6] == ["op", "name", "module", "abs", "rel", "ULPs"]
    assert (first.split()[1], first.split()[4]) == ("aten.tanh", "0.001")


def test_report_never_overwrites_a_trace(cli, traces):
    shutil.copy(traces[0], "golden")
    refused(cli("compare", *traces, "--json", "golden"), "would overwrite")
    refused(cli("compare", *traces, "--json", "absent/r.json"), "no folder absent")
    assert Path("golden").read_bytes() == traces[0].read_bytes()


@pytest.mark.parametrize("verb", ["compare", "show", "check"])
def test_unusable_trace_is_refused(cli, traces, verb):
    Path("cut.h5").write_bytes(traces[0].read_bytes()[:6000])
    Path("lfs.h5").write_text("version https://git-lfs.github.com/spec/v1\n")
    first = [traces[0]] if verb == "compare" else []
    for path, words in [
        ("absent.h5", "does not exist"),
        ("cut.h5", "truncated"),
        ("lfs.h5", "Git LFS"),
        (trace_of(lambda: None), "no ops"),
    ]:
        refused(cli(verb, *first, path), str(path), words)


def test_damaged_tensor_is_damage_and_not_a_divergence(cli):
    x = torch.arange(64.0)
    good = trace_of(torch.neg, x)
    data = bytearray(good.read_bytes())
    data[data.index((-x).numpy().tobytes()) + 9] ^= 1
    Path("bad.h5").write_bytes(data)
    refused(cli("compare", good, "bad.h5"), "bad.h5 is damaged")


def test_show(cli, traces):
    summary = " ".join(cli("show", traces[0]).stdout.split())
    assert "aten.tanh x1" in summary and torch.__version__ in summary
    assert "First NaN: op 8, aten.log" in summary
    assert cli("show", traces[0], "--first-nan").stdout.startswith("op 8: aten.log.default")

    def listed(*options):
        return [
            line.split()[3] for line in cli("show", traces[0], *options).stdout.splitlines()[1:]
        ]

    assert listed("--name", "tanh") == ["aten.tanh", "aten.tanh_backward"]
    assert listed("--module", "0", "--phase", "forward") == ["aten.t", "aten.addmm"]
    assert listed("--step", "1") == []
    refused(cli("show", traces[0], "--op", 999), "no op 999")


def test_control_characters_in_a_trace_do_not_reach_the_terminal(cli):
    Path("s.py").write_text(
        "import sys, torch\ntorch.ones(2) * int(sys.argv[1])  # \x1b[2J [red]\n"
    )
    for factor in "23":
        cli("record", "-o", f"{factor}.h5", "s.py", factor)
    for words in (["compare", "2.h5", "3.h5"], ["show", "2.h5", "--op", "1"]):
        shown = cli(*words).stdout
        assert "\\x1b[2J [red]" in shown and "\x1b" not in shown


def test_terminal_gets_progress_and_colour(traces):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "opdiff", "compare", *traces]
    environment = {name: text for name, text in os.environ.items() if name != "NO_COLOR"}
    with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=environment | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        while b"Next:" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b"Judging" in shown and b"\x1b[1;31mDIVERGED" in shown


def test_no_command_has_two_options_of_one_name():
    pending = [typer.main.get_command(app)]
    for each in pending:
        pending += getattr(each, "commands", {}).values()
        flags = [flag for parameter in each.params for flag in parameter.opts]
        assert len(flags) == len(set(flags)), each.name
    assert len(pending) > 8
