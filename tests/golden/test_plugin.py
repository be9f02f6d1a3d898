"""Real pytest, in a subprocess."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import ROOT

from opdiff._golden.files import safe_name, stem_of
from opdiff._golden.summary import Tally

MANUAL = (ROOT / "docs/goldens.md").read_text(encoding="utf-8")


def run_pytest(*arguments, folder=".", **variables):
    line = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")} | variables
    options = {"capture_output": True, "text": True, "timeout": 600, "check": False}
    return subprocess.run(line, cwd=folder, env=environment, **options)


def write(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(source), encoding="utf-8")


def goldens(folder="golden"):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def listed(output, status):
    return {Path(path).name for path in re.findall(rf"(?m)^{status}: (.*)", output)}


SUITE = """
    import os, pytest, torch

    def run(scale=1.0):
        torch.manual_seed(0)
        return torch.nn.Linear(40, 40)(torch.rand(20, 40)) * scale

    def test_plain(op_golden):
        with op_golden():
            run(float(os.environ.get("SCALE", 1.5)))

    def test_several(op_golden):
        for name in (None, None, "../Up here")[: int(os.environ.get("COUNT", 3))]:
            with op_golden(name):
                run()

    class TestGroup:
        @pytest.mark.parametrize("text", ["a/b", "a:b", "fp16"])
        def test_each(self, op_golden, text):
            with op_golden():
                run(len(text))

    @pytest.fixture
    def broken():
        yield
        raise RuntimeError("in teardown")

    @pytest.mark.parametrize("how", ["assertion", "teardown", "skip", "xfail", "twice"])
    def test_unsound(request, how):
        if how == "teardown":
            request.getfixturevalue("broken")
        op_golden = request.getfixturevalue("op_golden")
        with op_golden("first"):
            run()
        assert how != "assertion"
        if how in ("skip", "xfail"):
            getattr(pytest, how)("no")
        if how == "twice":
            op_golden("first")
"""


@pytest.mark.parametrize("workers", ["0", pytest.param("2", marks=pytest.mark.slow)])
def test_the_life_of_a_suite_of_goldens(workers):
    write("one/pytest.ini", "[pytest]\nopdiff_golden_dir = data/golden\n")
    write("one/tests/test_a.py", SUITE)
    done = run_pytest("--opdiff-update", "-n", workers, folder="one/tests")
    assert "2 failed, 6 passed" in done.stdout, done.stdout
    assert "already" in done.stdout and "7 written, 5 unfinished" in done.stdout
    written = goldens("one/data/golden")
    assert {re.sub(r"~\w{8}", "~", name) for name in written} == {
        f"tests/test_a/{name}.h5"
        for name in (
            *("test_plain", "test_several", "test_several+2", "test_several+.._Up_here~"),
            *("TestGroup.test_each-a_b~", "TestGroup.test_each-fp16"),
        )
    }
    assert len(written) == 7

    # In another checkout, with moved lines: a change, a test that is gone, and a missing golden.
    shutil.move("one", "two")
    write("two/tests/test_a.py", "\n\n" + SUITE.replace('"a:b", "fp16"', '"a:b", "bf16"'))
    write("two/data/golden/tests/test_gone/test_old.h5", "")
    before = goldens("two/data/golden")
    done = run_pytest("-k", "not unsound", folder="two", SCALE="1.6", COUNT="2")
    assert done.returncode == 1 and "2 failed, 3 passed" in done.stdout, done.stdout
    assert "does not match: aten.mul at tests/test_a.py:8 (argument)" in done.stdout
    assert "DIVERGED at op" in done.stdout and "--opdiff-update" in done.stdout
    assert "opdiff/_golden" not in done.stdout
    assert listed(done.stdout, "failed") == {"test_plain.h5", "TestGroup.test_each-bf16.h5"}
    assert {name.partition("~")[0] for name in listed(done.stdout, "unused")} == {
        "TestGroup.test_each-fp16.h5", "test_old.h5", "test_several+.._Up_here"
    }  # fmt: skip
    assert goldens("two/data/golden") == before
    assert set(goldens("two/opdiff-candidates")) >= {"tests/test_a/test_plain.h5"}

    picked = [f"tests/test_a.py::{name}" for name in ("test_plain", "test_several")]
    done = run_pytest("--opdiff-update", *picked, folder="two", SCALE="1.6")
    assert done.returncode == 0 and "3 matched, 1 written, 1 unused" in done.stdout, done.stdout
    after = goldens("two/data/golden")
    assert [name for name in after if after[name] != before[name]] == ["tests/test_a/test_plain.h5"]
    assert not list(Path("two/opdiff-candidates").rglob("*.h5"))


def test_a_run_that_uses_no_golden_imports_no_torch_and_says_nothing():
    write("golden/other_tool.h5", "")
    write(
        "test_plain.py",
        """
        import sys
        def test_imports(request):
            assert request.config.getoption("opdiff_update") is False
            assert not {"torch", "numpy", "h5py", "typer"} & set(sys.modules)
        """,
    )
    done = run_pytest()
    assert done.returncode == 0 and "opdiff goldens" not in done.stdout, done.stdout
    refused = run_pytest("--opdiff-candidate-dir=golden/failed")
    assert refused.returncode == 4 and "must lie outside" in refused.stderr


def test_names_are_safe_and_stay_apart():
    texts = ["a b", "a/b", "a_b", "A_b", "é", "", "x" * 300, "x" * 301, "a+b", "..", "\ud800"]
    stems = [stem_of([f"test_x[{text}]"]) for text in texts] + [stem_of(["test_x"])]
    stems += [f"test_x+{safe_name(text)}" for text in texts if text]
    assert len({stem.lower() for stem in stems}) == len(stems)
    assert all(re.fullmatch(r"[\w.+~-]{1,100}", stem, re.ASCII) for stem in stems)
    assert stem_of(["TestA", "test_b[fp16-2]"]) == "TestA.test_b-fp16-2"


def test_a_golden_is_not_unused_just_because_its_test_did_not_run():
    for file in ("test_a/test_skipped.h5", "test_a/test_gone.h5", "test_b/test_other.h5"):
        write(f"golden/{file}", "")
    write("test_b.py", "")
    tally = Tally(owners=["test_a/test_skipped"], whole_modules=["test_a"])
    assert tally.unused(Path("golden"), Path(), is_update=False) == ["test_a/test_gone.h5"]


def outline(text):
    return re.sub(r"\d[\d.,e-]*", "0", text).split()


@pytest.mark.slow
def test_the_manuals_page_runs_and_shows_real_output():
    for name, source in re.findall(r"```python\n# (\S+)\n(.*?)```", MANUAL, re.DOTALL):
        write(name, f"# {name}\n{source}")
    programs = {name: f"{shlex.quote(sys.executable)} -m {name}" for name in ("pytest", "opdiff")}
    programs["python"] = shlex.quote(sys.executable)
    sessions = "".join(re.findall(r"```console\n(.*?)```", MANUAL, re.DOTALL))
    commands = re.split(r"(?m)^\$ ", sessions)[1:]
    assert len(commands) > 4
    for command in commands:
        line, _, shown = command.partition("\n")
        line = re.sub(r'(^|"|; )(pytest|opdiff|python)\b', lambda m: m[1] + programs[m[2]], line)
        done = subprocess.run(line, shell=True, capture_output=True, text=True, check=False)
        assert done.returncode == ("DIVERGED" in shown), done.stdout + done.stderr
        for passage in shown.split("...\n"):
            assert " ".join(outline(passage)) in " ".join(outline(done.stdout)), done.stdout


DISTILGPT2 = """
    import contextlib, os, pytest, torch, transformers
    from faults import planted, scaled, swapped_rows
    from sketch_support import last_bits

    CHANGES = {
        "none": contextlib.nullcontext,
        "noise": lambda: planted("addmm", last_bits, call=2),
        "rows": lambda: planted("tanh", swapped_rows(), call=3),
        "percent": lambda: planted("tanh", scaled(0.01), call=3),
        "eps": contextlib.nullcontext,
    }

    def test_step(op_golden):
        change = os.environ.get("CHANGE", "none")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
        if change == "eps":
            model.transformer.h[2].ln_2.eps = 1e-6
        tokens = torch.arange(64).view(2, 32) * 37 % 5000
        with CHANGES[change](), op_golden():
            model(tokens, labels=tokens).loss.backward()
"""


@pytest.mark.slow
def test_pretrained_distilgpt2():
    def run(*arguments, **variables):
        helpers = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "tools"))
        done = run_pytest(*arguments, PYTHONPATH=helpers, **variables)
        return done.returncode, done.stdout

    write("test_model.py", DISTILGPT2)
    assert run("--opdiff-update")[0] == 0
    assert Path("golden/test_model/test_step.h5").stat().st_size < 250_000
    harmless = {"CHANGE": "noise", "OMP_NUM_THREADS": "2", "ATEN_CPU_CAPABILITY": "default"}
    for variables in ({}, *({name: setting} for name, setting in harmless.items())):
        status, output = run(**variables)
        assert status == 0 and "1 matched" in output, output
    activation = r"aten.tanh in transformer.h.3.mlp.act at transformers/activations.py:\d+ \(kernel"
    norm = r"aten.native_layer_norm in transformer.h.2.ln_2 at \S+gpt2.py:\d+ \(argument"
    for change, culprit in (("rows", activation), ("percent", activation), ("eps", norm)):
        status, output = run(CHANGE=change)
        assert status == 1 and re.search(culprit, output), output
    shutil.rmtree("opdiff-candidates")
