import pytest
import torch
from faults import planted, scaled
from scale_support import trace, trained
from support import assert_match, blamed, call_cli

import opdiff

FILTERS = [
    ({"steps": 2}, lambda op: op.step == 2),
    ({"steps": "0,2-"}, lambda op: op.step != 1),
    ({"modules": "blocks.1"}, lambda op: op.module.startswith("blocks.1")),
    ({"modules": "blocks.*.mlp", "steps": range(1, 3)}, lambda op: ".mlp" in op.module and op.step),
    ({"ops": ["gelu*", "aten::addmm"]}, lambda op: "gelu" in op.name or op.name == "aten.addmm"),
    ({"phases": "backward"}, lambda op: op.phase == "backward"),
    ({"phases": "forward, optimizer"}, lambda op: op.phase != "backward"),
    ({"phases": "optimizer"}, lambda op: op.phase == "optimizer"),
]
OPTIONS = [options for options, _ in FILTERS]


def described(op):
    outputs = [None if t is None else t.tolist() for t in op.outputs]
    return op.name, op.step, op.phase, op.module, op.source, outputs


@pytest.mark.parametrize(("options", "admits"), FILTERS, ids=map(str, OPTIONS))
def test_a_filtered_trace_is_that_part_of_a_whole_one(options, admits):
    (whole, loss), (part, filtered_loss) = trained(), trained(**options)
    with opdiff.open(whole) as everything, opdiff.open(part) as some:
        assert len(some) > 0
        assert list(map(described, some)) == [described(op) for op in everything if admits(op)]
    assert loss == filtered_loss


@pytest.mark.parametrize("level", ["full", "sketch"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_rounding_in_what_was_left_out_is_no_finding(options, level):
    reference = trace(torch.float32, level=level, **options)
    report = opdiff.compare(reference, trace(torch.bfloat16, level=level, **options))
    assert_match(report)
    assert report.coverage.skipped["filtered out"] > 0


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[2], OPTIONS[5]], ids=str)
def test_other_ops_for_the_same_job_match(options):
    assert_match(opdiff.compare(trace(torch.float64, **options), trace(fused=True, **options)))


@pytest.mark.parametrize("options", OPTIONS[:5], ids=str)
def test_a_fault_in_the_recorded_part_is_found(options):
    fault = planted("gelu", scaled(1e-3))
    report = opdiff.compare(trace(torch.float64, **options), trace(fault=fault, **options))
    assert blamed(report) == ("aten.gelu", "kernel")


def test_other_data_is_found_although_earlier_steps_were_left_out():
    report = opdiff.compare(trace(steps=2), trace(steps=2, data=2))
    assert report.culprit.cause == "input"
    assert "filtered out" in report.culprit.message


def test_traces_with_different_filters_are_refused():
    with pytest.raises(opdiff.OpdiffError, match=r"with --steps 1, and .* with no filter"):
        opdiff.compare(trace(steps=1), trace())


def test_a_filter_that_fits_nothing_says_what_ran():
    with pytest.warns(RuntimeWarning, match="modules such as blocks, head"):
        path = trace(modules="layers.0")
    with pytest.raises(opdiff.TraceError, match=r"no op fits --modules layers.0"):
        opdiff.compare(path, path)


def test_random_numbers_stay_in_step_across_what_is_left_out():
    def draws(**options):
        with opdiff.record("run.h5", overwrite=True, sync_rng=True, **options):
            return torch.randn(20).tanh().tolist()

    assert draws(ops="tanh") == draws()


def test_a_compiled_call_is_recorded_whole_or_not_at_all():
    function = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")
    with opdiff.record("run.h5", steps=1) as recording:
        for _ in range(3):
            function(torch.ones(4))
            recording.step()
    with opdiff.open("run.h5") as recorded:
        assert {op.step for op in recorded} == {1}
        assert [op.name for op in recorded].count("opdiff.graph") == 1
    assert_match(opdiff.check("run.h5"))


@pytest.mark.parametrize(
    ("option", "text", "complaint"),
    [
        ("--steps", "5-2", "runs backwards"),
        ("--steps", "first", "written like 3, 10-12 or 100-"),
        ("--steps", "", "names none"),
        ("--phases", "training", "Unknown phase 'training'"),
        ("--modules", " ", "no name was given"),
        ("--max-size", "lots", "written like 500MB"),
        ("--max-size", "10", "at least 1MB"),
    ],
)
def test_a_bad_option_is_named(capfd, monkeypatch, tmp_path, option, text, complaint):
    (tmp_path / "train.py").write_text("print('ran')")
    done = call_cli(capfd, monkeypatch, "record", "-o", "run.h5", option, text, "train.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert not (tmp_path / "run.h5").exists()


@pytest.mark.slow
def test_run_takes_the_filter_of_ops_beside_the_flag_that_lists_them(capfd, monkeypatch, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\nfrom torch import nn\n"
        "def build():\n    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()), (torch.randn(4, 8),)"
    )
    targets = "--reference", "cpu+fp64", "--candidate", "cpu"
    options = "--only-ops", "tanh", "--ops"
    done = call_cli(capfd, monkeypatch, "run", "model.py:build", *targets, *options)
    listing, _, screen = done.stdout.partition("MATCH")
    assert done.returncode == 0
    assert "aten.tanh" in listing and "addmm" not in listing
    assert "Recorded with --only-ops tanh" in screen
