"""Real processes: `run` narrows, `record` takes a script, and `repro` writes one."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import ROOT, call_cli, command

import opdiff

slow = pytest.mark.slow

MODEL = """\
import sys

import torch
from torch import nn

sys.path.insert(0, {tools!r})
import compiler_faults

{plant}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        h = self.up(x) - 0.5
        h = nn.functional.silu(h)
        h = torch.cos(h)
        return self.down(h * 3 + 1)


def build():
    return Model(), (torch.randn(5, 8),)
"""


def write_model(plant=""):
    Path("model.py").write_text(MODEL.format(tools=str(ROOT / "tools"), plant=plant))


def run(*options, candidate="cpu+inductor"):
    sides = "--reference", "cpu", "--candidate", candidate
    done = command(
        "run", "model.py:build", *sides, "--json", "report.json", "--keep", ".", *options
    )
    assert Path("report.json").exists(), done.stderr
    return done, json.loads(Path("report.json").read_text())


def run_reproducer(*options):
    done = command("repro", "reference.h5", "candidate.h5", "-o", "repro.py", *options)
    assert done.returncode == 0, done.stderr
    return Path("repro.py").read_text()


@slow
@pytest.mark.parametrize(
    ("stage", "spoiled", "op", "options"),
    [
        ("pass", "cos.default", "aten.cos", ()),
        ("code generation", "cos.default", "aten.cos", ()),
        ("code generation", "cos.default", "aten.cos", ("--dynamic",)),
        ("decomposition", "silu.default", "aten.silu", ()),
        ("code generation", "sin.default", "aten.sin", ("--backward",)),
    ],
)
def test_a_planted_bug_is_narrowed_to_its_op_line_and_stage(stage, spoiled, op, options):
    write_model(f"compiler_faults.plant({stage!r}, {spoiled!r}, 1.01)")
    done, report = run(*options)
    culprit, details = report["culprit"], report["culprit"]["details"]
    assert done.returncode == 1
    assert (culprit["cause"], details["stage"]) == ("compiler", stage)
    assert ("silu" if "silu" in op else "cos") in culprit["source"]["code"]
    assert culprit["phase"] == ("backward" if "--backward" in options else "forward")
    assert len(details["minimal_ops"]) == 1
    assert details["kernel"].startswith("cpp_fused") and details["kernel"] in done.stdout
    assert stage != "pass" or "post_grad_custom_post_pass: rescale" in done.stdout
    if culprit["phase"] == "backward" and culprit["op"] != op:
        assert op in [each["op"] for each in details["fused_ops"]]
        pytest.xfail("The search cuts forward nodes, so it cannot split the ops of one derivative.")
    assert culprit["op"] == op


@slow
@pytest.mark.parametrize("options", [(), ("--backward",), ("--dynamic",)], ids=str)
def test_the_reproducer_is_minimal_and_passes_once_the_bug_is_gone(options):
    spoiled = "sin.default" if "--backward" in options else "cos.default"
    write_model(f"compiler_faults.plant('code generation', {spoiled!r}, 1.01)")
    run("--narrow-seconds", "0", *options)
    refused = command("repro", "reference.h5", "candidate.h5")
    assert refused.returncode == 2 and "--import" in refused.stderr
    assert not Path("repro.py").exists()
    source = run_reproducer("--import", "model.py")
    assert source.count("torch.ops.aten.") == 1 and "torch.ops.aten.cos" in source
    assert "opdiff" not in source
    assert subprocess.run([sys.executable, "repro.py"], check=False).returncode == 1
    write_model()
    assert subprocess.run([sys.executable, "repro.py"], check=False).returncode == 0


BACKEND = """
@torch._dynamo.register_backend
def {name}(module, examples):
    for node in module.graph.find_nodes(op="call_function", target=torch.cos):
        if {condition}:
            node.target = torch.sin
    module.recompile()
    return module.forward
"""


def test_a_registered_backend_whose_bug_needs_two_ops_together():
    write_model(
        BACKEND.format(
            name="Fusing",
            condition="'silu' in str(node.args[0].target) and node.args[0].op != 'placeholder'",
        )
    )
    done, report = run(candidate="cpu+Fusing")
    details = report["culprit"]["details"]
    assert (report["culprit"]["op"], details["stage"]) == ("aten.cos", "backend")
    assert [op["op"] for op in details["minimal_ops"]] == ["aten.silu", "aten.cos"]
    assert "The fewest ops" in done.stdout


@slow
def test_without_time_to_narrow_the_finding_is_the_first_wrong_buffer():
    write_model("compiler_faults.plant('code generation', 'cos.default', 1.01)")
    done, report = run("--narrow-seconds", "0.001")
    assert "aten.cos" in [op["op"] for op in report["culprit"]["details"]["fused_ops"]]
    assert "Time ran out" in done.stdout


@slow
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_clean_model_with_dropout_matches_in_any_mode(mode):
    def build():
        import torch

        layers = torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.GELU()
        return torch.nn.Sequential(*layers), (torch.randn(4, 8),)

    report = opdiff.run(build, "cpu", "cpu+inductor", True, compile_mode=mode, dynamic=True)
    assert report.verdict == "match", report


SCRIPT = """
    import torch

    torch.manual_seed(0)
    torch.compiler.set_stance("default")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model = torch.compile(model, backend="aot_eager", fullgraph=True)

    @torch.compile(backend="aot_eager")
    def resize(image):
        return torch.nn.functional.interpolate(image, scale_factor=1.25) + 1

    assert "_orig_mod.0.weight" in model.state_dict()
    print(torch.cond(torch.tensor(True), torch.sin, torch.cos, (model(torch.ones(4)),)).sum())
    resize(torch.randn(1, 1, 3, 8)).sum()
"""


@slow
def test_a_script_and_its_eager_twin():
    Path("script.py").write_text(textwrap.dedent(SCRIPT))
    for trace, options in (("eager.h5", ["--eager"]), ("compiled.h5", [])):
        done = command("record", "-o", trace, *options, "script.py")
        assert (done.returncode, done.stderr) == (0, "")
        with opdiff.open(trace) as opened:
            assert any(op.kind == "compiled" for op in opened) == (not options)
    culprit = opdiff.compare("eager.h5", "compiled.h5").culprit
    assert (culprit.op, culprit.cause) == ("aten.upsample_nearest2d", "compiler")
    assert "interpolate" in culprit.source.code


@slow
def test_a_script_that_never_compiles_is_no_match_for_a_compiled_target():
    Path("script.py").write_text("import torch\ntorch.randn(3).sin()\n")
    report = opdiff.run("script.py", "cpu", "cpu+inductor")
    assert report.verdict == "inconclusive"
    assert "no compiled graph ran" in str(report)


@slow
def test_an_unknown_backend_for_a_script_is_a_clear_error():
    Path("script.py").write_text("import torch\ntorch.compile(torch.sin)(torch.ones(2))\n")
    done = command("record", "-o", "t.h5", "--target", "cpu+inductr", "script.py")
    assert done.returncode == 2
    assert "Did you mean inductor?" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--candidate", "cpu", "--dynamic"), "needs a compiled target"),
        (("--candidate", "cpu+inductor", "--compile-mode", "fast"), "Unknown compile mode"),
        (("--candidate", "cpu+inductor", "--narrow-seconds", "-1"), "0 or more seconds"),
        pytest.param(("--candidate", "cpu+inductr"), "Did you mean inductor?", marks=slow),
    ],
)
def test_bad_options_are_clear_errors(capfd, monkeypatch, options, message):
    write_model()
    done = call_cli(capfd, monkeypatch, "run", "model.py:build", "--reference", "cpu", *options)
    assert done.returncode == 2
    assert message in done.stderr


@slow
def test_what_only_compiling_changes_in_the_program_is_blamed_on_tracing():
    def build():
        import torch

        return lambda x: x.sin() * (3 if torch.compiler.is_compiling() else 2), (torch.randn(4),)

    culprit = opdiff.run(build, "cpu", "cpu+aot_eager").culprit
    assert (culprit.op, culprit.cause, culprit.details["stage"]) == (
        "aten.mul",
        "compiler",
        "tracing",
    )
